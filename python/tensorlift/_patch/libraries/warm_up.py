"""Loaders that allocate, and free, a whole model's room before they fill it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._devices import directml
from .. import state
from ..edits import Edits


def skip_where_harmful(name: str, edits: Edits, module: ModuleType) -> None:
    if hasattr(module, name):
        edits.wrap(module, name, _warm_up)


def _warm_up(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """A streamed model never has that room, and DirectML limits the size of one tensor."""
    device = state.options.device
    if state.options.budget is None and not (device is not None and directml.is_directml(device)):
        original(*args, **kwargs)
