"""What the package needs of Windows. `posix` has the same names."""

import ctypes
import mmap
import msvcrt
import os
import sys
from typing import IO

assert sys.platform == "win32"  # Tells mypy to check this file only for Windows.

CAN_REPLACE_OPEN_FILES = False
FOLDER_ERROR = PermissionError
MESSAGE_ENCODING = "mbcs"
OUT_OF_MEMORY_TEXT = ctypes.FormatError(14)  # E_OUTOFMEMORY has the text of this code.


def native_descriptor(file: IO[bytes]) -> int:
    """A handle: a descriptor means nothing outside its C runtime, and the core may have another."""
    return msvcrt.get_osfhandle(file.fileno())


def private_memory(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes)


def reserve(file: IO[bytes], size_bytes: int) -> None:
    """The mapping itself claims the room on disk. `truncate` would write it all, as zeros."""


def names_descriptor(path: str) -> bool:
    return False


def mappings_of(path: str) -> list[range]:
    """None that a write could harm: Windows refuses to empty a mapped file."""
    return []


def copy_ownership(old: os.stat_result, path: str) -> None:
    """A new file inherits its folder's permissions."""
