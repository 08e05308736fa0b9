"""Opens a checkpoint at a URL, through fsspec, for parallel range reads."""

import bisect
import posixpath
import urllib.parse
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import _native
from .._base.errors import CorruptError, UnsupportedError, first_line
from .fsspec_store import FsspecStore
from .store import Store, public_name, retrying

_SMALL_READ_BYTES = 256  # What the core means by one.
_GAP_BYTES = 64 << 10  # Fetching this much takes less time than another request.
_RANGE_BYTES = 1 << 20
_RANGES_AT_ONCE = 16


class RemoteFile:
    """What the core reads from."""

    def __init__(self, store: Store, name: str) -> None:
        self.name, self.size, self.descriptor = name, store.size, store.descriptor
        self.check_unchanged = store.check_unchanged
        self._store = store
        self._expected: list[int] = []
        self._ahead: list[tuple[int, bytes]] = []  # Ranges, for offsets up to `_last_ahead`.
        self._last_ahead = 0

    def expect(self, offsets: list[int]) -> None:
        self._expected, self._ahead = offsets, []

    def read(self, offset: int, size: int) -> bytes:
        first = bisect.bisect_left(self._expected, offset)
        if size > _SMALL_READ_BYTES or self._expected[first : first + 1] != [offset]:
            return self._fetch(offset, offset + size)
        if not self._ahead or not self._ahead[0][0] <= offset <= self._last_ahead:
            self._read_ahead(first)
        start, data = self._ahead[bisect.bisect(self._ahead, offset, key=lambda row: row[0]) - 1]
        if first + 1 == len(self._expected):
            self.expect([])
        return data[offset - start : offset - start + size]

    def _read_ahead(self, first: int) -> None:
        """A zip has a header before each record, and a request for each would take minutes."""
        ranges: list[list[int]] = []
        for at in range(first, len(self._expected)):
            offset = self._expected[at]
            end = min(offset + _SMALL_READ_BYTES, self.size)
            if (
                ranges
                and offset - ranges[-1][1] <= _GAP_BYTES
                and end - ranges[-1][0] <= _RANGE_BYTES
            ):
                ranges[-1][1] = end
            elif len(ranges) < _RANGES_AT_ONCE:
                ranges.append([offset, end])
            else:
                break
            self._last_ahead = offset
        self._ahead = []
        with ThreadPoolExecutor(len(ranges), "tensorlift-headers") as pool:
            self._ahead = list(pool.map(lambda ends: (ends[0], self._fetch(*ends)), ranges))

    def _fetch(self, start: int, end: int) -> bytes:
        def attempt() -> bytes:
            data = self._store.fetch(start, end)
            if len(data) != end - start:
                raise ConnectionError(f"got {len(data)} of {end - start} bytes")
            return data

        try:
            return retrying(self.name, attempt)
        except OSError:
            self.check_unchanged()  # An object that has shrunk fails in many ways.
            raise


def open_url(url: str, options: Mapping[str, Any] | None, verify: bool) -> _native.Checkpoint:
    name = public_name(url)
    try:
        from fsspec.core import url_to_fs

        filesystem, path = url_to_fs(url, **(options or {}))
    except (ImportError, ValueError) as error:
        raise UnsupportedError(
            f"{_native.printable(name)}: {first_line(error)}; "
            'pip install "tensorlift[remote]" brings s3://, https:// and hf://'
        ) from error
    is_http = url.lower().startswith(("http://", "https://"))

    def open_file(path: str, name: str) -> RemoteFile:
        if not is_http:
            return RemoteFile(FsspecStore(filesystem, path, name), name)
        from .http import HttpStore  # Only it needs aiohttp.

        return RemoteFile(HttpStore(filesystem, path, name), name)

    def open_sibling(sibling: str) -> RemoteFile | None:
        beside = (
            urllib.parse.urljoin(path, "./" + urllib.parse.quote(sibling, errors="surrogateescape"))
            if is_http
            else posixpath.join(posixpath.dirname(path), sibling)
        )
        try:
            return open_file(beside, posixpath.join(posixpath.dirname(name), sibling))
        except (FileNotFoundError, IsADirectoryError):
            return None

    try:
        file = open_file(path, name)
    except IsADirectoryError:
        listed = retrying(name, lambda: filesystem.ls(path, detail=False))
        chosen = _native.choose_checkpoint([posixpath.basename(each) for each in listed], name)
        path, name = posixpath.join(path, chosen), posixpath.join(name, chosen)
        file = open_file(path, name)
    try:
        return _native.open_remote(file, open_sibling, verify)
    except CorruptError:
        file.check_unchanged()
        raise
