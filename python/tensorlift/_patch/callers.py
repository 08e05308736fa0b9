"""Tells who called a function that the patch has replaced."""

import sys
from types import FrameType

_WRAPPERS = tuple(f"{__package__}.{name}" for name in ("addresses", "callers", "edits", "gpu_api."))


def calling_package() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if not name.startswith(_WRAPPERS):
            return name.partition(".")[0]
        frame = frame.f_back
    return ""


def is_called_by_program() -> bool:
    return calling_package() not in ("torch", "tensorlift")
