"""Opens a path or a file object for a save."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

from .. import _native
from .._base.platform import system
from .._base.scratch import temporary_file


def can_replace(path: str) -> bool:
    """Whoever holds a descriptor would be left with the old file."""
    if _native.is_pipe(path) or system.names_descriptor(path):
        return False
    return os.path.isfile(path) or not os.path.exists(path)


def _open_as_is(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC, 0o666)


@contextlib.contextmanager
def open_output(f: Any, path: str | None) -> Iterator[_native.OutputFile]:
    """The engine writes out of order, so a stream gets a copy of a finished temporary file."""
    if path is not None and can_replace(path):
        yield _native.replace_file(path)
        return
    with contextlib.ExitStack() as stack:
        # A descriptor's file is emptied only once there is something to put in it.
        stream = f if path is None else stack.enter_context(open(path, "wb", opener=_open_as_is))
        file = stack.enter_context(temporary_file())
        yield _native.write_descriptor(system.native_descriptor(file), "the temporary file")
        file.seek(0)
        if path is not None and os.path.isfile(path) and not _native.is_pipe(path):
            stream.truncate(0)
        shutil.copyfileobj(file, stream)
        if hasattr(stream, "flush"):
            stream.flush()
