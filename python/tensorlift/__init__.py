"""Puts PyTorch checkpoints straight onto any device, inside a fixed amount of host RAM."""

import importlib
from typing import TYPE_CHECKING, Any

from ._base import interpreter as _interpreter
from ._base.adapters import adapters
from ._base.cache import empty_cache
from ._base.errors import (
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
from ._checkpoint.safe_open import safe_open
from ._native import VERSION as __version__

if TYPE_CHECKING:
    from . import jit
    from ._checkpoint.load import load
    from ._checkpoint.save import save
    from ._devices.names import device
    from ._modules.deferred import deferred
    from ._modules.load_into import load_into
    from ._modules.misplaced import misplaced
    from ._modules.offload import offload, on_device, restore
    from ._modules.streaming.stream import WeightStream, stream_weights
    from ._patch import Patch, patch
    from ._patch.pretrained import from_pretrained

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
    "WeightStream",
    "__version__",
    "adapters",
    "deferred",
    "device",
    "empty_cache",
    "from_pretrained",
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
    "stream_weights",
]

# These need torch, which NumPy users may not have, so they are imported on first use.
_NEEDS_TORCH = {
    "Patch": "._patch",
    "WeightStream": "._modules.streaming.stream",
    "deferred": "._modules.deferred",
    "device": "._devices.names",
    "from_pretrained": "._patch.pretrained",
    "jit": ".jit",
    "load": "._checkpoint.load",
    "load_into": "._modules.load_into",
    "misplaced": "._modules.misplaced",
    "offload": "._modules.offload",
    "on_device": "._modules.offload",
    "patch": "._patch",
    "restore": "._modules.offload",
    "save": "._checkpoint.save",
    "stream_weights": "._modules.streaming.stream",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _NEEDS_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _interpreter.require_torch(f"tensorlift.{name}")
        module = importlib.import_module(_NEEDS_TORCH[name], __name__)
        globals()[name] = module if name == "jit" else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *(__all__ if _interpreter.has_torch() else ())})
