"""tensorlift.load."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

from .. import _native
from .._base.errors import ArgumentError, UnsupportedError, releasing_on_error, some_of, warn
from .._base.progress import Progress, track_progress
from .._base.settings import Settings, make_settings
from .._compat.queries import maps_by_default
from .._devices.names import DeviceLike, spell_device
from .._devices.routes import HOST, MMAP
from .._io.sources import FileLike, OpenedCheckpoint, StorageOptions
from .._objects.build import build_safely, build_unrestricted
from .._objects.safe import AllowList
from .._objects.unpickling import Unpickling, is_named_safetensors
from .._transfer.loading import Loaded, load_blocks
from .._transfer.placement import MapLocation, Placement

Keys: TypeAlias = str | Iterable[str] | Callable[[str], bool] | None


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
    variant: str | None = None,
    packed: bool = False,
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
        dtype: Casts floating tensors on the way, but not step counts or quantization scales.
        keys: The names to load, each with all below it; or a predicate over tensors' names.
        host_budget: Host RAM for staging, in bytes or as text such as "256MiB". 64 MiB by default.
        verify: Checks each record's CRC-32, where the file has one.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        device_map: Devices by tensor name or dotted prefix. The rest follow `map_location`.
        bookkeeping_on_cpu: Leaves RNG state and optimizer `step` counters on the CPU.
        storage_options: For a URL: the arguments of its fsspec file system.
        variant: For a folder: "fp16" chooses `model.fp16.safetensors`, and so on.
        packed: Gives the blocks of a GGUF file as uint8, in place of their float32 values.
        **pickle_load_args: For the unpickler. Safe mode takes `encoding` and `errors`.

    Unlike `torch.load` before torch 2.6, it refuses a file that holds objects of your own classes.
    Allow those with `torch.serialization.add_safe_globals`, or pass `weights_only=False`.

    Example:
        >>> torch.save({"model": {"w": torch.ones(2)}, "epoch": 3}, "train.pt")
        >>> tensorlift.load("train.pt", map_location="cpu")  # or "cuda", "dml"
        {'model': {'w': tensor([1., 1.])}, 'epoch': 3}
        >>> tensorlift.load("train.pt", keys="model", dtype=torch.float16)
        {'model': {'w': tensor([1., 1.], dtype=torch.float16)}}
    """
    if device is not None:
        if map_location is not None:
            raise ArgumentError("pass map_location or device, not both")
        map_location = spell_device(device)
    unpickling = Unpickling(pickle_module, weights_only, pickle_load_args)
    settings = make_settings(host_budget, verify, dtype)
    cpu_route = MMAP if wants_mmap(mmap) else HOST

    def run() -> Any:
        opened = OpenedCheckpoint(f, settings.verify, storage_options, variant, packed)
        placement = Placement(
            opened.checkpoint, map_location, device_map, bookkeeping_on_cpu, cpu_route
        )
        return load_opened(opened, placement, settings, unpickling, keys, progress).value

    with releasing_on_error():
        return run()


def load_opened(
    opened: OpenedCheckpoint,
    placement: Placement,
    settings: Settings,
    unpickling: Unpickling,
    keys: Keys = None,
    progress: Progress = None,
) -> Loaded:
    checkpoint = opened.checkpoint
    if checkpoint.format == "torchscript":
        from .._script.load import load_module

        _check_script_request(checkpoint, unpickling, keys, settings)
        result = load_module(checkpoint, placement, settings, progress)
    else:
        result = _load_objects(checkpoint, placement, settings, unpickling, keys, progress)
    opened.finish()
    return result


def wants_mmap(mmap: bool | None) -> bool:
    return maps_by_default() if mmap is None else bool(mmap)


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
) -> Loaded:
    name = checkpoint.name
    request = _native.Request.root(checkpoint, _selected_keys(checkpoint, keys))
    allowed = None
    if unpickling.is_safe(checkpoint):
        allowed = AllowList(name, request, not is_named_safetensors(checkpoint))
    with track_progress(progress, name) as meter:
        blocks = load_blocks(name, request, placement, settings, meter)
    if allowed is not None:
        text_options = {k: v for k, v in unpickling.options.items() if k in ("encoding", "errors")}
        (result,) = build_safely(blocks, placement, allowed, **text_options)
    else:
        result = build_unrestricted(checkpoint, blocks, placement, unpickling, keys is None)
    wanted = placement.default
    if wanted and wanted.has_data and (names := request.meta_names()):
        warn(f"{name}: tensors saved without data stay on the meta device: {some_of(names)}")
    return Loaded(result, blocks)


def _selected_keys(checkpoint: _native.Checkpoint, keys: Keys) -> list[str] | None:
    if keys is None:
        return None
    if isinstance(keys, str):
        return [keys]
    if callable(keys):
        return [name for name in checkpoint.tensor_names() if keys(name)]
    return [str(key) for key in keys]
