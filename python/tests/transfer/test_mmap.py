"""mmap=True gives lazy, private, file-backed tensors."""

import gc
import io
from pathlib import Path

import pytest
import torch
from support.assemble import WRITERS, as_safetensors, saved, unzipped, zipped
from support.common import (
    BOTH_MODES,
    MIB,
    anonymous_bytes,
    diagnosis,
    large_state,
    run_forked,
    sample_state,
)
from support.compare import assert_same
from support.system import require

import tensorlift

MAPPABLE = pytest.mark.parametrize("writer", [saved, as_safetensors], ids=["zip", "safetensors"])


def mapped_ranges(path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if line.endswith(str(path))]
    return [range(int(begin, 16), int(end, 16)) for begin, end in spans]


@BOTH_MODES
@pytest.mark.parametrize("form", WRITERS)
def test_every_format_gives_the_right_values(write, form, weights_only):
    state = large_state()
    got = tensorlift.load(write(WRITERS[form](state)), mmap=True, weights_only=weights_only)
    assert_same(got, state)


@pytest.mark.parametrize("root", ["a/", "ab/", "abc/"])
def test_misaligned_records_give_aligned_tensors(write, root):
    got = tensorlift.load(write(zipped(unzipped(saved(sample_state())), root)), mmap=True)
    assert_same(got, sample_state())
    assert {values.data_ptr() % values.element_size() for values in got.values()} == {0}


def test_views_share_their_storage(write):
    base = torch.arange(10.0)
    state = [base[2:], base.view(2, 5).t(), torch.nn.Parameter(base)]
    assert_same(tensorlift.load(write(saved(state)), mmap=True), state)


@MAPPABLE
def test_tensors_are_backed_by_the_file_until_dropped(write, writer):
    path = write(writer({"w": torch.ones(8 * MIB)}))
    before = anonymous_bytes()
    weight = tensorlift.load(path, mmap=True)["w"]
    gc.collect()
    assert weight.min() == weight.max() == 1
    assert anonymous_bytes() - before < weight.nbytes / 4
    assert any(weight.data_ptr() in span for span in mapped_ranges(path))
    del weight
    assert mapped_ranges(path) == []


@MAPPABLE
def test_writes_are_private(write, writer):
    data = writer(sample_state())
    path = write(data)
    first, second = (tensorlift.load(path, mmap=True) for _ in range(2))
    first["block.weight"].zero_()
    assert not first["block.weight"].any()
    assert_same(second, sample_state())
    assert path.read_bytes() == data


def test_a_short_record_is_an_error(write):
    records = unzipped(saved({"w": torch.ones(100)}))
    path = write(zipped({**records, "data/0": records["data/0"][:200]}))
    assert "400" in diagnosis(path, mmap=True)


def test_a_cast_still_applies(write):
    state = {"w": torch.arange(5.0), "n": torch.arange(5)}
    got = tensorlift.load(write(saved(state)), mmap=True, dtype=torch.float16)
    assert_same(got, {"w": state["w"].half(), "n": state["n"]})


def test_an_object_in_memory_is_read_instead():
    assert_same(tensorlift.load(io.BytesIO(saved(sample_state())), mmap=True), sample_state())


CHANGES = {
    "saved over": lambda state, path: torch.save(state, path),
    "emptied": lambda state, path: path.write_bytes(b""),
    "overwritten": lambda state, path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda state, path: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_tensors_survive_a_change_to_their_file(write, change):
    if change != "deleted":
        require("leases")
    state = large_state()
    path = write(saved(state))

    def job():
        got = tensorlift.load(path, mmap=True)
        got["b"][0] = state["b"][0] = 1
        CHANGES[change](got, path)
        assert_same(got, state)
        if change == "saved over":
            assert_same(tensorlift.load(path), state)

    run_forked(job)
