"""Has a library load its model to the CPU without reading the weights, or holding them in RAM.

The edits act on the calling thread alone. What another thread opens is read as usual.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from ... import _native
from ..._base.errors import Error
from ..._base.interpreter import uninterrupted
from ..._base.progress import ProgressMeter
from ..._base.settings import Settings
from ..._checkpoint.load import load_opened
from ..._checkpoint.safe_open import safe_open
from ..._checkpoint.torch_reader import TorchReader
from ..._compat.lookup import require
from ..._io.sources import OpenedCheckpoint
from ..._objects.unpickling import Unpickling
from ..._transfer.assignments import guarding_assignments
from ..._transfer.placement import Placement
from .. import constructors, file_backed, ownership, safetensors_api, scratch_tensors
from ..edits import Edits
from .unread import UnreadReader, is_unread


class _Active(threading.local):
    settings: Settings | None = None


_active = _Active()


@contextlib.contextmanager
def lazy_loads(settings: Settings, spares_ram: bool) -> Iterator[None]:
    """With `spares_ram`, large tensors that the library computes go to temporary files."""
    edits, outer = Edits(), _active.settings
    try:
        _active.settings = dataclasses.replace(settings, unshared=True)
        if outer is None:
            with uninterrupted():
                _install(edits, spares_ram)
        with guarding_assignments():
            yield
    finally:
        _active.settings = outer
        edits.undo()


def _install(edits: Edits, spares_ram: bool) -> None:
    edits.reroute(torch.serialization.load, _load)
    if importlib.util.find_spec("safetensors") is not None:
        edits.reroute(importlib.import_module("safetensors.torch").load_file, _load_file)
        original = importlib.import_module("safetensors").safe_open
        if original is not _File:
            _File.original = original
        edits.rebind_everywhere(original, _File, spare=(__name__, safetensors_api.__name__))
    if spares_ram:
        require(*file_backed.NEEDS, *ownership.NEEDS)
        edits.on_undo(register_module_parameter_registration_hook(_on_parameter).remove)
        for name in ("cat", "stack"):
            edits.wrap(torch, name, _join)


def _is_lazy(f: object, device: object) -> bool:
    is_to_cpu = isinstance(device, str | torch.device) and str(device) == "cpu"
    return _active.settings is not None and is_to_cpu and isinstance(f, str | os.PathLike)


class _File(safetensors_api.SafeOpen):
    def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if _is_lazy(filename, device) and framework == "pt" and safetensors_api.is_served(options):
            return safe_open.__new__(cls)
        return cls.original(filename, framework, device, **options)

    def _torch_reader(
        self, checkpoint: _native.Checkpoint, device: Any, settings: Settings
    ) -> TorchReader:
        if _active.settings is None or str(device) != "cpu":
            return super()._torch_reader(checkpoint, device, settings)
        return UnreadReader(checkpoint, _active.settings)


def _load_file(original: Any, /, filename: Any, device: Any = "cpu", **options: Any) -> Any:
    if not (_is_lazy(filename, device) and safetensors_api.is_served(options)):
        return original(filename, device, **options)
    with _File(filename, "pt") as file:
        return file.get_tensors()


def _load(original: Any, /, f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
    is_usual = not args and options.keys() <= {"weights_only", "mmap"}
    state = _state_dict(f) if is_usual and _is_lazy(f, map_location) else None
    return original(f, map_location, *args, **options) if state is None else state


def _state_dict(path: Any) -> dict[str, torch.Tensor] | None:
    """None, which leaves the file to torch, unless it is a flat dict of ordinary tensors."""
    settings = _active.settings
    assert settings is not None
    try:
        opened = OpenedCheckpoint(path, settings.verify)
        on_meta = Placement(opened.checkpoint, "meta")
        state = load_opened(opened, on_meta, settings, Unpickling(None, True, {})).value
    except (Error, OSError):
        return None
    reader = UnreadReader(opened.checkpoint, settings)
    if not isinstance(state, dict) or state.keys() != reader.entries.keys():
        return None
    if not all(isinstance(t, torch.Tensor) and file_backed.is_ordinary(t) for t in state.values()):
        return None
    state.update(zip(list(state), reader.read(list(state), ProgressMeter()), strict=True))
    return state


def _on_parameter(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> None:
    if _active.settings is not None:
        # Not at once: a library that builds on `meta` drops each as soon as it is registered.
        constructors.move_to_file(parameter, is_urgent=False)


def _join(
    original: Callable[..., torch.Tensor], /, tensors: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """As when the experts of a layer are fused, which makes the largest tensor of all."""
    join = functools.partial(original, tensors, *args, **kwargs)
    if _active.settings is None or "out" in kwargs or not isinstance(tensors, list | tuple):
        return join()
    if not tensors or not all(map(_is_outside_ram, tensors)):
        return join()
    twin = original([torch.empty_like(each, device="meta") for each in tensors], *args, **kwargs)
    return (
        join(out=scratch_tensors.zeros(twin.shape, twin.dtype)) if twin.is_contiguous() else join()
    )


def _is_outside_ram(tensor: object) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.requires_grad:
        return False
    return is_unread(tensor) or file_backed.is_mapped(tensor)
