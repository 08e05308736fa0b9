"""What no change to torch can do for a library. An edit is left out if its name is gone."""

import importlib
import re
from typing import Any

from ..edits import Edits
from ..imports import edit_when_imported
from . import diffusers, lightning, transformers


def install(edits: Edits) -> None:
    edit_when_imported(edits, {**transformers.EDITS, **diffusers.EDITS, **lightning.EDITS})


def dtype_argument(cls: Any) -> str:
    """What the `from_pretrained` of that class calls its dtype."""
    since = {"transformers": transformers.TAKES_DTYPE_FROM, "diffusers": diffusers.TAKES_DTYPE_FROM}
    for base in getattr(cls, "__mro__", ()):
        if (package := base.__module__.partition(".")[0]) in since:
            version = re.findall(r"\d+", importlib.import_module(package).__version__)
            return "dtype" if tuple(map(int, version[:2])) >= since[package] else "torch_dtype"
    return "dtype"
