"""The types of error that torch.load raises where tensorlift raises one of its own."""

import contextlib
import os
import pickle
import pickletools
from typing import Any

import torch

from .._base.errors import CorruptError, DeviceUnavailableError, RefusedError, UnsupportedError
from .._base.platform import system
from .._compat import private
from .errors import also

_ZIP_SIGNATURE = b"PK\3\4"
_LEGACY_PICKLES = 5  # The magic number, the version, the system, the object, its storages' keys.


def position_of(f: Any) -> int | None:
    """None for a path, and for a stream that cannot tell."""
    try:
        return int(f.tell())
    except (AttributeError, OSError, ValueError):
        return None


def on_opening(error: Exception, f: Any, start: int | None, is_safe: bool) -> Exception:
    """For a file that could not be opened. A file object began at `start`."""
    is_path = isinstance(f, str | os.PathLike)
    if is_path and os.path.isdir(f):
        return also(error, system.FOLDER_ERROR)
    if not is_path and not hasattr(f, "seek"):
        return also(error, AttributeError)
    if is_safe and isinstance(error, UnsupportedError):
        return also(error, pickle.UnpicklingError)
    if not isinstance(error, CorruptError):
        return error
    kinds: list[type[Exception]] = []
    with contextlib.suppress(Exception):  # The file may be gone, or closed.
        if is_path and os.path.isfile(f):
            with open(f, "rb") as file:
                kinds = _kinds_of_damage(file, 0, is_safe)
        elif start is not None:
            kinds = _kinds_of_damage(f, start, is_safe)
    return also(error, *kinds)


def on_reading(error: Exception) -> Exception:
    """For a file that was opened, and whose data or objects are at fault."""
    if isinstance(error, RefusedError):  # Applications look for these words before they try again.
        return also(error, note=" (Weights only load failed)")
    if isinstance(error, DeviceUnavailableError) and '"cuda' in str(error):  # And for these.
        return also(error, note=" (Attempting to deserialize object on a CUDA device)")
    if isinstance(error, CorruptError) and isinstance(error.__cause__, Exception):
        return also(error, type(error.__cause__))  # torch lets a rebuild function's error through.
    return error


def _kinds_of_damage(file: Any, start: int, is_safe: bool) -> list[type[Exception]]:
    """Walks as far as torch would, but runs nothing, and reads no tensor."""
    file.seek(start)
    is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    file.seek(start)
    if is_zip:
        open_archive = private.archive_reader.get()
        try:
            open_archive(file)
        except Exception as error:
            return [type(error)]
        return [pickle.UnpicklingError]
    kinds: list[type[Exception]] = [pickle.UnpicklingError] if is_safe else []
    try:
        if _skip_pickle(file):
            for _ in range(_LEGACY_PICKLES - 1):
                _skip_pickle(file)
    except (ValueError, MemoryError) as error:
        # A loop over checkpoints in a row ends at EOFError, so other damage must not pass for it.
        ends_between_opcodes = "exhausted before seeing STOP" in str(error)
        kinds.append(EOFError if ends_between_opcodes else pickle.UnpicklingError)
    return kinds


def _skip_pickle(file: Any) -> bool:
    """Whether it held the legacy format's magic number."""
    values = (value for _, value, _ in pickletools.genops(file))
    return sum(value == torch.serialization.MAGIC_NUMBER for value in values) > 0
