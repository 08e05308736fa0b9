"""What Linux does better than `posix`, whose other names it takes over."""

import os
import stat
from typing import IO

from .posix import (
    CAN_REPLACE_OPEN_FILES,
    FOLDER_ERROR,
    MESSAGE_ENCODING,
    OUT_OF_MEMORY_TEXT,
    copy_ownership,
    names_descriptor,
    native_descriptor,
    private_memory,
)

__all__ = [
    "CAN_REPLACE_OPEN_FILES",
    "FOLDER_ERROR",
    "MESSAGE_ENCODING",
    "OUT_OF_MEMORY_TEXT",
    "copy_ownership",
    "mappings_of",
    "names_descriptor",
    "native_descriptor",
    "private_memory",
    "reserve",
]


def reserve(file: IO[bytes], size_bytes: int) -> None:
    """Prepares a file to be mapped at that size."""
    os.posix_fallocate(file.fileno(), 0, size_bytes)  # Or a full disk would be a SIGBUS.


def mappings_of(path: str) -> list[range]:
    """The addresses at which this process has mapped that file."""
    try:
        file = os.stat(path)
        if not stat.S_ISREG(file.st_mode):
            return []
        with open("/proc/self/maps", "rb") as table:
            lines = table.read().split(b"\n")
    except OSError:
        return []
    inode, name = b"%d" % file.st_ino, os.fsencode(os.path.realpath(path))
    device = b"%02x:%02x" % (os.major(file.st_dev), os.minor(file.st_dev))
    found = []
    for line in lines:
        if inode in line or line.endswith(name):
            span, _access, _offset, *identity = line.split(maxsplit=5)
            # On btrfs and overlays, the table has another device than `stat` gives.
            if identity[:2] == [device, inode] or identity[2:] == [name]:
                found.append(range(*(int(address, 16) for address in span.split(b"-"))))
    return found
