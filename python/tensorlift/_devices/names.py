"""Turns the spellings of a device into a torch.device that is really there."""

import operator
import re
from typing import TypeAlias

import torch

from .. import _native
from .._base.errors import ArgumentError, DeviceUnavailableError
from .._compat.queries import privateuse1_name
from . import directml
from .failures import DEVICE_ERRORS, device_text

DeviceLike: TypeAlias = str | int | torch.device

CPU = torch.device("cpu")
META = torch.device("meta")

_LAST_INDEX = 127  # torch keeps an index in one byte.


def device(spec: DeviceLike) -> torch.device:
    """The torch.device that `spec` names, with its index.

    Takes what `Tensor.to` takes, and "dml" or "dml:N". An integer is an index on the machine's
    accelerator. Raises DeviceUnavailableError if the device is absent.

    Example:
        >>> tensorlift.device("cpu:0")
        device(type='cpu')
        >>> tensorlift.device("cuda:99")
        Traceback (most recent call last):
        tensorlift.DeviceUnavailableError: device "cuda:99" is not available: ...
    """
    return resolve_device(spell_device(spec))


def spell_device(spec: object) -> str:
    """`spec` in the core's grammar. The device need not be present."""
    if isinstance(spec, str | torch.device):
        text = str(spec)
        if "=" in text or "," in text:
            raise ArgumentError(f"{_native.quote(text)} is not one device")
        return _native.MapLocation(text).resolve("")
    if isinstance(spec, bool) or not hasattr(spec, "__index__"):
        raise TypeError(f"a device is a string, a torch.device or an index, not {spec!r}")
    # A program that has redirected "cuda" has one GPU, and means that by its number.
    kinds = _accelerator_types() if torch.device("cuda").type == "cuda" else ()
    kind = next((kind for kind in kinds if _count(kind)), "cuda")
    return spell_device(f"{kind}:{operator.index(spec)}")


def resolve_device(name: str) -> torch.device:
    """The device of a saved tag, or of a result of `spell_device`."""
    try:
        return _open(name)
    except DeviceUnavailableError as error:
        message = f"device {_native.quote(name)} is not available: {error}"
        raise DeviceUnavailableError(message) from error.__cause__


def resolve_lazily(name: str) -> torch.device:
    """As `resolve_device`, but a bare "cuda" or "xpu" stays bare, and starts no runtime.

    A DeviceMesh selects its rank's GPU only before that start, and no fork can use it after.
    """
    # Unlike `is_available`, `device_count` asks no driver where it can help it.
    if starts_lazily(name) and getattr(torch, name).device_count():
        return torch.device(name)
    return resolve_device(name)


def starts_lazily(kind: str) -> bool:
    return kind in _accelerator_types() and hasattr(getattr(torch, kind, None), "is_initialized")


def is_nvidia(device: torch.device) -> bool:
    """A ROCm build of torch calls its devices "cuda" too."""
    return device.type == "cuda" and torch.version.hip is None


def present_devices() -> list[str]:
    names = ["cpu"]
    for kind in _accelerator_types():
        shown = (
            "dml" if kind == "privateuseone" and directml.is_directml(torch.device(kind)) else kind
        )
        names += [f"{shown}:{index}" for index in range(_count(kind) or 0)]
    return names


def _accelerator_types() -> tuple[str, ...]:
    return (privateuse1_name(), "cuda", "xpu", "mps")


def _count(kind: str) -> int | None:
    """None if torch has no module that can say."""
    module = getattr(torch, kind, None)
    if module is None or not hasattr(module, "is_available"):
        return None
    if not module.is_available():
        return 0
    return int(module.device_count()) if hasattr(module, "device_count") else None


def _open(name: str) -> torch.device:
    kind, _, digits = name.partition(":")
    if kind in ("cpu", "meta"):
        return CPU if kind == "cpu" else META
    if not re.fullmatch(r"\w+(:\d{1,5})?", name, re.ASCII):
        raise DeviceUnavailableError("torch knows no such device")
    index = int(digits) if digits else None
    if kind == "cuda":  # torch has the last word on a name: a program may have redirected this one.
        asked = index and min(index, _LAST_INDEX)
        meant = torch.device(kind) if asked is None else torch.device(kind, asked)
        if (meant.type, meant.index) != (kind, asked):
            return meant if meant.index is not None else _open(meant.type)
    if kind == "dml" and privateuse1_name() != "dml":
        return directml.open_adapter(index)
    try:
        wanted = torch.device(kind) if index is None else torch.device(kind, index)
    except RuntimeError:
        raise DeviceUnavailableError("torch knows no such device") from None
    index = wanted.index if index is None else index
    if directml.is_directml(wanted):
        return directml.open_adapter(index)
    count = _count(wanted.type)
    if count is not None and (index or 0) >= count:
        raise DeviceUnavailableError(f"torch sees {count} devices of that type")
    try:
        found = torch.empty(0, dtype=torch.float32, device=wanted).device
    except (*DEVICE_ERRORS, ImportError, AssertionError) as error:
        raise DeviceUnavailableError(f"torch cannot use it ({device_text(error)})") from error
    if found.type != wanted.type or index not in (None, found.index or 0):
        raise DeviceUnavailableError(f"torch puts its tensors on {found}")
    return found
