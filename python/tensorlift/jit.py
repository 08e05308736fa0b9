"""Loads TorchScript archives onto any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module

from . import _native, _script_archive
from ._blocks import Blocks
from ._errors import Error, UnsupportedError, releasing_on_error
from ._pipeline import load_blocks
from ._placement import MapLocation, Placement
from ._progress import Progress, metering
from ._script_move import move_tensors
from ._settings import Settings, make_settings
from ._sources import FileLike, Opened, StorageOptions
from ._targets import Route

__all__ = ["load"]


def load(
    f: FileLike,
    map_location: MapLocation = None,
    _extra_files: dict[str, Any] | None = None,
    *,
    host_budget: int | str | None = None,
    verify: bool = True,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> torch.jit.ScriptModule:
    """Loads a ScriptModule as torch.jit.load does. Like it, this runs the archive's code.

    The arguments are those of `tensorlift.load`. `map_location` also moves tensor constants, and
    the devices that tracing wrote into the code. Each key of `_extra_files` gets the bytes that
    were saved under it.
    """
    settings = make_settings(host_budget, verify)

    def run() -> torch.jit.ScriptModule:
        checkpoint = Opened(f, settings.verify, storage_options).checkpoint
        check_is_archive(checkpoint)
        placement = Placement(checkpoint, map_location)
        return load_module(checkpoint, placement, settings, progress, _extra_files)

    with releasing_on_error():
        return run()


def check_is_archive(checkpoint: _native.Checkpoint) -> None:
    if checkpoint.format != "torchscript":
        raise UnsupportedError(
            f"{checkpoint.name}: this is a plain checkpoint in the {checkpoint.format} format, "
            "not a TorchScript archive; tensorlift.load reads it"
        )


def load_module(
    checkpoint: _native.Checkpoint,
    placement: Placement,
    settings: Settings,
    progress: Progress,
    extra_files: dict[str, Any] | None = None,
) -> torch.jit.ScriptModule:
    """torch builds the module on the CPU, over storages it is handed; then its tensors move.

    For the blocks bound elsewhere it is handed file mappings, which only a `__setstate__` touches.
    """
    name = checkpoint.name
    records = checkpoint.read_script_records(settings.verify)
    request = _native.Request.root(checkpoint, None)
    with metering(progress, name) as meter:
        blocks = load_blocks(name, request, placement, settings, meter)
    on_host = _host_bases(blocks)
    storages = {request.key(block): base for block, base in enumerate(on_host)}
    try:
        module = _script_archive.import_module(
            records, storages, _device_literals(checkpoint, placement)
        )
    except Error:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        reason = _native.printable(str(error).strip()[:1000])
        message = f"{name}: torch cannot import this TorchScript archive: {reason}"
        raise UnsupportedError(message) from error
    if any(target.route is not Route.HOST for target in blocks.targets):
        move_tensors(module, blocks, on_host, placement)
    if extra_files is not None:
        extra_files.update({key: records.get(f"extra/{key}", b"") for key in extra_files})
    script: torch.jit.ScriptModule = wrap_cpp_module(module.root)
    return script


def _host_bases(blocks: Blocks) -> list[torch.Tensor]:
    absent = [block for block, base in enumerate(blocks.bases) if not base.is_cpu]
    shadow = blocks.shadow()
    shadow.load_file_backed(absent)
    return list(shadow.bases)


def _device_literals(checkpoint: _native.Checkpoint, placement: Placement) -> Callable[[str], str]:
    # In a module saved from an accelerator, "cpu" in the code was meant: a call of .cpu().
    cpu_was_meant = any(tag != "cpu" for tag in checkpoint.locations())

    def remap(tag: str) -> str:
        if not placement.remaps(tag) or (tag == "cpu" and cpu_was_meant):
            return tag
        return str(placement.target_of_tag(tag).device)

    return remap
