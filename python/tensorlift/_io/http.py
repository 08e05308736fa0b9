"""Range reads over HTTP, on the session of fsspec's file system.

fsspec's own `cat_file` would take a whole body for a range, and hides the headers that tell
whether two answers come from one version of the file.
"""

import errno
import re
import weakref
from typing import IO, Any

import aiohttp
from fsspec.asyn import sync

from .. import _native
from .._base.errors import UnsupportedError, warn
from .._base.platform import system
from .._base.scratch import temporary_file
from .store import changed, retrying

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=30)
_PIECE_BYTES = 1 << 20
_PASSING = (408, 425, 429)  # With all from 500 on, the statuses that are worth another try.


class HttpStore:
    def __init__(self, filesystem: Any, url: str, name: str) -> None:
        self._filesystem, self._url, self._name = filesystem, url, name
        self._version: tuple[Any, ...] | None = None
        self.size = 0
        self.descriptor: int | None = None
        copy = retrying(name, lambda: sync(filesystem.loop, self._open))
        if copy is not None:
            weakref.finalize(self, copy.close)
            self.descriptor = system.native_descriptor(copy)
            warn(f"{_native.printable(name)}: the server ignores Range, so it was copied to a file")

    def fetch(self, start: int, end: int) -> bytes:
        data: bytes = sync(self._filesystem.loop, self._fetch, start, end)
        return data

    def check_unchanged(self) -> None:
        """Each answer has been checked already."""

    async def _request(self, start: int, end: int) -> Any:
        session = await self._filesystem.set_session()
        options = {"timeout": _TIMEOUT, **self._filesystem.kwargs}
        ours = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **ours}
        return session.get(self._filesystem.encode_url(self._url), **options)

    def _check_status(self, response: Any) -> None:
        status, shown = response.status, _native.printable(self._name)
        if status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, f"{shown}: the server answers {status}")
        if status in (401, 403):
            raise PermissionError(errno.EACCES, f"{shown}: the server answers {status}")
        if status >= 500 or status in _PASSING:
            raise ConnectionError(f"the server answers {status}")
        if status not in (200, 206, 416):
            raise UnsupportedError(f"{shown}: the server answers {status}")

    def _check_range(self, response: Any, start: int, end: int) -> int:
        """Returns the size of the whole."""
        found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
        headers = [response.headers.get(key) for key in ("ETag", "Last-Modified")]
        version = (found and found[3], headers[0] or headers[1])
        if found and version != (self._version or version):
            raise changed(self._name)
        if not found or (int(found[1]), int(found[2])) != (start, end - 1):
            raise ConnectionError("the server did not answer with the range that was asked for")
        self._version = version
        return int(found[3])

    async def _open(self) -> IO[bytes] | None:
        """A GET, because a signed URL allows no HEAD. Returns a copy, if it gets the whole."""
        async with await self._request(0, 1) as response:
            self._check_status(response)
            if response.status == 206:
                self.size = self._check_range(response, 0, 1)
            if response.status != 200 or response.content_length == 0:  # 416: the file is empty.
                return None
            copy = temporary_file()
            try:
                async for piece in response.content.iter_chunked(_PIECE_BYTES):
                    copy.write(piece)
                copy.flush()
            except BaseException:
                copy.close()
                raise
            return copy

    async def _fetch(self, start: int, end: int) -> bytes:
        async with await self._request(start, end) as response:
            self._check_status(response)
            if response.status == 416:
                raise changed(self._name)
            self._check_range(response, start, end)
            data: bytes = await response.content.readexactly(end - start)
            return data
