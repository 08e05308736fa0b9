"""Opens a path or a file object for a save."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

from .. import _native
from .._base.platform import system
from .._base.scratch import temporary_file


def _can_replace(path: str) -> bool:
    return not _native.is_pipe(path) and (os.path.isfile(path) or not os.path.exists(path))


@contextlib.contextmanager
def open_output(f: Any, path: str | None) -> Iterator[_native.OutputFile]:
    """The engine writes out of order, so a stream gets a copy of a finished temporary file."""
    if path is not None and _can_replace(path):
        yield _native.replace_file(path)
        return
    with contextlib.ExitStack() as stack:
        stream = f if path is None else stack.enter_context(open(path, "wb"))
        file = stack.enter_context(temporary_file())
        yield _native.write_descriptor(system.native_descriptor(file), "the temporary file")
        file.seek(0)
        shutil.copyfileobj(file, stream)
        if hasattr(stream, "flush"):
            stream.flush()
