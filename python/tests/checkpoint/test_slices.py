"""get_slice gives what indexing gives, and reads about the bytes that it needs."""

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices
from support.assemble import WRITERS, flipped, saved
from support.common import KIB, read_bytes

import tensorlift

BASE = torch.arange(4 * 6 * 40, dtype=torch.int32).view(4, 6, 40)
VIEWS = {
    "plain": BASE,
    "permuted": BASE.permute(2, 0, 1),
    "stepped": BASE[1:, ::2, 3::5],
    "expanded": BASE[0, :, :1].expand(3, 6, 4),
    "scalar": BASE[2, 3, 4],
}


@pytest.mark.parametrize("form", ["zip", "deflated", "big-endian"])
@pytest.mark.parametrize("name", VIEWS)
def test_any_basic_index(write, form, name):
    packed = {name: VIEWS[name].clone(memory_format=torch.contiguous_format)}
    path = write(WRITERS[form](packed if form == "big-endian" else VIEWS))  # Its writer packs.
    files = {each: tensorlift.safe_open(path, each) for each in ("pt", "numpy", "dlpack")}

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(basic_indices(tuple(VIEWS[name].shape), allow_newaxis=True))
    def check(index):
        want = VIEWS[name].numpy()[index]
        assert numpy.array_equal(files["numpy"].get_slice(name)[index], want)
        items = index if isinstance(index, tuple) else (index,)
        if all((getattr(item, "step", None) or 1) > 0 for item in items):
            assert numpy.array_equal(files["pt"].get_slice(name)[index], want)
            assert numpy.array_equal(
                numpy.from_dlpack(files["dlpack"].get_slice(name)[index]), want
            )

    check()


@pytest.mark.parametrize(
    "index",
    [[2, 0], (1, [5, 0]), (1, slice(2), [7, 9]), (..., torch.tensor([3])), BASE % 7 == 0, True],
    ids=["list", "int, list", "int, slice, list", "tensor", "mask", "bool"],
)
def test_lists_and_masks(write, index):
    with tensorlift.safe_open(write(saved(VIEWS))) as file:
        assert torch.equal(file.get_slice("plain")[index], BASE[index])


@pytest.mark.parametrize("index", [4, (0, -7), (0, 0, 0, 0), (..., ...)], ids=str)
def test_a_wrong_index(write, index):
    with tensorlift.safe_open(write(saved(VIEWS))) as file, pytest.raises(IndexError):
        file.get_slice("plain")[index]


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize(
    "index",
    [
        numpy.s_[100:300],
        numpy.s_[:, 256:384],
        numpy.s_[::8],
        numpy.s_[5::3, 900:],
        numpy.s_[:, ::64],
    ],
    ids=["rows", "columns", "every 8th row", "both", "every 64th column"],
)
def test_only_the_picked_bytes_are_read(write, form, index):
    whole = torch.rand(1024, 1024)
    with tensorlift.safe_open(write(WRITERS[form]({"w": whole})), dtype="float64") as file:
        file.get_slice("w")[0]  # The first read may import modules.
        before = read_bytes()
        got = file.get_slice("w")[index]
        assert read_bytes() - before < 4 * got.numel() + 16 * KIB
    assert torch.equal(got, whole[index].double())
    assert got.is_contiguous()


def test_only_a_slice_of_everything_has_a_checksum(write):
    whole = torch.rand(64, 64)
    with tensorlift.safe_open(write(flipped(saved({"w": whole.t()}), whole))) as file:
        assert file.get_slice("w")[:, 1:].shape == (64, 63)
        with pytest.raises(tensorlift.CorruptError, match="checksum"):
            file.get_slice("w")[:, :]
