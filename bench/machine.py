"""What the benchmark asks of Linux: the page cache, resident memory, and the hardware's names."""

import ctypes
import mmap
import os
import platform
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

MIB = 1 << 20
CORES = len(os.sched_getaffinity(0))
_MADV_POPULATE_WRITE = 23  # From Linux 5.14.


def evict(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())  # Dirty pages cannot be dropped.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cached_pages(path: str) -> np.ndarray:
    """For each page of the file, whether it is in the page cache."""
    mapped = np.memmap(path, mode="r")
    pages = np.empty(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    mincore = ctypes.CDLL(None, use_errno=True).mincore
    mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    if mincore(mapped.ctypes.data, mapped.size, pages.ctypes.data) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    return (pages & 1).astype(bool)


def cached_fraction(path: str) -> float:
    return float(_cached_pages(path).mean())


def set_cache(path: str, cache: str) -> None:
    """Makes the file "warm" or "cold". A load cannot do the warming: direct I/O caches nothing."""
    if cache == "cold":
        evict(path)
        return
    buffer = bytearray(8 * MIB)
    missing = np.flatnonzero(~_cached_pages(path)) * mmap.PAGESIZE
    with open(path, "rb", buffering=0) as file:
        for piece in np.unique(missing // len(buffer)).tolist():
            os.preadv(file.fileno(), [buffer], piece * len(buffer))


def has_balloon() -> bool:
    return any(Path("/sys/bus/virtio/drivers/virtio_balloon").glob("virtio*"))


def recycle_memory(size_bytes: int) -> None:
    """Touches and frees more memory than a load needs.

    A virtual machine's balloon hands idle pages to its host. Getting them back takes longer than
    a fast load does, and is paid by whoever touches them first. Huge pages are the quickest to
    touch, and once freed they are the first that the kernel splits into small ones.
    """
    memory = mmap.mmap(-1, size_bytes + size_bytes // 4 + 128 * MIB, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda part: part.fill(1), np.array_split(pages, CORES)))
    memory.madvise(mmap.MADV_DONTNEED)


def copy_inherited_pages() -> None:
    """Takes now the copy-on-write faults that a forked process would take at its first writes.

    Mappings that are mostly untouched, such as threads' stacks, are left alone: a process that was
    not forked would fault on those too.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    writable = r"^(\w+)-(\w+) rw-p .*?^Anonymous: +(\d+) kB"
    mappings = re.findall(writable, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    for start, end, touched_kib in mappings:
        size_bytes = int(end, 16) - int(start, 16)
        if int(touched_kib) * 1024 >= size_bytes // 2:
            madvise(int(start, 16), size_bytes, _MADV_POPULATE_WRITE)


def _field(path: str, name: str) -> str:
    """The value on a "name: value" line of a file in /proc, or "" if it has no such line."""
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), "")


def _size_bytes(path: str, name: str) -> int:
    return int(_field(path, name).removesuffix("kB")) * 1024


def peak_rss_bytes() -> int:
    return _size_bytes("/proc/self/status", "VmHWM")


def reset_peak_rss() -> None:
    """Lowers the peak to the present size, so that what the imports freed hides nothing."""
    Path("/proc/self/clear_refs").write_text("5")


def describe(folder: Path, devices: list[str]) -> dict[str, str]:
    processor = _field("/proc/cpuinfo", "model name") or platform.machine()
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    mount = subprocess.check_output(["df", "--output=fstype,source", folder], text=True)
    facts = {
        "CPU": f"{processor}, {CORES} cores",
        "RAM": f"{_size_bytes('/proc/meminfo', 'MemTotal') / 2**30:.0f} GiB",
        "Huge pages": huge_pages.read_text().strip() if huge_pages.exists() else "none",
        "File system": " on ".join(mount.splitlines()[-1].split(maxsplit=1)),
        "Kernel": f"{platform.system()} {platform.release()}",
    }
    for device in devices:
        if device != "cpu":
            gpu = torch.cuda.get_device_properties(device)
            facts[device] = (
                f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
            )
    return facts
