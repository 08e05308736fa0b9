"""The legacy format keeps the source code of each module class, to tell when it has changed."""

import difflib
import inspect
import pathlib
from typing import Any

import torch

from .._base.errors import warn


def warn_if_changed(cls: Any, file_name: str, saved: str) -> None:
    try:
        current = inspect.getsource(cls)
    except (OSError, TypeError):
        warn(f"the source code of class {cls.__name__} cannot be found, to compare with the saved")
        return
    if current != saved:
        advice = "Set torch.nn.Module.dump_patches = True to get a patch that restores it."
        if getattr(cls, "dump_patches", False):
            sides = current.split("\n"), saved.split("\n")
            lines = difflib.unified_diff(*sides, file_name, file_name, lineterm="")
            advice = _write_patch(pathlib.Path(f"{cls.__name__}.patch"), "\n".join(lines))
        message = f"source code of class '{torch.typename(cls)}' has changed. {advice}"
        warn(message, torch.serialization.SourceChangeWarning)


def _write_patch(path: pathlib.Path, text: str) -> str:
    """Never over a file that holds something else. Returns what to tell the user."""
    try:
        old = path.read_text(errors="replace") if path.exists() else ""
        if not old:
            path.write_text(text)
        elif old != text:
            return f"No patch was written, because {path} exists."
    except OSError as error:
        return f"No patch was written: {error}"
    return f"`patch -p0 < {path}` restores it."
