"""What the package needs of a POSIX system, such as macOS. `windows` has the same names."""

import contextlib
import errno
import mmap
import os
import re
from typing import IO

from ... import _native

CAN_REPLACE_OPEN_FILES = True
FOLDER_ERROR = IsADirectoryError  # What `open` raises for one.
MESSAGE_ENCODING = "utf-8"  # Of what the system says in the user's language.
OUT_OF_MEMORY_TEXT = os.strerror(errno.ENOMEM)

_MOST_LINKS = 40  # The kernel follows no more.


def native_descriptor(file: IO[bytes]) -> int:
    """What the core takes for an open file."""
    return file.fileno()


def private_memory(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)


def reserve(file: IO[bytes], size_bytes: int) -> None:
    """Prepares a file to be mapped at that size."""
    volume, status = os.fstatvfs(file.fileno()), os.fstat(file.fileno())
    if size_bytes > volume.f_bavail * volume.f_frsize + status.st_blocks * 512:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # Or it would be a SIGBUS.
    os.ftruncate(file.fileno(), max(size_bytes, status.st_size))


def names_descriptor(path: str) -> bool:
    """Whether the path leads to a file by way of an open descriptor, as /dev/stdout does."""
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(os.path.dirname(path))
        if re.fullmatch(r"/dev/fd|/proc/\d+(/task/\d+)?/fd", folder):
            return True
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return False


def mappings_of(path: str) -> list[range]:
    """The addresses at which the core has mapped that file. Other libraries' cannot be found."""
    return [range(start, start + size) for start, size in _native.own_mappings_of(path)]


def copy_ownership(old: os.stat_result, path: str) -> None:
    """The owner and the mode, as far as the user and the file system have a say in them."""
    with contextlib.suppress(OSError):
        os.chown(path, old.st_uid, old.st_gid)
    with contextlib.suppress(OSError):
        os.chmod(path, old.st_mode & 0o777)
