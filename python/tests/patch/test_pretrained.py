"""from_pretrained gives what the class's own gives, and `.to(device)` after it."""

import gc
import importlib
import itertools
import os
import signal
import threading

import pytest
import torch
from support.assemble import flipped
from support.common import MIB, open_descriptors, read_bytes
from support.large import ALLOWED_HOST_BYTES, BUDGET, HostGauge, state
from support.pretrained import (
    LAYER_BYTES,
    READERS,
    WIDTH,
    Pretrained,
    assert_equal_models,
    checkpoint,
    write_checkpoint,
)
from support.streaming import is_streamed
from support.surface import surface
from torch import nn

import tensorlift

EVERY_READER = pytest.mark.parametrize("reader", READERS)
X = torch.linspace(-1, 1, WIDTH)[None]


@pytest.fixture
def path(tmp_path):
    return write_checkpoint(tmp_path, "slices")


@EVERY_READER
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_result_is_the_librarys_on_any_device(tmp_path, device, reader, dtype):
    path = write_checkpoint(tmp_path, reader)
    got = tensorlift.from_pretrained(Pretrained, path, device=device, dtype=dtype, reader=reader)
    assert_equal_models(got, Pretrained.from_pretrained(path, reader, dtype), device)
    assert not any(map(is_streamed, got.parameters()))


@EVERY_READER
def test_nothing_is_left_behind(tmp_path, reader):
    path = write_checkpoint(tmp_path, reader)
    want = Pretrained.from_pretrained(path, reader, torch.bfloat16)
    before = surface(), open_descriptors()
    got = tensorlift.from_pretrained(
        Pretrained, path, device="cpu", dtype="bfloat16", reader=reader
    )
    assert_equal_models(got, want, "cpu")
    del got
    assert (surface(), open_descriptors()) == before


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nor_after_a_failure(path, error):
    def fail(_model):
        raise error

    importlib.import_module("torch._dynamo")  # Meta tensors import it, and it edits torch.
    before = surface()
    with pytest.raises(error):
        tensorlift.from_pretrained(Pretrained, path, device="cpu", device_budget="1GiB", then=fail)
    assert surface() == before


