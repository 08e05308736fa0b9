"""stream_weights on the test devices: the budget holds, and `close` frees the device."""

import gc

import pytest
import torch
from support.compare import assert_same
from support.streaming import LAYER_BYTES, WIDTH, resident, sample_input, streamed

import tensorlift

pytestmark = pytest.mark.kinds("storage", "opaque", "directml")
ACTIVATION_BYTES = 24 * WIDTH * 4 + 8


@pytest.mark.parametrize("cached_layers", [0, 12])
@pytest.mark.parametrize("layers", [1, 6])
def test_outputs_within_the_budget(path, device, panel, layers, cached_layers):
    x = sample_input(device)
    with torch.no_grad():
        want = resident(path, device)(x, 3).cpu()
    gc.collect()
    panel.reset()
    before = panel.live_bytes
    model, stream = streamed(path, device, layers, cache_budget=cached_layers * LAYER_BYTES)
    assert {each.device for each in model.parameters()} == {device}
    with stream, torch.no_grad():
        for _ in range(3):
            assert model(x, 3).cpu().equal(want)
        stats = stream.stats()
    assert panel.peak_bytes - before <= layers * LAYER_BYTES + ACTIVATION_BYTES
    assert panel.live_bytes == before
    assert (stats.read_bytes == stats.streamed_bytes) == (cached_layers == 12)


def test_a_device_that_cannot_say_what_is_free_needs_a_budget(path, device):
    with pytest.raises(tensorlift.ArgumentError, match="give a device_budget"):
        tensorlift.stream_weights(resident(path), path, device=device)


def test_a_save_needs_no_more_of_the_device(path, tmp_path, device, panel):
    model, _ = streamed(path, device)
    panel.capacity_bytes = panel.live_bytes
    tensorlift.save(model.state_dict(), tmp_path / "copy.pt")
    assert_same(tensorlift.load(tmp_path / "copy.pt", "cpu"), tensorlift.load(path), exact=False)
