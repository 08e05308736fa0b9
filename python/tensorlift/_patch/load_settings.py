"""The settings of torch.serialization that only torch's own loader can honour."""

import functools
import os
import types
import zipfile
from typing import Any

import torch

from .. import _native
from .._compat import private
from .._compat.queries import is_faking, maps_shared, skips_data

_TORCHS_FORMATS = ("zip", "legacy", "tar")


def wants_no_data() -> bool:
    return skips_data() or is_faking()


def needs_torch(f: Any, checkpoint: _native.Checkpoint, map_location: Any, is_mmap: bool) -> bool:
    """It may move a file object."""
    if checkpoint.format not in _TORCHS_FORMATS:
        return False
    is_zip = checkpoint.format == "zip"
    if is_zip and _assumes_big_endian() and not _states_byte_order(f):
        return True
    if is_zip and is_mmap and maps_shared() and isinstance(f, str | os.PathLike):
        devices = map(_device, _locations(checkpoint, map_location))
        if callable(map_location) or any(each and each.type == "cpu" for each in devices):
            return True
    if not _is_torchs(torch.serialization.default_restore_location):
        return True
    packages = private.package_registry.find() or []
    return not all(_is_torchs(deserializer) for _, _, deserializer in packages) and any(
        _reaches_other_deserializer(packages, location)
        for location in _locations(checkpoint, map_location)
    )


def _assumes_big_endian() -> bool:
    serialization = torch.serialization
    return serialization.get_default_load_endianness() is serialization.LoadEndianness.BIG


def _states_byte_order(f: Any) -> bool:
    try:
        with zipfile.ZipFile(f) as archive:
            return any(name.partition("/")[2] == "byteorder" for name in archive.namelist())
    except (zipfile.BadZipFile, OSError, AttributeError, ValueError):
        return False


def _locations(checkpoint: _native.Checkpoint, map_location: Any) -> list[str]:
    """Those that torch would pass to its deserializers."""
    saved = checkpoint.locations()
    if isinstance(map_location, dict):
        return [str(map_location.get(tag, tag)) for tag in saved]
    return saved if map_location is None or callable(map_location) else [str(map_location)]


def _device(location: str) -> torch.device | None:
    try:
        return torch.device(location)
    except RuntimeError:
        return None


def _is_torchs(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__module__", None) == torch.serialization.__name__


def _reaches_other_deserializer(packages: list[Any], location: str) -> bool:
    """Whether one that a program has registered comes before torch's own for that location."""
    device = _device(location)
    for _priority, tagger, deserializer in packages:
        if not _is_torchs(deserializer):
            return True
        # torch's own taggers look at nothing but the device.
        if device and _is_torchs(tagger) and tagger(types.SimpleNamespace(device=device)):
            break
    return False