@pytest.mark.parametrize("way", ["from_pretrained", "patch"])
@pytest.mark.parametrize("moment", [1, 2], ids=["editing", "undoing"])
def test_nor_after_ctrl_c_among_the_edits(path, monkeypatch, way, moment):
    edits, calls = importlib.import_module("tensorlift._patch.edits"), itertools.count(1)
    rebind = edits._rebind

    def interrupted(*arguments):
        is_due = next(calls) == moment
        if is_due and moment == 2:
            signal.raise_signal(signal.SIGINT)
        rebind(*arguments)
        if is_due and moment == 1:
            signal.raise_signal(signal.SIGINT)

    def run():
        if way == "patch":
            tensorlift.patch().undo()
        else:
            tensorlift.from_pretrained(Pretrained, path, device="cpu")

    run()  # For its imports.
    before = surface()
    monkeypatch.setattr(edits, "_rebind", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert surface() == before


@EVERY_READER
def test_the_library_reads_only_what_it_computes_with(tmp_path, reader):
    path, seen = write_checkpoint(tmp_path, reader), []
    tensorlift.from_pretrained(Pretrained, path, device="cpu", reader=reader)  # For its imports.
    start = read_bytes()
    tensorlift.from_pretrained(
        Pretrained, path, device="cpu", reader=reader, then=lambda _: seen.append(read_bytes())
    )
    assert 3 * LAYER_BYTES <= seen[0] - start < 6 * LAYER_BYTES


def test_other_threads_load_as_usual_meanwhile(path):
    got = []

    def load_elsewhere(_model):
        thread = threading.Thread(target=lambda: got.append(READERS["load_file"](path)))
        thread.start()
        thread.join()

    tensorlift.from_pretrained(Pretrained, path, device="cpu", then=load_elsewhere)
    assert type(got[0]["embed"]) is torch.Tensor


@pytest.mark.kinds("storage", "directml")
@pytest.mark.parametrize("way", ["own budget", "the patch's budget"])
def test_a_budget_streams(path, device, panel, way):
    want = Pretrained.from_pretrained(path)
    budget, before = 7 * LAYER_BYTES, panel.live_bytes
    with torch.no_grad():
        output = tensorlift.from_pretrained(Pretrained, path, device=device)(X.to(device)).cpu()
        gc.collect()
        panel.reset()
        if way == "own budget":
            got = tensorlift.from_pretrained(Pretrained, path, device=device, device_budget=budget)
        else:
            with tensorlift.patch(device, device_budget=budget):
                got = tensorlift.from_pretrained(Pretrained, path, device="cuda")
        assert got(X.to(device)).cpu().equal(output)
    assert panel.peak_bytes - before < budget + LAYER_BYTES // 2
    assert_equal_models(got, want, device)


def test_the_models_of_a_pipeline_share_the_budget(path):
    class Pipeline:
        @classmethod
        def from_pretrained(cls, path):
            pipeline = cls()
            pipeline.first, pipeline.second = (Pretrained.from_pretrained(path) for _ in range(2))
            return pipeline, "loading info"

        def to(self, device):
            self.device = device

    budget = 16 * LAYER_BYTES
    got, info = tensorlift.from_pretrained(Pipeline, path, device="cpu", device_budget=budget)
    weights = [*got.first.parameters(), *got.second.parameters()]
    assert 0 < sum(each.nbytes for each in weights if not is_streamed(each)) <= budget
    assert (got.device, info) == (torch.device("cpu"), "loading info")
    assert_equal_models(got.second, Pretrained.from_pretrained(path), "cpu")


@pytest.mark.kinds("storage", "directml")
@pytest.mark.parametrize("is_computed", [False, True])
def test_the_model_is_never_in_ram(shared_folder, device, is_computed):
    class Large(nn.Module):
        @classmethod
        def from_pretrained(cls, path):
            model, saved = cls(), torch.load(path, map_location="cpu", weights_only=True)
            if is_computed:
                saved = {"fused": torch.cat([saved[f"layer{at}"] for at in range(8)])}
            for name, value in saved.items():
                model.register_parameter(name, nn.Parameter(value))
            return model

    if not (path := shared_folder / "pretrained.bin").exists():
        torch.save(state(), path)
    with HostGauge() as gauge:
        model = tensorlift.from_pretrained(Large, path, device=device, host_budget=BUDGET)
    assert gauge.rise_bytes < ALLOWED_HOST_BYTES + 16 * MIB  # DirectML stages what it queues.
    assert list(model.parameters())[-1].cpu()[-1024:].equal(state()["layer7"])


def test_damage_and_a_change_during_the_load_are_errors(tmp_path):
    path = write_checkpoint(tmp_path, "torch")
    with pytest.raises(tensorlift.CorruptError, match="changed"):
        tensorlift.from_pretrained(
            Pretrained, path, device="cpu", reader="torch", then=lambda _: os.utime(path, (1, 1))
        )
    data = path.read_bytes()
    path.write_bytes(flipped(data, checkpoint()["old.3"]))
    with pytest.raises(tensorlift.CorruptError, match=r"old\.3"):
        tensorlift.from_pretrained(Pretrained, path, device="cpu", reader="torch")
    tensorlift.from_pretrained(Pretrained, path, device="cpu", reader="torch", verify=False)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"device": "cuda:99"}, tensorlift.DeviceUnavailableError, "cuda:99"),
        ({"device": "meta"}, tensorlift.ArgumentError, "meta"),
        ({"device": None}, TypeError, "needs a device"),
        ({"device_map": "auto"}, tensorlift.ArgumentError, "device_map"),
        ({"device_budget": 100}, tensorlift.ArgumentError, "experts"),
        ({"cache_budget": 100}, tensorlift.ArgumentError, "device budget"),
        ({"dtype": "float16", "torch_dtype": "auto"}, tensorlift.ArgumentError, "not both"),
    ],
)
def test_refusals(path, options, error, words):
    with pytest.raises(error, match=words):
        tensorlift.from_pretrained(Pretrained, path, **{"device": "cpu", **options})
