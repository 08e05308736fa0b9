"""tensorlift.patch: sends an unmodified application's loads and moves through the engine."""

import dataclasses

import torch

from .._base.errors import UnsupportedError, warn
from .._base.interpreter import uninterrupted
from .._base.settings import make_settings
from .._devices.names import DeviceLike, resolve_lazily, spell_device, starts_lazily
from . import (
    addresses,
    constructors,
    device_names,
    inputs,
    libraries,
    loaders,
    module_moves,
    processes,
    safetensors_api,
    saving,
    state,
    streamed_moves,
    tensor_moves,
    tracing,
)
from .budget import make_budget
from .edits import Edits, check_scriptable
from .gpu_api import accelerator, autocast, cuda, current_gpu, memory, randomness, streams

# Each is left out, with a warning, if this torch lacks a name that it needs. Later ones wrap the
# functions of earlier ones.
_PARTS = (
    check_scriptable,
    tracing.install,
    loaders.install,
    loaders.install_for_torchscript,
    saving.install,
    safetensors_api.install,
    tensor_moves.install,
    module_moves.install,
    streamed_moves.install,
    constructors.install,
    inputs.install,
    addresses.install,
    cuda.install,
    cuda.install_for_data_parallel,
    streams.install,
    randomness.install,
    autocast.install,
    accelerator.install,
    current_gpu.install,
    libraries.install,
)

_Device = torch.device  # The patch replaces that name.

_in_force: list["Patch"] = []
_edits = Edits()


class Patch:
    """A patch that is in force until `undo`, or until the end of its `with` block.

    Example:
        >>> applied = tensorlift.patch("cpu")
        >>> applied.device
        device(type='cpu')
        >>> applied.undo()
    """

    def __init__(self, options: state.Options) -> None:
        self._options = options

    @property
    def device(self) -> torch.device | None:
        """The chosen device. For a bare "cuda", that is the current GPU."""
        device = self._options.device
        if device is None or device.index is not None or not starts_lazily(device.type):
            return device
        module = getattr(torch, device.type)
        return _Device(device.type, module.current_device() if module.is_initialized() else 0)

    def undo(self) -> None:
        """Ends this patch. With the last one, torch gets its own functions back."""
        with state.lock:
            if self in _in_force:
                _in_force.remove(self)
                _follow_latest()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


def patch(
    device: DeviceLike | None = None,
    *,
    device_budget: int | str | None = None,
    cache_budget: int | str = 0,
    host_budget: int | str | None = None,
    verify: bool = True,
) -> Patch:
    """Sends torch's and safetensors' loads, saves and moves through tensorlift, in all threads.

    Of several patches, the latest that is still in force decides.

    Args:
        device: Where the application's requests for CUDA go. With one given, the large parameters
            of a model on the CPU lie in temporary files instead of RAM.
        device_budget: The device's memory for the weights of all models together, in bytes or as
            text such as "2GiB". What does not fit is streamed, as by `stream_weights`.
        cache_budget: RAM in which to keep streamed weights.
        host_budget: As for `load`.
        verify: Checks each record's CRC-32, which torch does not. Turn it off for files whose
            records were filled in, or edited, after they were written.

    An application that never asks for a device still stays on the CPU.

    Example:
        >>> torch.save(torch.ones(2), "ones.pt")
        >>> with tensorlift.patch(device="cpu"):  # or "dml"
        ...     torch.load("ones.pt", map_location="cuda").cuda()
        tensor([1., 1.])
    """
    settings = make_settings(host_budget, verify)
    with state.lock:
        # `device` is meant as it is spelled.
        state.options = dataclasses.replace(state.options, redirect=state.Redirect())
        try:
            spelled = None if device is None else spell_device(device)
            chosen = None if spelled is None else resolve_lazily(spelled)
            # Plain "cuda" must go on meaning the current GPU, which the application may change.
            redirect = state.Redirect(None if spelled == "cuda" else chosen)
            budget = make_budget(chosen, settings, device_budget, cache_budget)
            if not _in_force:
                with uninterrupted():
                    _install()
            _in_force.append(Patch(state.Options(settings, chosen, redirect, budget)))
            return _in_force[-1]
        finally:
            _follow_latest()


def _install() -> None:
    processes.install(_edits, patch)
    for install in _PARTS:
        try:
            install(_edits)
        except UnsupportedError as error:
            warn(str(error))
    device_names.install(_edits)  # Last, because all the others rely on it.


def _follow_latest() -> None:
    state.options = _in_force[-1]._options if _in_force else state.DEFAULTS
    if not _in_force:
        _edits.undo()
    current_gpu.follow_options()
    memory.follow_options()
    tensor_moves.follow_options()
