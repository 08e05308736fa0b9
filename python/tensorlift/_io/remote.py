"""Opens a checkpoint at a URL, through fsspec, for parallel range reads."""

import bisect
import contextlib
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._base.errors import ArgumentError, CorruptError
from .locations import Location
from .store import Store
from .waiting import in_parallel

_SMALL_READ_BYTES = 256  # What the core means by one.
_GAP_BYTES = 64 << 10  # Fetching this much takes less time than another request.
_RANGE_BYTES = 1 << 20
_RANGES_AT_ONCE = 16


class RemoteFile:
    """What the core reads from."""

    def __init__(self, store: Store) -> None:
        self.name, self.size, self.descriptor = store.retrying.name, store.size, store.descriptor
        self.check_unchanged = store.check_unchanged
        self._store = store
        self._expected: list[int] = []
        self._ahead: list[tuple[int, bytearray]] = []  # Ranges, for offsets up to `_last_ahead`.
        self._last_ahead = 0

    def expect(self, offsets: list[int]) -> None:
        self._expected, self._ahead = offsets, []

    def read_into(self, offset: int, out: memoryview) -> None:
        with out:  # It is the core's memory, which a cancelled request must not write to later.
            self._read_into(offset, out)

    def _read_into(self, offset: int, out: memoryview) -> None:
        size = len(out)
        first = bisect.bisect_left(self._expected, offset)
        if size > _SMALL_READ_BYTES or self._expected[first : first + 1] != [offset]:
            return self._fetch(offset, out)
        if not self._ahead or not self._ahead[0][0] <= offset <= self._last_ahead:
            self._read_ahead(first)
        start, data = self._ahead[bisect.bisect(self._ahead, offset, key=lambda row: row[0]) - 1]
        if first + 1 == len(self._expected):
            self.expect([])
        out[:] = data[offset - start : offset - start + size]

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
        ahead = [(start, bytearray(end - start)) for start, end in ranges]
        in_parallel(lambda row: self._fetch(row[0], memoryview(row[1])), ahead)
        self._ahead = ahead

    def _fetch(self, start: int, out: memoryview) -> None:
        self._store.retrying(lambda: self._store.read_into(start, out))


def open_url(
    url: str, storage_options: Mapping[str, Any] | None, options: _native.OpenOptions
) -> _native.Checkpoint:
    location = Location.of(url, storage_options)
    store = None
    with contextlib.suppress(IsADirectoryError):
        store = location.open()
    is_of_folder = store is None
    if store is None:
        chosen = _native.choose_checkpoint(location.list_names(), location.name, options.variant)
        location = location.inside(chosen)
        store = location.open()
    elif options.variant:
        raise ArgumentError(f"{location.name}: a variant needs the URL of a folder")
    file = RemoteFile(store)

    def open_sibling(sibling: str) -> RemoteFile | None:
        try:
            return RemoteFile(location.open_beside(sibling))
        except (FileNotFoundError, IsADirectoryError):
            return None

    try:
        of_file = _native.OpenOptions(options.verify, "", options.packed)
        return _native.open_remote(file, open_sibling, of_file, is_of_folder)
    except CorruptError:
        file.check_unchanged()
        raise
