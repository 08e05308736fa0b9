"""What the hardware can do with no parsing and no checks. Each ceiling runs as a loader does."""

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from loaders import Load, Loader
from machine import CORES, MIB

_HUGE_PAGE_BYTES = 2 * MIB


def _huge_pages(size_bytes: int) -> memoryview:
    """Untouched memory that starts on a huge page, and so is aligned for direct I/O too."""
    memory = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _HUGE_PAGE_BYTES
    return memoryview(memory)[start : start + size_bytes]


def _read_file(
    path: str, flags: int, threads: int, piece_bytes: int, target: Callable[[int, int], memoryview]
) -> None:
    """Reads the whole file, each piece into `target(thread, file_offset)`."""
    size_bytes = os.path.getsize(path)
    offsets = iter(range(0, size_bytes, piece_bytes))  # Shared: a free thread takes the next piece.

    def read(thread: int) -> int:
        return sum(os.preadv(descriptor, [target(thread, at)], at) for at in offsets)

    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        with ThreadPoolExecutor(threads) as pool:
            read_bytes = sum(pool.map(read, range(threads)))
    finally:
        os.close(descriptor)
    if read_bytes != size_bytes:
        raise OSError(f"{path}: read {read_bytes} of {size_bytes} bytes")


def _page_cache(path: str, _device: str, piece_mib: int) -> Load:
    """Opens, allocates, starts threads and reads on the clock, as any loader must; frees after it.

    A piece takes hundreds of microseconds, outside the GIL, and its Python call takes about one.
    """
    piece = piece_mib * MIB
    kept = []

    def read() -> None:
        memory = _huge_pages(os.path.getsize(path))
        kept.append(memory)
        _read_file(path, 0, CORES, piece, lambda _, at: memory[at : at + piece])

    return read


def into_slots(path: str, _device: str, threads: int, piece_kib: int, flags: int) -> Load:
    piece = piece_kib << 10
    slots = [_huge_pages(piece) for _ in range(threads)]
    for slot in slots:
        slot[:] = bytes(piece)  # Page faults are not the disk's time.
    return lambda: _read_file(path, flags, threads, piece, lambda thread, _: slots[thread])


def pinned_copy(path: str, device: str) -> Load:
    target = torch.empty(os.path.getsize(path), dtype=torch.uint8, device=device)
    source = torch.ones(min(len(target), 1024 * MIB), dtype=torch.uint8, pin_memory=True)

    def copy() -> None:
        for piece in target.split(len(source)):
            piece.copy_(source[: len(piece)], non_blocking=True)

    copy()  # An idle link takes a moment to reach its full speed.
    return copy


_PAGE_CACHE = {f"parallel reads into fresh huge pages, {n} MiB": {"piece_mib": n} for n in (2, 16)}
INTO_SLOTS = {
    "warm": [{"threads": CORES, "piece_kib": n, "flags": 0} for n in (256, 2048)],
    "cold": [
        {"threads": threads, "piece_kib": n << 10, "flags": os.O_DIRECT}
        for threads, n in ((4, 4), (16, 2), (32, 8))
    ],
}
_DISK = {
    "direct reads, {threads} threads, {piece_kib} KiB".format_map(s): s for s in INTO_SLOTS["cold"]
}


def ceiling(device: str, cache: str) -> Loader:
    if cache == "cold":
        return Loader("torch", "safetensors", into_slots, _DISK)
    if device == "cpu":
        return Loader("torch", "safetensors", _page_cache, _PAGE_CACHE)
    return Loader("torch", "safetensors", pinned_copy, {"pinned memory to the device": {}})
