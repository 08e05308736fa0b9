"""tensorlift.patch: sends an unmodified application's loads and moves through the engine."""

import threading

import torch

from .. import _devices
from .._devices import DeviceLike
from .._settings import make_settings
from . import (
    building,
    foreign,
    gpus,
    inputs,
    loaders,
    module_moves,
    names,
    processes,
    state,
    tensor_moves,
    tracing,
)
from .edits import Edits

# Later parts wrap the functions of earlier ones, so `names`, which they all rely on, is last.
_PARTS = (
    tracing,
    processes,
    loaders,
    tensor_moves,
    module_moves,
    building,
    inputs,
    foreign,
    gpus,
    names,
)

_Device = torch.device  # The patch replaces that name.

_lock = threading.RLock()
_in_force: list["Patch"] = []
_edits = Edits()


class Patch:
    """A patch that is in force until `undo`, or until the end of its `with` block."""

    def __init__(self, choice: state.Choice) -> None:
        self._choice = choice

    @property
    def device(self) -> torch.device | None:
        """The chosen device. For a bare "cuda", that is the current GPU."""
        device = self._choice.device
        if device is None or device.index is not None or not _devices.starts_lazily(device.type):
            return device
        module = getattr(torch, device.type)
        return _Device(device.type, module.current_device() if module.is_initialized() else 0)

    def undo(self) -> None:
        """Ends this patch. With the last one, torch gets its own functions back."""
        with _lock:
            if self in _in_force:
                _in_force.remove(self)
                _follow_latest()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


def patch(device: DeviceLike | None = None, *, host_budget: int | str | None = None) -> Patch:
    """Sends torch's and safetensors' loads, saves and moves through tensorlift, in all threads.

    Of several patches, the latest that is still in force decides.

    Args:
        device: Where the application's requests for CUDA go. With one given, the large parameters
            of a model on the CPU lie in temporary files instead of RAM.
        host_budget: As for `load`.
    """
    settings = make_settings(host_budget, True)
    spelled = None if device is None else _devices.spell(device)
    with _lock:
        _devices.redirect = _devices.Redirect()  # `device` is meant as it is spelled.
        try:
            chosen = None if spelled is None else _devices.resolve_lazily(spelled)
            # Plain "cuda" must go on meaning the current GPU, which the application may change.
            redirect = _devices.Redirect(None if spelled == "cuda" else chosen)
            if not _in_force:
                for part in _PARTS:
                    part.install(_edits)
            _in_force.append(Patch(state.Choice(settings, chosen, redirect)))
            return _in_force[-1]
        finally:
            _follow_latest()


def _follow_latest() -> None:
    state.choice = _in_force[-1]._choice if _in_force else state.NO_CHOICE
    _devices.redirect = state.choice.redirect
    if not _in_force:
        _edits.undo()
    gpus.follow_choice()
