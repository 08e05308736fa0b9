"""tensorlift.load."""

import dataclasses
import os
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from . import _native, jit
from ._blocks import Blocks
from ._builder import UnrestrictedBuilder, unpickle
from ._devices import DeviceLike, spell
from ._errors import ArgumentError, UnsupportedError, releasing_on_error, some_of, warn
from ._pipeline import build_safely, explaining_encoding, load_blocks
from ._placement import MapLocation, Placement
from ._progress import Progress, metering
from ._rebuild import Rebuilder
from ._safe import AllowList
from ._settings import Keys, Settings, make_settings, selected_keys
from ._sources import FileLike, Opened, StorageOptions
from ._targets import Route
from ._views import Views


def load(
    f: FileLike,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    device: DeviceLike | None = None,
    dtype: torch.dtype | str | None = None,
    keys: Keys = None,
    host_budget: int | str | None = None,
    verify: bool = True,
    progress: Progress = None,
    device_map: Mapping[str, DeviceLike] | None = None,
    bookkeeping_on_cpu: bool = False,
    storage_options: StorageOptions = None,
    **pickle_load_args: Any,
) -> Any:
    """Loads a checkpoint as torch.load does, straight onto its devices.

    Args:
        f: A path or a URL, a binary file object, a shard index, or a folder that holds one.
        map_location: None restores the saved devices. A device replaces them all; a dict maps
            saved devices to new ones; a callable gets `(cpu_storage, tag)`, and returns a
            storage, a device or None.
        pickle_module: The module that unpickles, for `weights_only=False`.
        weights_only: True, the default, runs nothing from the file.
        mmap: Gives CPU tensors that are lazy, private views of the file, with no checksum.
        device: The one device for everything, in place of `map_location`.
        dtype: Casts floating tensors on the way.
        keys: The names to load, each with all below it; or a predicate over tensors' names.
        host_budget: Host RAM for staging, in bytes or as text such as "256MiB". 64 MiB by default.
        verify: Checks each record's CRC-32, where the file has one.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        device_map: Devices by tensor name or dotted prefix. The rest follow `map_location`.
        bookkeeping_on_cpu: Leaves RNG state and optimizer `step` counters on the CPU.
        storage_options: For a URL: the arguments of its fsspec file system.
        **pickle_load_args: For the unpickler. Safe mode takes `encoding` and `errors`.
    """
    if device is not None:
        if map_location is not None:
            raise ArgumentError("pass map_location or device, not both")
        map_location = spell(device)
    unpickling = Unpickling(pickle_module, weights_only, pickle_load_args)
    settings = make_settings(host_budget, verify, dtype)
    settings = dataclasses.replace(settings, mmap=wants_mmap(mmap))

    def run() -> Any:
        opened = Opened(f, settings.verify, storage_options)
        placement = Placement(opened.checkpoint, map_location, device_map, bookkeeping_on_cpu)
        return load_opened(opened, placement, settings, unpickling, keys, progress)

    with releasing_on_error():
        return run()


def load_opened(
    opened: Opened,
    placement: Placement,
    settings: Settings,
    unpickling: "Unpickling",
    keys: Keys = None,
    progress: Progress = None,
) -> Any:
    checkpoint = opened.checkpoint
    if checkpoint.format == "torchscript":
        _check_script_request(checkpoint, unpickling, keys, settings)
        result = jit.load_module(checkpoint, placement, settings, progress)
    else:
        result = _load_objects(checkpoint, placement, settings, unpickling, keys, progress)
    opened.finish()
    return result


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
        self._safe = force_safe or bool(weights_only)
        if self._safe and module is not None:
            raise ArgumentError("pickle_module cannot be used in safe mode (weights_only=True)")
        if self._safe and (unknown := options.keys() - {"encoding", "errors"}):
            raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
        self.module = module or pickle
        self.options = {"encoding": "utf-8", **options}

    def is_safe(self, checkpoint: _native.Checkpoint) -> bool:
        return self._safe or _is_named_safetensors(checkpoint)


def _is_named_safetensors(checkpoint: _native.Checkpoint) -> bool:
    """People trust that name to mean that no code runs, whatever the file really holds."""
    return any(name.lower().endswith(".safetensors") for name in checkpoint.source_names())


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def wants_mmap(mmap: bool | None) -> bool:
    if mmap is not None:
        return bool(mmap)
    serialization = getattr(torch.utils, "serialization", None)  # From torch 2.6.
    return bool(serialization and serialization.config.load.mmap)


def _check_script_request(
    checkpoint: _native.Checkpoint, unpickling: Unpickling, keys: Keys, settings: Settings
) -> None:
    if unpickling.is_safe(checkpoint) or keys is not None or settings.cast is not None:
        raise UnsupportedError(
            f"{checkpoint.name}: this is a TorchScript archive; tensorlift.jit.load gives its "
            "module, and tensorlift.safe_open its tensors"
        )
    warn(f"{checkpoint.name}: this is a TorchScript archive; call tensorlift.jit.load for it")


def _load_objects(
    checkpoint: _native.Checkpoint,
    placement: Placement,
    settings: Settings,
    unpickling: Unpickling,
    keys: Keys,
    progress: Progress,
) -> Any:
    name = checkpoint.name
    request = _native.Request.root(checkpoint, selected_keys(checkpoint, keys))
    allowed = None
    if unpickling.is_safe(checkpoint):
        allowed = AllowList(name, request, not _is_named_safetensors(checkpoint))
    with metering(progress, name) as meter:
        blocks = load_blocks(name, request, placement, settings, meter)
    if allowed is not None:
        text_options = {k: v for k, v in unpickling.options.items() if k in ("encoding", "errors")}
        (result,) = build_safely(blocks, placement, allowed, **text_options)
    else:
        result = _build_unrestricted(checkpoint, blocks, placement, unpickling, keys is None)
    wanted = placement.default
    if wanted and wanted.route is not Route.META and (names := request.meta_names()):
        warn(f"{name}: tensors saved without data stay on the meta device: {some_of(names)}")
    return result


def _build_unrestricted(
    checkpoint: _native.Checkpoint,
    blocks: Blocks,
    placement: Placement,
    unpickling: Unpickling,
    is_whole: bool,
) -> Any:
    rebuilder = Rebuilder(Views(blocks), placement, checked=False)
    with explaining_encoding(blocks.name):
        if is_whole and checkpoint.has_pickle:
            return unpickle(checkpoint, rebuilder, unpickling.module, unpickling.options)
        builder = UnrestrictedBuilder(rebuilder, unpickling.module, unpickling.options)
        return blocks.request.build(builder, blocks.wholes)[0]
