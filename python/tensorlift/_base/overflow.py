"""The warning for finite values that a cast has made infinite."""

from .. import _native
from .errors import warn


def warn_of_overflow(file: str, tensors: list[str], dtype: object) -> None:
    """`dtype` is the core's, or torch's. With no tensors, it does nothing."""
    if tensors:
        name = dtype.name if isinstance(dtype, _native.DType) else str(dtype).removeprefix("torch.")
        warn(f"{file}: {_native.overflow_warning(tensors, name)}")
