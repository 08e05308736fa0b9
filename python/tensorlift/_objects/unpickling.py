"""Decides whether a load runs in safe mode."""

import os
import pickle
from typing import Any

from .. import _native
from .._base.errors import ArgumentError, warn


class Unpickling:
    """The arguments, and torch's environment variables, that say how objects are built."""

    def __init__(self, module: Any, weights_only: bool | None, options: dict[str, Any]) -> None:
        force_safe = _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD")
        default_unsafe = _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        if force_safe and default_unsafe:
            raise ArgumentError(
                "TORCH_FORCE_WEIGHTS_ONLY_LOAD and TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD are both set"
            )
        if weights_only is None:
            if default_unsafe:
                warn("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD is set, so the file may run any code")
            weights_only = module is None and not default_unsafe
        self.asks_for_safe_mode = force_safe or bool(weights_only)
        if self.asks_for_safe_mode and module is not None:
            raise ArgumentError("pickle_module cannot be used in safe mode (weights_only=True)")
        if self.asks_for_safe_mode and (unknown := options.keys() - {"encoding", "errors"}):
            raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
        self.module = module or pickle
        self.options = {"encoding": "utf-8", **options}

    def is_safe(self, checkpoint: _native.Checkpoint) -> bool:
        return self.asks_for_safe_mode or is_named_safetensors(checkpoint)


def is_named_safetensors(checkpoint: _native.Checkpoint) -> bool:
    """People trust that name to mean that no code runs, whatever the file really holds."""
    return any(name.lower().endswith(".safetensors") for name in checkpoint.source_names())


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")
