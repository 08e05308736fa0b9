"""`tensor.data = value`, where torch's own would crash or refuse."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._compat import private
from .lazy import Lazy, become
from .tensors import is_plain, swap_data

_DATA: Any = torch.Tensor.data  # torch's own descriptor.


class _Need(NamedTuple):
    device_type: str | None  # Between it and the CPU, an assignment is to work as it does for CUDA.


_needs: list[_Need] = []
_LASTING = _Need("")


class _GuardedData:
    """torch would let `tensor.data = lazy` pass, and crash at the next use of that tensor."""

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        return _DATA.__get__(tensor, owner)  # On the class, that is torch's own descriptor.

    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if isinstance(tensor, Lazy) or (
            isinstance(value, Lazy) and type(tensor) is torch.nn.Parameter
        ):
            become(tensor, value)
            return
        value = value.keep_data() if isinstance(value, Lazy) else value
        if _crosses(tensor, value):
            _swap(tensor, value)
        else:
            _DATA.__set__(tensor, value)


def _crosses(tensor: torch.Tensor, value: object) -> bool:
    """torch allows it only among the back ends that it has built in."""
    if not isinstance(value, torch.Tensor) or tensor.is_cpu == value.is_cpu:
        return False
    return (
        _Need((value if tensor.is_cpu else tensor).device.type) in _needs
        and tensor.is_leaf
        and is_plain(tensor)
        and is_plain(value)
        and not private.can_assign_data(tensor, value)
    )


def _swap(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """The gradient goes along, since a tensor takes none from another device."""
    grad = tensor.grad
    moved = None if grad is None else grad.to(value.device, value.dtype)
    swap_data(tensor, value)
    if moved is not None and moved.shape == tensor.shape:
        tensor.grad = moved


def _follow_needs() -> None:
    if _needs and "data" not in vars(torch.Tensor):
        torch.Tensor.data = _GuardedData()  # type: ignore[assignment]
    elif not _needs and "data" in vars(torch.Tensor):
        del torch.Tensor.data


def guard_assignments() -> None:
    """It must run before a lazy tensor is given out, and lasts as long as the process."""
    if _LASTING not in _needs:
        _needs.append(_LASTING)
    _follow_needs()


@contextlib.contextmanager
def guarding_assignments(device_type: str | None = None) -> Iterator[None]:
    """The same, for lazy tensors that are gone by the end of the block, or for a plug-in device."""
    _needs.append(_Need(device_type))
    try:
        _follow_needs()
        yield
    finally:
        _needs.remove(_Need(device_type))
        _follow_needs()
