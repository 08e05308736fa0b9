"""dtype= gives the bits that Tensor.to gives."""

import pytest
import torch
from support.assemble import WRITERS, saved
from support.common import BOTH_MODES, KIB, large_state, noise
from support.compare import assert_same

import tensorlift

pytestmark = pytest.mark.filterwarnings("ignore:.*became infinite")

TARGETS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOAT8 = [value for name, value in vars(torch).items() if name.startswith("float8_")]

# Older versions of torch narrow a float64 by way of float32, and so can miss the nearest value.
ROUNDS_TWICE = torch.tensor(1 + 2**-11 + 2**-40, dtype=torch.float64).half() == 1


def one_nan(values):
    """torch's scalar and vector kernels disagree about the sign and payload of a NaN."""
    return values.masked_fill(values.isnan(), torch.nan) if values.is_floating_point() else values


def assert_cast(got, source, target):
    want = source.to(target) if source.is_floating_point() else source
    assert_same(one_nan(got), one_nan(want))


def every_pattern(dtype):
    integer = {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
    return torch.arange(256**dtype.itemsize).to(integer).view(dtype)


def rounding_boundaries(dtype):
    """The midpoints between neighbouring 16-bit floats, and the values on either side of them."""
    parts = []
    for narrow in (torch.float16, torch.bfloat16):
        values = every_pattern(narrow).double()
        middle = ((values[:-1] + values[1:]) / 2).to(dtype)
        overflow = values[values.isfinite()].topk(2).values @ torch.tensor([1.5, -0.5]).double()
        middle = torch.cat([middle, overflow.to(dtype).view(1)])
        parts += [middle, middle.nextafter(middle * 2), middle.nextafter(middle * 0)]
    return torch.cat(parts)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, *FLOAT8], ids=str)
def test_every_narrow_bit_pattern(write, source, target):
    values = every_pattern(source)
    assert_cast(tensorlift.load(write(saved(values)), dtype=target), values, target)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("source", [torch.float32, torch.float64], ids=str)
def test_wide_values_round_as_in_torch(write, source, target):
    values = torch.cat([rounding_boundaries(source), noise(100_003, dtype=source)])
    if ROUNDS_TWICE and target.itemsize == 2:
        values = values.float().to(source)
    assert_cast(tensorlift.load(write(saved(values)), dtype=target), values, target)


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("target", [torch.bfloat16, torch.float64], ids=str)
def test_a_cast_in_pieces_from_every_format(write, form, target):
    state = large_state()
    got = tensorlift.load(write(WRITERS[form](state)), dtype=target, host_budget=256 * KIB)
    assert list(got) == list(state)
    for name, values in state.items():
        assert_cast(got[name], values, target)


@BOTH_MODES
@pytest.mark.parametrize("source", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_views_of_one_storage_still_share_it(write, source, weights_only):
    def views(base):
        return [base[2:8], base.view(3, 4).t(), base[1::5], torch.nn.Parameter(base)]

    base = torch.arange(12.0).to(source)
    got = tensorlift.load(write(saved(views(base))), dtype="float16", weights_only=weights_only)
    assert_same(got, views(base.half()))


def test_other_kinds_of_number_are_left_alone(write):
    scales = torch.tensor([0.1, 0.3], dtype=torch.float64)
    state = {
        "integer": torch.arange(3),
        "bool": torch.tensor([True]),
        "complex": torch.tensor([0.1 + 2j]),
        "python": 0.1,
        "quantized": torch.quantize_per_channel(
            torch.ones(2, 3), scales, torch.tensor([0, 1]), 0, torch.qint8
        ),
    }
    assert_same(tensorlift.load(write(saved(state)), dtype=torch.float16), state)


def test_sparse_and_meta_tensors_are_cast(write):
    state = [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), torch.empty(2, device="meta")]
    got = tensorlift.load(write(saved(state)), dtype=torch.float64)
    assert_same(got, [values.double() for values in state], exact=False)


@pytest.mark.parametrize("dtype", [torch.int8, torch.complex64, torch.float8_e5m2, "float17"])
def test_other_targets_are_an_error(write, dtype):
    with pytest.raises(tensorlift.ArgumentError):
        tensorlift.load(write(saved(torch.ones(1))), dtype=dtype)
