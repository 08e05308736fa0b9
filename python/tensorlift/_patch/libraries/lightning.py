"""Lightning, under its new names and its old. Tested with 2.6.6."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import state
from ..edits import Edits
from ..imports import ModuleEdit

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


def _set_up_device(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """It refuses a device whose type is not "cuda". The rest of what it does is for NVIDIA's."""
    if not state.options.replaces_cuda:
        original(*args, **kwargs)


def _edit(edits: Edits, module: ModuleType) -> None:
    accelerator = getattr(module, "CUDAAccelerator", None)
    if hasattr(accelerator, "setup_device"):
        edits.wrap(accelerator, "setup_device", _set_up_device)


EDITS: dict[str, ModuleEdit] = {f"{package}.accelerators.cuda": _edit for package in _PACKAGES}
