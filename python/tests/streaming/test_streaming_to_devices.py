"""stream_weights on the test devices: the budget holds, and `close` frees the device."""

import gc
import threading

import pytest
import torch
from support.assemble import saved
from support.common import MIB, noise
from support.compare import assert_same
from support.streaming import LAYER_BYTES, WIDTH, resident, sample_input, settle, streamed

import tensorlift
from tensorlift._modules.streaming.stored import Stored

pytestmark = pytest.mark.kinds("storage", "opaque", "directml")
ACTIVATION_BYTES = 24 * WIDTH * 4 + 8


@pytest.mark.parametrize(("cached_layers", "host_budget"), [(0, "1MiB"), (0, None), (12, "1MiB")])
@pytest.mark.parametrize("layers", [1, 6])
def test_outputs_within_the_budget(path, device, panel, layers, cached_layers, host_budget):
    x = sample_input(device)
    with torch.no_grad():
        want = resident(path, device)(x, 3).cpu()
    gc.collect()
    panel.reset()
    before = panel.live_bytes
    budgets = {"cache_budget": cached_layers * LAYER_BYTES, "host_budget": host_budget}
    model, stream = streamed(path, device, layers, **budgets)
    assert {each.device for each in model.parameters()} == {device}
    with stream, torch.no_grad():
        for _ in range(3):
            assert model(x, 3).cpu().equal(want)
        stats = stream.stats()
    assert panel.peak_bytes - before <= layers * LAYER_BYTES + ACTIVATION_BYTES
    assert panel.live_bytes == before
    assert (stats.read_bytes == stats.streamed_bytes) == (cached_layers == 12 or not host_budget)


def test_a_device_that_cannot_say_what_is_free_needs_a_budget(path, device):
    with pytest.raises(tensorlift.ArgumentError, match="give a device_budget"):
        tensorlift.stream_weights(resident(path), path, device=device)


def test_a_save_needs_no_more_of_the_device(path, tmp_path, device, panel):
    model, _ = streamed(path, device)
    panel.capacity_bytes = panel.live_bytes
    tensorlift.save(model.state_dict(), tmp_path / "copy.pt")
    assert_same(tensorlift.load(tmp_path / "copy.pt", "cpu"), tensorlift.load(path), exact=False)


def test_a_thread_reads_ahead_into_ram_and_leaves_the_device_alone(path, device, monkeypatch):
    fills, fill = [], Stored.fill

    def noting(stored, tensor):
        fills.append((threading.current_thread().name, tensor.device.type))
        return fill(stored, tensor)

    monkeypatch.setattr(Stored, "fill", noting)
    model, _ = streamed(path, device, layers=1)
    for layer in model.layers:
        sample_input(device).mm(layer.weight)
        settle()
    assert fills == [("MainThread", "cpu"), *[("tensorlift-stream", "cpu")] * 11]


def test_a_dropped_model_frees_the_device(path, device, panel):
    gc.collect()
    before = panel.live_bytes
    model = streamed(path, device)[0]
    with torch.no_grad():
        model(sample_input(device))
    settle()
    del model
    assert panel.live_bytes == before


@pytest.mark.parametrize(("cache_budget", "read_mib"), [(0, 6), ("32MiB", 16)])
@pytest.mark.parametrize("host_budget", ["1MiB", "256MiB"])
def test_only_the_experts_that_are_used_reach_the_device(
    write, device, panel, cache_budget, read_mib, host_budget
):
    def build():
        return torch.nn.ParameterList(noise(16, 512, 512, seed=seed) for seed in range(2))

    model, budgets = build(), {"cache_budget": cache_budget, "host_budget": host_budget}
    path, chosen = write(saved(model.state_dict())), torch.tensor([9, 2, 10])
    stream = tensorlift.stream_weights(model, path, device=device, device_budget="16MiB", **budgets)
    panel.reset()
    for _ in range(2):
        got = model[1].detach()[chosen.to(device)].cpu()
        assert_same(got, build()[1].detach()[chosen])
    assert panel.uploaded_bytes < 13 * MIB  # The device's stand-in for a kernel uploads results.
    assert stream.stats().read_bytes == read_mib * MIB
