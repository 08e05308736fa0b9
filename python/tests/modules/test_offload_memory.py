"""A large model with tied weights is filled, offloaded and saved, with no copy in host RAM.

TENSORLIFT_TEST_MODEL_MIB sets its size. Its largest tensor alone is more than the RAM allowed.
"""

import contextlib
import os

import pytest
import torch
from support.common import MIB, noise
from support.large import HostGauge
from support.saving import read_back
from support.system import needs

import tensorlift

MODEL_MIB = int(os.environ.get("TENSORLIFT_TEST_MODEL_MIB", "192"))
ALLOWED_HOST_BYTES = 96 * MIB
COLUMNS = MIB // 4  # So that a row is one MiB.
ROWS = {f"layer{index}": MODEL_MIB // 12 for index in range(4)}
ROWS["embed"] = MODEL_MIB - sum(ROWS.values())


@pytest.fixture
def source(shared_folder):
    path = shared_folder / "tied.pt"
    if not path.exists():
        state = {name: noise(ROWS[name], COLUMNS, seed=seed) for seed, name in enumerate(ROWS)}
        torch.save(state | {"head": state["embed"]}, path)
    return path


def mapped(path):
    return torch.load(str(path), "cpu", weights_only=True, mmap=True)


def assert_bits_equal(got, want):
    assert sorted(got) == sorted(want)
    for name, values in want.items():
        assert torch.equal(got[name].cpu().view(torch.int64), values.view(torch.int64)), name


@contextlib.contextmanager
def bounded(step, extra_bytes=0):
    with HostGauge() as gauge:
        yield
    rise = gauge.rise_bytes - extra_bytes
    assert rise < ALLOWED_HOST_BYTES, f"{step} took {rise // MIB} MiB of host RAM"


@pytest.mark.kinds("storage", "opaque", "copying")
@needs("guards")
def test_a_large_model_goes_through_every_move(source, tmp_path, device, panel):
    want, before = mapped(source), panel.live_bytes
    model = torch.nn.Module()
    for name, rows in ROWS.items():
        setattr(model, name, torch.nn.Parameter(torch.empty(rows, COLUMNS, device="meta")))
    embed = model.head = model.embed
    with bounded("load_into"):
        tensorlift.load_into(model, source, device=device)

    for to in ("source", "disk", "cpu"):
        with bounded(f"offload to {to}", MODEL_MIB * MIB if to == "cpu" else 0):
            tensorlift.offload(model, to)
        assert panel.live_bytes - before < MIB, to
        assert embed.is_meta == (to == "source")
        with bounded(f"restore from {to}"):
            tensorlift.restore(model)
        assert model.head is model.embed is embed
        assert tensorlift.misplaced(model, device) == []
    assert_bits_equal(model.state_dict(), want)

    for path, read in ((tmp_path / "a.pt", mapped), (tmp_path / "a.safetensors", read_back)):
        with bounded(f"saving {path.name}"):
            tensorlift.save(model.state_dict(), path)
        assert_bits_equal(read(path), want)
        path.unlink()
    assert panel.peak_bytes - before == MODEL_MIB * MIB
