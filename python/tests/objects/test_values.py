"""Every dtype, every rebuild function, and the Python values around them."""

import collections

import numpy as np
import pytest
import torch
from support.assemble import call, named, saved, storage, tensor, zip_file
from support.common import (
    BOTH_MODES,
    PLAIN_DTYPES,
    QUANTIZED_DTYPES,
    assert_loads_like_torch,
    noise,
)
from support.compare import assert_same

import tensorlift

BOTH_FORMATS = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
BASE = torch.arange(24.0)


class Subclass(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("slot",)


class Wrapper(torch.Tensor):
    """A tensor without storage, whose data is in an attribute."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


def having(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def per_channel(zero_points):
    scales = torch.tensor([0.1, 0.2, 0.4])
    return torch.quantize_per_channel(BASE.view(8, 3), scales, zero_points, 1, torch.quint8)


def tied():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return [model.state_dict(), model.state_dict(keep_vars=True)]


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    moments = {"step": torch.tensor(1.0), "exp_avg": BASE}
    groups = [{"lr": 1e-3, "betas": (0.9, 0.999), "foreach": None, "params": [0]}]
    return {
        "model": model.state_dict(),
        "optimizer": {"state": {0: moments}, "param_groups": groups},
        "rng": torch.get_rng_state(),
    }


def cyclic():
    items = [BASE]
    table = {"items": items, "tuple": (items,)}
    items += [table, items, table["tuple"]]
    return table["tuple"]


VALUES = {
    "bare tensor": lambda: BASE,
    "scalar": lambda: [torch.tensor(1.5), BASE[3]],
    "empty": lambda: [torch.zeros(0), torch.zeros(2, 0, 3), BASE[5:5], BASE[24:]],
    "slices": lambda: [BASE[:4], BASE[2:10], BASE[20:]],
    "transposed": lambda: BASE.view(2, 3, 4).permute(2, 0, 1),
    "stepped": lambda: [BASE[1::5], BASE.view(4, 6).diagonal(), BASE.unfold(0, 4, 2)],
    "expanded": lambda: BASE[:3].expand(1000, 3),
    "channels last": lambda: noise(2, 3, 3, 3).contiguous(memory_format=torch.channels_last),
    "conjugate": lambda: torch.tensor([1 + 2j]).conj(),
    "negated": lambda: BASE._neg_view(),
    "requires_grad": lambda: BASE.clone().requires_grad_(),
    "same object": lambda: {"a": BASE, "b": BASE, "alias": BASE[:]},
    "tied": tied,
    "parameters": lambda: [
        torch.nn.Parameter(BASE),
        torch.nn.Parameter(torch.tensor(3), requires_grad=False),
    ],
    "tensor attributes": lambda: having(BASE[:], note="x", scale=torch.ones(1)),
    "parameter attributes": lambda: having(torch.nn.Parameter(BASE), main_grad=BASE[:2]),
    "meta": lambda: torch.empty(3, 4, dtype=torch.float16, device="meta").t().requires_grad_(),
    "typed storage": lambda: [BASE._typed_storage(), BASE],
    "sparse COO": lambda: BASE.view(4, 6).to_sparse(),
    "sparse uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1, 0]], BASE[:6].view(3, 2)),
    "sparse CSR": lambda: BASE.view(4, 6).to_sparse_csr(),
    "sparse CSC": lambda: BASE.view(4, 6).to_sparse_csc(),
    "sparse BSR": lambda: BASE.view(4, 6).to_sparse_bsr((2, 2)),
    "sparse BSC": lambda: BASE.view(4, 6).to_sparse_bsc((2, 3)),
    "per-channel": lambda: per_channel(torch.tensor([0, 1, 2])),
    "per-channel float": lambda: per_channel(torch.tensor([0.5, 1.0, 2.0])),
    "training state": training_state,
    "cycles": cyclic,
    "no tensors": lambda: None,
    "integers": lambda: [
        sign * 2**bits for bits in (0, 8, 16, 31, 63, 64, 3000) for sign in (1, -1)
    ],
    "floats": lambda: [-0.0, float("inf"), float("nan"), 5e-324, complex(1, -0.0)],
    "text": lambda: ["", "\0", "名前😀", "\udc80", "x" * 70_000, b"", b"\0\xff", bytearray()],
    "odd keys": lambda: {1: BASE, (2, "a"): BASE[1:], 2.5: 0, None: 0, False: 0, b"k": 0},
    "containers": lambda: [{1, 2}, set(), collections.Counter("aab"), list(range(2500))],
    "torch values": lambda: [
        torch.device("cuda", 3),
        torch.bfloat16,
        torch.Size([2, 3]),
        torch.sparse_csr,
        torch.per_channel_affine,
    ],
    "long memo": lambda: {str(index): torch.tensor(index) for index in range(300)},
}


@BOTH_MODES
@BOTH_FORMATS
@pytest.mark.parametrize("name", VALUES)
def test_a_value_loads_as_in_torch(write, name, legacy, weights_only):
    assert_loads_like_torch(write(saved(VALUES[name](), legacy)), weights_only)


@BOTH_MODES
@BOTH_FORMATS
@pytest.mark.parametrize("dtype", PLAIN_DTYPES, ids=str)
def test_every_dtype(write, dtype, legacy, weights_only):
    # The original is the reference: torch cannot read its newer dtypes back from a legacy file.
    values = noise(4, 6, dtype=dtype)
    want = [values, values[1:, 2:]]
    assert_same(tensorlift.load(write(saved(want, legacy)), weights_only=weights_only), want)


@BOTH_MODES
@BOTH_FORMATS
@pytest.mark.parametrize("dtype", QUANTIZED_DTYPES, ids=str)
def test_every_quantized_dtype(write, dtype, legacy, weights_only):
    values = torch.quantize_per_tensor(BASE.view(4, 6)[:, :5].contiguous(), 2.5, 1, dtype)
    assert_loads_like_torch(write(saved(values, legacy)), weights_only)


@BOTH_MODES
def test_one_storage_under_several_dtypes(write, weights_only):
    values = noise(8, dtype=torch.complex32)
    state = [values[2:], values.view(torch.bits16), values.view(torch.float8_e5m2)[3:]]
    assert_loads_like_torch(write(saved(state)), weights_only)


@BOTH_MODES
def test_one_empty_storage_under_two_dtypes(write, weights_only):
    empty = torch.zeros(0)
    state = [empty, empty.view(torch.int32)]
    assert_same(tensorlift.load(write(saved(state)), weights_only=weights_only), state)


@BOTH_MODES
def test_an_untyped_storage(write, weights_only):
    assert_loads_like_torch(write(saved(BASE.untyped_storage())), weights_only)


@BOTH_MODES
def test_a_nested_tensor(write, weights_only):
    nested = torch.nested.nested_tensor([BASE[:6].view(2, 3), BASE[:12].view(4, 3)])
    assert_loads_like_torch(write(saved(nested)), weights_only)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch cannot save jagged tensors")
def test_a_jagged_tensor(write):
    jagged = torch.nested.nested_tensor([BASE[:2], BASE[:5]], layout=torch.jagged)
    got = tensorlift.load(write(saved(jagged)), weights_only=False)
    assert got.layout == torch.jagged
    assert_same([got.values(), got.offsets()], [jagged.values(), jagged.offsets()], exact=False)


@BOTH_MODES
@pytest.mark.parametrize(
    "make",
    [
        lambda: having(BASE.as_subclass(Subclass), note=[BASE]),
        lambda: having(BASE.as_subclass(Slotted), slot=1, note=2),
        lambda: Wrapper(BASE),
    ],
    ids=["plain", "slots", "wrapper"],
)
def test_tensor_subclasses(write, allow, make, weights_only):
    if weights_only:
        allow(Subclass, Slotted, Wrapper)
    assert_loads_like_torch(write(saved(make())), weights_only)


def rebuild(name, *args):
    return call(f"torch._utils._rebuild_{name}", *args)


FLOATS = tensor(storage("0", 24), (24,))
HOOKS = call("collections.OrderedDict")
V2 = named("torch._utils._rebuild_tensor_v2")
V2_ARGUMENTS = (storage("0", 24), 0, (24,), (1,), False, HOOKS)

OLD_SPELLINGS = {
    "first rebuild_tensor": rebuild("tensor", storage("0", 24), 2, (2, 3), (1, 4)),
    "hooks as None": rebuild("tensor_v2", *V2_ARGUMENTS[:-1], None),
    "first rebuild_from_type": call(
        "torch._tensor._rebuild_from_type", V2, named("torch.Tensor"), V2_ARGUMENTS, {"a": 1}
    ),
    "module torch.tensor": call(
        "torch.tensor._rebuild_from_type", V2, named("torch.Tensor"), V2_ARGUMENTS, {"a": 1}
    ),
    "Parameter called": call("torch.nn.parameter.Parameter", FLOATS, False),
    "COO without its flag": rebuild(
        "sparse_tensor",
        torch.sparse_coo,
        (tensor(storage("1", 24, kind="Long"), (1, 24), (24, 1)), FLOATS, torch.Size([30])),
    ),
    "per-channel lists": rebuild(
        "qtensor",
        storage("0", 96, kind="QInt8"),
        *(0, (2, 48), (48, 1)),
        (named("torch.per_channel_affine"), [0.5, 0.25], [0, 1], 0),
        *(False, HOOKS),
    ),
}


@BOTH_MODES
@pytest.mark.parametrize("name", OLD_SPELLINGS)
def test_the_spellings_of_older_versions(write, name, weights_only):
    path = write(zip_file(OLD_SPELLINGS[name], [BASE, torch.arange(24)]))
    assert_loads_like_torch(path, weights_only)


@BOTH_MODES
@pytest.mark.parametrize(
    "map_location",
    ["cpu", torch.device("cpu"), {"xla:0": "cpu"}, lambda storage, location: storage],
    ids=["string", "device", "dict", "callable"],
)
@pytest.mark.parametrize(
    ("function", "data"),
    [
        ("device_tensor_from_cpu_tensor", FLOATS),
        ("device_tensor_from_numpy", np.arange(24, dtype=np.float32)),
        ("xla_tensor", np.arange(24, dtype=np.float32)),
    ],
    ids=["tensor", "numpy", "xla"],
)
def test_a_tensor_from_a_device_without_storage(write, function, data, map_location, weights_only):
    path = write(zip_file({"w": rebuild(function, data, torch.bfloat16, "xla:0", True)}, [BASE]))
    got = tensorlift.load(path, map_location, weights_only=weights_only)
    assert_same(got, {"w": BASE.bfloat16().requires_grad_()})


def test_a_meta_tensor_is_reported_when_a_device_was_asked_for(write):
    state = {"real": BASE, "hollow": torch.empty(2, device="meta")}
    with pytest.warns(UserWarning, match="hollow"):
        got = tensorlift.load(write(saved(state)), map_location="cpu")
    assert_same(got, state)
