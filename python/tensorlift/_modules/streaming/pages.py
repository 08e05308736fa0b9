"""RAM for weights that pass through it.

The heap would keep much of it, and fresh pages take longer to clear than a disk takes to fill them.
So each weight has a mapping of its own, which gets the pages of those that have gone.
"""

import collections
import contextlib
import mmap
import weakref

import torch

from ... import _native
from ..._base.platform import system

_CHUNK_BYTES = 2 << 20  # A huge page. Linux starts a mapping on one if it is made of whole ones.


class Pages:
    def __init__(self) -> None:
        self.resize(0)

    def resize(self, most_spare_bytes: int) -> None:
        """Drops the spare pages."""
        self._spare: collections.deque[tuple[mmap.mmap, int]] = collections.deque(
            maxlen=most_spare_bytes // _CHUNK_BYTES if _native.MOVES_PAGES else 0
        )

    def take(self, size_bytes: int) -> memoryview:
        """At least that many bytes, with any contents, for as long as the result lives."""
        chunks, rest = divmod(size_bytes, _CHUNK_BYTES)
        memory = system.private_memory((chunks + 1) * _CHUNK_BYTES if chunks else rest)
        start = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        addresses = range(start, start + chunks * _CHUNK_BYTES, _CHUNK_BYTES)
        with contextlib.suppress(IndexError):
            for address in addresses:
                _owner, spare = self._spare.pop()
                _native.move_pages(spare, address, _CHUNK_BYTES)
        view = memoryview(memory)
        own = [(memory, address) for address in addresses]
        weakref.finalize(view, _give_back, weakref.ref(self._spare), own).atexit = False
        return view


def _give_back(
    spare: "weakref.ref[collections.deque[tuple[mmap.mmap, int]]]", own: list[tuple[mmap.mmap, int]]
) -> None:
    if (chunks := spare()) is not None:
        chunks.extend(own)
