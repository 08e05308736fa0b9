"""Range reads over HTTP, on the session of fsspec's file system.

fsspec's own `cat_file` would take a whole body for a range, and hides the headers that tell
whether two answers come from one version of the file.
"""

import re
import weakref
from collections.abc import Mapping
from typing import IO, Any

from .. import _native
from .._base.errors import warn
from .._base.platform import system
from .._base.scratch import temporary_file
from .filesystems import Connection
from .http_client import HttpClient
from .retries import Retrier, StatusError
from .store import changed, receive
from .waiting import run_on

_PIECE_BYTES = 1 << 20


class HttpStore:
    def __init__(
        self, connection: Connection, url: str, retrying: Retrier, headers: Mapping[str, str] = {}
    ) -> None:
        self._connection, self.retrying, self._name = connection, retrying, retrying.name
        self._client, self._headers = HttpClient(url, self._name), headers
        self._version: tuple[Any, ...] | None = None
        self.size = 0
        self.descriptor: int | None = None
        copy = retrying(lambda: run_on(connection.filesystem.loop, self._open()))
        if copy is not None:
            weakref.finalize(self, copy.close).atexit = False
            self.descriptor = system.native_descriptor(copy)
            shown = _native.printable(self._name)
            warn(f"{shown}: the server ignores Range, so it was copied to a file")

    def read_into(self, start: int, out: memoryview) -> None:
        run_on(self._connection.filesystem.loop, self._fetch(start, out))

    def check_unchanged(self) -> None:
        """Each answer has been checked already."""

    async def _request(self, start: int, end: int) -> Any:
        ours = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        response = await self._client.get(self._connection.filesystem, {**self._headers, **ours})
        if response.status not in (200, 206, 416):
            response.release()
            raise StatusError(response.status, response.headers)
        return response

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

    async def _fetch(self, start: int, out: memoryview) -> None:
        end = start + len(out)
        async with await self._request(start, end) as response:
            if response.status == 416:
                raise changed(self._name)
            self._check_range(response, start, end)
            await receive(response.content, out)
