"""torch's dtypes, and the core's."""

from typing import Any

import torch

from .. import _native
from .._base.errors import UnsupportedError

# None where this torch is too old to have the dtype.
TORCH_DTYPES: dict[_native.DType, Any] = {
    dtype: getattr(torch, name, None) for name, dtype in _native.dtypes().items()
}
# Quantized tensors cannot be allocated empty, so their memory is allocated as plain integers.
ALLOCATED_DTYPES: dict[_native.DType, Any] = {
    dtype: {1: torch.uint8, 4: torch.int32}[dtype.size_bytes] if dtype.is_quantized else same
    for dtype, same in TORCH_DTYPES.items()
}
_CORE_DTYPES = {same: dtype for dtype, same in TORCH_DTYPES.items() if same is not None}


def core_dtype(dtype: torch.dtype) -> _native.DType:
    if dtype not in _CORE_DTYPES:
        raise UnsupportedError(f"{dtype} is not supported")
    return _CORE_DTYPES[dtype]


def is_cast_source(dtype: torch.dtype) -> bool:
    """Whether `dtype=` changes tensors of this dtype."""
    return dtype in _CORE_DTYPES and _CORE_DTYPES[dtype].is_cast_source


def as_cast_target(dtype: torch.dtype) -> _native.DType | None:
    """None if the engine cannot cast to it."""
    found = _CORE_DTYPES.get(dtype)
    return found if found is not None and found.is_cast_target else None
