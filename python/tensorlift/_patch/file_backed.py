"""CPU tensors whose memory is a file's, so that the kernel can reclaim it."""

import torch

from .._compat import private
from .._transfer.tensors import is_plain

LARGE_BYTES = 256 << 10  # Below this, a temporary file costs more than the RAM that it saves.

NEEDS = (private.is_functorch_wrapper, private.is_functional_wrapper)

# An attribute of each such storage, which torch keeps while any tensor uses the storage.
_MARK = "_tensorlift_in_file"


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Dense, and of no class with rules of its own."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and is_plain(tensor)
        # The wrappers of vmap, grad and functionalization pass for plain tensors.
        and not private.is_functorch_wrapper(tensor)
        and not private.is_functional_wrapper(tensor)
    )


def is_large(tensor: torch.Tensor) -> bool:
    return is_ordinary(tensor) and tensor.is_cpu and tensor.nbytes >= LARGE_BYTES


def is_mapped(tensor: torch.Tensor) -> bool:
    """Whether its memory is a file's, whatever its size."""
    return tensor.is_cpu and is_ordinary(tensor) and is_in_file(tensor.untyped_storage())


def is_backed(tensor: torch.Tensor) -> bool:
    return is_large(tensor) and is_in_file(tensor.untyped_storage())


def is_in_file(storage: torch.UntypedStorage) -> bool:
    return getattr(storage, _MARK, False)


def mark(storage: torch.UntypedStorage, in_file: bool = True) -> None:
    setattr(storage, _MARK, in_file)
