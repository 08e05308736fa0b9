"""Opens a checkpoint from a path or a file object."""

import functools
import io
import os
import re
import stat
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeAlias

from .. import _native
from .._base.errors import ArgumentError, Error
from .._base.platform import system
from .redaction import public_name
from .remote import open_url
from .store import is_url, resembles_url

FileLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes] | IO[bytes]
StorageOptions: TypeAlias = Mapping[str, Any] | None


Reopen: TypeAlias = Callable[[], _native.Checkpoint | None]  # None if the file is gone.


class OpenedCheckpoint:
    """A checkpoint, and the way to leave its file object where torch.load would."""

    def __init__(
        self,
        f: FileLike,
        verify: bool,
        storage_options: StorageOptions = None,
        variant: str | None = None,
        packed: bool = False,
    ) -> None:
        if not isinstance(variant, str | None):
            raise TypeError(f'variant is text such as "fp16", not {variant!r}')
        options = _native.OpenOptions(verify, variant or "", bool(packed))
        self._stream: tuple[Any, int] | None = None
        self._reopen: Reopen | None = None
        self._is_file = isinstance(f, str | bytes | os.PathLike) or _is_plain_file(f)
        if isinstance(f, str) and is_url(f):
            self._is_file = False
            self.checkpoint = open_url(f, storage_options, options)
        elif storage_options:
            raise ArgumentError("storage_options is for a URL")
        elif isinstance(f, str | bytes | os.PathLike):
            self.checkpoint = _open_path(os.fsdecode(f), options)
            if not system.CAN_REPLACE_OPEN_FILES:
                path = os.path.abspath(os.fsdecode(f))
                self._reopen = functools.partial(_open_again, path, options)
        elif variant:
            raise ArgumentError(f"{name_of(f)}: a variant needs the path of a folder")
        elif isinstance(f, io.TextIOBase):
            raise TypeError('the file is open in text mode; open it with "rb"')
        elif not hasattr(f, "read"):
            what = "None" if f is None else f"of type {type(f).__name__}"
            raise TypeError(f"the path is {what}; give a path or a binary file object")
        elif (start := _position(f)) is None:
            self.checkpoint = _native.open_stream(f.read, name_of(f), options)
        else:
            self._stream = f, start
            self.checkpoint = _open_seekable(f, start, options)

    def way_back(self) -> Reopen | None:
        """For reading it again much later. None for a stream, which cannot be.

        It holds the file open, which outlasts a deletion, except where that would make the
        program's own `os.replace` fail.
        """
        if not (self._is_file and system.CAN_REPLACE_OPEN_FILES):
            return self._reopen
        checkpoint = self.checkpoint
        return lambda: checkpoint

    def finish(self) -> None:
        if self._stream is not None:
            stream, start = self._stream
            stream.seek(start + self.checkpoint.end_offset)


def _open_again(path: str, options: _native.OpenOptions) -> _native.Checkpoint | None:
    try:
        return _open_path(path, options)
    except (OSError, Error):
        return None


def _open_path(path: str, options: _native.OpenOptions) -> _native.Checkpoint:
    # Opened and read here, so that Ctrl-C can end the wait for its writer.
    if _native.is_pipe(path):
        if options.variant:
            raise ArgumentError(f"{path}: a variant needs the path of a folder")
        with open(path, "rb") as pipe:
            return _native.open_stream(pipe.read, path, options)
    if not resembles_url(path):
        os.stat(path)  # For Python's own error, which has a `filename`.
    return _native.open_path(path, options)


def name_of(stream: Any) -> str:
    is_path = isinstance(stream, str | bytes | os.PathLike)
    name = stream if is_path else getattr(stream, "name", None)
    if name and isinstance(name, str | bytes | os.PathLike):
        text = os.fsdecode(name)
        return public_name(re.sub(":/+", "://", text, count=1)) if resembles_url(text) else text
    return f"<{type(stream).__name__}>"


def _position(stream: Any) -> int | None:
    """None for a stream that cannot seek."""
    try:
        # A gzip wrapper claims that it can, whatever lies under it.
        for layer in (stream, getattr(stream, "fileobj", stream)):
            if hasattr(layer, "seekable") and not layer.seekable():
                return None
            # On Windows, so does a pipe.
            if _is_plain_file(layer) and stat.S_ISFIFO(os.fstat(layer.fileno()).st_mode):
                return None
        position: int = stream.tell()
        stream.seek(position)
    except (AttributeError, OSError):
        return None
    return position


def _is_plain_file(stream: Any) -> bool:
    """Exact types only: a subclass or a wrapper may have a descriptor that is not its content."""
    buffered = type(stream) in (io.BufferedReader, io.BufferedRandom)
    return type(stream.raw if buffered else stream) is io.FileIO


def _open_seekable(stream: Any, start: int, options: _native.OpenOptions) -> _native.Checkpoint:
    name = name_of(stream)
    if type(stream) is io.BytesIO:
        return _native.open_bytes(stream.getvalue(), start, name, options)
    if _is_plain_file(stream):
        stream.flush()
        return _native.open_descriptor(system.native_descriptor(stream), start, name, options)
    stream.seek(0, os.SEEK_END)
    size = max(stream.tell() - start, 0)
    return _native.open_reader(_reader(stream, start), size, name, options)


def _reader(stream: Any, start: int) -> Callable[[int, int], bytes]:
    lock = threading.Lock()

    def read(offset: int, size: int) -> bytes:
        pieces = []
        with lock:
            stream.seek(start + offset)
            while size > 0 and (piece := stream.read(size)):
                pieces.append(piece)
                size -= len(piece)
        return b"".join(pieces)

    return read
