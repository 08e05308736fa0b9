"""What the released files hold, computed without tensorlift and without chance.

Files of every release are compared with these values, so never change one: add a sample. Use only
what the oldest supported torch has.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

import torch

_COMMON_DTYPES = (
    *("float64", "int64", "uint64", "complex64", "float32", "int32", "uint32"),
    *("float16", "bfloat16", "int16", "uint16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8"),
)
_ZIP_DTYPES = ("complex128", "float8_e4m3fnuz", "float8_e5m2fnuz")
METADATA = {"format": "pt", "note": 'naïve "quotes"\n', "empty": ""}


def _pattern(dtype, salt):
    """Arbitrary bits, and last all ones: a NaN with a payload, where the dtype has such."""
    dtype = getattr(torch, dtype)
    data = [(salt * 29 + at * 37) % 256 for at in range(5 * dtype.itemsize)]
    data += [255] * dtype.itemsize
    return torch.tensor(data, dtype=torch.uint8).view(dtype).reshape(2, 3)


def _ramp(*shape, start):
    """Exact in float32, and not in 16 bits."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float32)
    return (steps * (1027 / 4096) + start).reshape(shape)


def _dtypes(names):
    tensors = {name: _pattern(name, salt) for salt, name in enumerate(names)}
    return tensors | {"bool": torch.tensor([True, False, True])}


def all_dtypes():
    return _dtypes(_COMMON_DTYPES + _ZIP_DTYPES)


def _views():
    embedding, base = _ramp(5, 4, start=-2), _ramp(4, 6, start=10)
    return {
        "steps": torch.tensor([7, -(2**40)]),
        "embed.weight": embedding,
        "head.weight": embedding,
        "rows": base[1:3],
        "transposed": base.t(),
        "stepped": base[1:, 1::2],
        "expanded": _ramp(3, start=20).expand(2, 3),
        "channels_last": _ramp(1, 3, 2, 2, start=30).contiguous(memory_format=torch.channels_last),
        "scalar": torch.tensor(-0.0),
        "empty": torch.zeros(0, 3),
    }


def training_state():
    model = collections.OrderedDict(_views())
    model._metadata = collections.OrderedDict({"": {"version": 1}})
    return {
        "model": model,
        "parameters": [
            torch.nn.Parameter(_ramp(2, 2, start=40)),
            torch.nn.Parameter(_ramp(2, start=50), requires_grad=False),
        ],
        "optimizer": {"state": {0: {"moments": (_ramp(2, start=60), [_ramp(1, start=70)])}}},
        "numbers": [None, True, 0, -1, 255, 65536, 2**31, -(2**70), 0.1, -0.0, float("inf")],
        "texts": ("", "naïve ☃", b"\x00\xff"),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")],
        "nothing": [{}, [], ()],
    }


def sparse():
    checked = {"check_invariants": True}
    return {
        "coo": torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], _ramp(3, start=1), **checked),
        "coalesced": torch.sparse_coo_tensor([[0, 2, 4]], _ramp(3, start=2), **checked).coalesce(),
        "csr": torch.sparse_csr_tensor([0, 2, 3], [0, 2, 1], _ramp(3, start=3), **checked),
    }


def flat():
    return _views() | _dtypes(_COMMON_DTYPES)


def _packed(tensors):
    """As safetensors holds them: widest elements first, each row-major in memory of its own."""
    in_order = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    return {name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in in_order}


def _packed_flat():
    return _packed(flat())


def _packed_views():
    return _packed(_views())


def _cast_views():
    return _packed({k: t.bfloat16() if t.is_floating_point() else t for k, t in _views().items()})


class Sample(NamedTuple):
    given: Callable  # Makes what is saved, or what torch saves for `convert` to read.
    expected: Callable  # Makes what must come back.
    options: dict | list  # The keywords of `save`, or the flags of `convert`.
    format: str = "zip"
    metadata: dict | None = None


# By the name that opens each.
SAMPLES = {
    "save-protocol-2.pt": Sample(training_state, training_state, {}),
    "save-protocol-4.pt": Sample(training_state, training_state, {"pickle_protocol": 4}),
    "save-protocol-5.pt": Sample(training_state, training_state, {"pickle_protocol": 5}),
    "save-dtypes.pt": Sample(all_dtypes, all_dtypes, {}),
    "save-sparse.pt": Sample(sparse, sparse, {}),
    "save.safetensors": Sample(flat, _packed_flat, {"metadata": METADATA}, "safetensors", METADATA),
    "convert.safetensors": Sample(flat, _packed_flat, [], "safetensors", {"format": "pt"}),
    "convert-cast.safetensors": Sample(
        training_state,
        _cast_views,
        ["--key", "model", "--dtype", "bfloat16"],
        "safetensors",
        {"format": "pt"},
    ),
    "convert-shards.safetensors.index.json": Sample(
        _views, _packed_views, ["--max-shard-size", "200"], "sharded", {"format": "pt"}
    ),
}
