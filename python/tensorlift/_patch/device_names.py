"""Makes torch understand "dml", and take "cuda" for the chosen device.

A torch function mode would do this in fewer lines, but it holds for one thread only, and slows
every operator. So the functions that take a device are wrapped instead.
"""

import copyreg
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._compat import private
from .._devices import names
from .._devices.routes import route_for
from . import arrivals, state
from .edits import Edits

_Device = torch.device

_FILLS = ("empty", "zeros", "ones", "full")
_LIKE = [f"{name}_like" for name in (*_FILLS, "rand", "randn", "randint")]
_OTHERS = ["normal", "empty_permuted", "from_file"]
_METHODS = [f"new_{name}" for name in (*_FILLS, "tensor", "empty_strided")]


def meant(spec: Any) -> Any:
    """The device that `spec` stands for under the patch, or else `spec` as it is."""
    if type(spec) is _Device:
        if spec.type != "cuda":
            return (spec.index is None and state.options.redirect.of_type(spec.type)) or spec
        index = spec.index
    elif type(spec) is int:
        index = spec
    elif isinstance(spec, str) and spec.partition(":")[0] == "dml":
        return names.device(spec)
    elif isinstance(spec, str) and spec.startswith("cuda"):
        index = _Device(spec).index
    else:
        return (isinstance(spec, str) and state.options.redirect.of_type(spec)) or spec
    return state.options.redirect.of_cuda(index) or spec


def _takes_device(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = meant(kwargs["device"])
    if kwargs.get("pin_memory") and state.options.replaces_cuda:  # It would ask CUDA's driver.
        kwargs["pin_memory"] = False
    return arrivals.noted(original(*args, **kwargs))


def _to(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (meant(args[0]), *args[1:])
    return _takes_device(original, self, *args, **kwargs)


def _cuda(
    original: Callable[..., Any], /, self: Any, device: Any = None, *args: Any, **kwargs: Any
) -> Any:
    wanted = meant("cuda" if device is None else device)
    if type(wanted) is _Device and wanted.type != "cuda":
        if isinstance(self, torch.UntypedStorage) and not route_for(wanted).has_storage:
            return wanted  # There can be no such storage. A `map_location` may return this instead.
        return self.to(device=wanted, **kwargs)
    # By its index, which is all that a storage's method takes.
    index = wanted.index if type(wanted) is _Device else device
    return arrivals.noted(original(self, index, *args, **kwargs))


def _module_cuda(_original: Any, /, self: torch.nn.Module, device: Any = None) -> Any:
    wanted = "cuda" if device is None else device
    # Not `self.to`: a subclass may have written that in terms of this method.
    return torch.nn.Module.to(self, _Device("cuda", wanted) if type(wanted) is int else wanted)


class _PassesForDevice(type):
    def __instancecheck__(cls, value: object) -> bool:
        return type(value) is _Device

    def __subclasscheck__(cls, other: type) -> bool:
        return other is cls or other is _Device

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _Device

    def __hash__(cls) -> int:
        return hash(_Device)

    def __getattr__(cls, name: str) -> Any:
        return getattr(_Device, name)


class _DeviceProxy(metaclass=_PassesForDevice):
    """Calling it gives a real torch.device. That class takes no subclass and no new name."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        kind, index = (*args, *kwargs.values(), None, None)[:2]
        if isinstance(kind, str) and kind.partition(":")[0] == "dml":
            return meant(kind if index is None else f"{kind}:{index}")
        # torch's own CUDA code numbers the real GPUs.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.cuda"):
            return _Device(*args, **kwargs)
        is_number = type(kind) is int and index is None  # Which torch refuses without a GPU.
        return (is_number and state.options.redirect.of_cuda(kind)) or meant(
            _Device(*args, **kwargs)
        )


_DeviceProxy.__module__ = "torch"
_DeviceProxy.__name__ = _DeviceProxy.__qualname__ = "device"


def _reduce_device(device: torch.device) -> tuple[Any, ...]:
    """pickle saves a class by name, and refuses one that its name no longer leads to."""
    return _DeviceProxy, device.__reduce__()[1]


def install(edits: Edits) -> None:
    # `with torch.device(...)` caches this table, and is called with torch's own functions.
    factories = {function.__name__ for function in private.device_constructors()}
    for name in sorted(factories.union(_LIKE, _OTHERS) & vars(torch).keys()):
        edits.wrap(torch, name, _takes_device)
    for name in _METHODS:
        edits.wrap(torch.Tensor, name, _takes_device)
    for owner in (torch.Tensor, torch.nn.Module):
        edits.wrap(owner, "to", _to)
    for holder in (torch.Tensor, torch.UntypedStorage):
        edits.wrap(holder, "cuda", _cuda)
    edits.wrap(torch.nn.Module, "cuda", _module_cuda)
    edits.keep_scriptable(_Device, _DeviceProxy)
    edits.set(torch, "device", _DeviceProxy)
    edits.set_item(copyreg.dispatch_table, _Device, _reduce_device)
