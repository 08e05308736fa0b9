"""The exceptions. Each is also what a caller of torch.load would have caught."""

import contextlib
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType

from .. import _native

_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep  # The package's.


class Error(RuntimeError):
    """The base of tensorlift's errors. The system's own failures are plain OSError."""


class CorruptError(Error):
    """The file is damaged, truncated, or no checkpoint."""


class UnsupportedError(Error):
    """The file or the request is valid, but cannot be served."""


class RefusedError(Error, pickle.UnpicklingError):
    """The file asks for something that safe mode does not allow."""


class LimitError(Error):
    """The file is past a documented limit."""


class DeviceUnavailableError(Error):
    """The device is absent."""


class DeviceError(Error):
    """The device or its driver failed."""


class OutOfMemoryError(Error, MemoryError):
    """The device or the host is full."""


class ArgumentError(Error, ValueError):
    """An argument has a wrong value."""


_BY_KIND: dict[str, type[Error]] = {
    "corrupt": CorruptError,
    "unsupported": UnsupportedError,
    "refused": RefusedError,
    "limit": LimitError,
    "unavailable": DeviceUnavailableError,
    "device": DeviceError,
    "out_of_memory": OutOfMemoryError,
    "invalid_argument": ArgumentError,
}

for _class in (Error, *_BY_KIND.values()):
    _class.__module__ = "tensorlift"  # What a traceback shows, and a pickle imports.


def from_native(kind: str, message: str, errno: int) -> Exception:
    """The extension module calls this for each error of the core."""
    return OSError(errno, message) if kind == "io" else _BY_KIND.get(kind, Error)(message)


def first_line(error: BaseException) -> str:
    """Another library's error, fit to quote: it may repeat text from the file."""
    return _native.printable(str(error).strip().partition("\n")[0][:300])


def tensor_label(name: str) -> str:
    """What a message calls a tensor."""
    return f"tensor {_native.quote(name)}"


def some_of(names: list[str]) -> str:
    """A list that stays short enough for a message."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_FOLDER)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns, and points at the line that called into the package."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((level for level, frame in enumerate(frames, 1) if not _is_ours(frame)), 1)
    warnings.warn(message, category, stacklevel=level)


@contextlib.contextmanager
def releasing_on_error() -> Iterator[None]:
    """Keeps a traceback from holding a failed load's memory while the caller tries again."""
    try:
        yield
    except BaseException as error:
        release_frames(error)
        raise


def release_frames(error: BaseException) -> None:
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if _is_ours(frame):
                with contextlib.suppress(RuntimeError):  # The frame is still running.
                    frame.clear()
        cause = cause.__context__
