"""Puts PyTorch checkpoints straight onto any device, inside a fixed amount of host RAM."""

import importlib
from typing import TYPE_CHECKING, Any

from ._cache import empty_cache
from ._errors import (
    ArgumentError,
    CorruptError,
    DeviceError,
    DeviceUnavailableError,
    Error,
    LimitError,
    OutOfMemoryError,
    RefusedError,
    UnsupportedError,
)
from ._native import VERSION as __version__
from ._safe_open import safe_open

if TYPE_CHECKING:
    from . import jit
    from ._deferred import deferred
    from ._devices import device
    from ._load import load
    from ._load_into import load_into
    from ._misplaced import misplaced
    from ._offload import offload, on_device, restore
    from ._patch import Patch, patch
    from ._save import save

__all__ = [
    "ArgumentError",
    "CorruptError",
    "DeviceError",
    "DeviceUnavailableError",
    "Error",
    "LimitError",
    "OutOfMemoryError",
    "Patch",
    "RefusedError",
    "UnsupportedError",
    "__version__",
    "deferred",
    "device",
    "empty_cache",
    "jit",
    "load",
    "load_into",
    "misplaced",
    "offload",
    "on_device",
    "patch",
    "restore",
    "safe_open",
    "save",
]

# These need torch, which NumPy users may not have, so they are imported on first use.
_NEEDS_TORCH = {
    "Patch": "._patch",
    "deferred": "._deferred",
    "device": "._devices",
    "jit": ".jit",
    "load": "._load",
    "load_into": "._load_into",
    "misplaced": "._misplaced",
    "offload": "._offload",
    "on_device": "._offload",
    "patch": "._patch",
    "restore": "._offload",
    "save": "._save",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _NEEDS_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(_NEEDS_TORCH[name], __name__)
        globals()[name] = module if name == "jit" else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
