"""What the package needs of Linux. `windows` has the same names."""

import contextlib
import mmap
import os
import re
import stat
from typing import IO

_MOST_LINKS = 40  # The kernel follows no more.


def native_descriptor(file: IO[bytes]) -> int:
    """What the core takes for an open file."""
    return file.fileno()


def private_memory(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)


def reserve(file: IO[bytes], size_bytes: int) -> None:
    """Prepares a file to be mapped at that size."""
    os.posix_fallocate(file.fileno(), 0, size_bytes)  # Or a full disk would be a SIGBUS.


def names_descriptor(path: str) -> bool:
    """Whether the path leads to a file by way of an open descriptor, as /dev/stdout does."""
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(os.path.dirname(path))
        if re.fullmatch(r"/proc/\d+(/task/\d+)?/fd", folder):
            return True
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return False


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


def copy_ownership(old: os.stat_result, path: str) -> None:
    """The owner and the mode, as far as the user and the file system have a say in them."""
    with contextlib.suppress(OSError):
        os.chown(path, old.st_uid, old.st_gid)
    with contextlib.suppress(OSError):
        os.chmod(path, old.st_mode & 0o777)
