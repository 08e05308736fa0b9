"""Loads the module of a TorchScript archive onto any device."""

from collections.abc import Callable
from typing import Any

from .. import _native
from .._base.errors import Error, UnsupportedError
from .._base.progress import Progress, track_progress
from .._base.settings import Settings
from .._compat import private
from .._transfer.loading import Loaded, load_blocks
from .._transfer.placement import Placement
from .archive import import_module
from .move import move_tensors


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
) -> Loaded:
    """torch builds the module on the CPU, over storages it is handed; then its tensors move.

    For the blocks bound elsewhere it is handed file mappings, which only a `__setstate__` touches.
    """
    name = checkpoint.name
    records = checkpoint.read_script_records(settings.verify)
    request = _native.Request.root(checkpoint, None)
    with track_progress(progress, name) as meter:
        blocks = load_blocks(name, request, placement, settings, meter)
    on_host = blocks.bases_on_cpu()
    storages = {request.key(block): base for block, base in enumerate(on_host)}
    try:
        module = import_module(records, storages, _device_literals(checkpoint, placement))
    except Error:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        reason = _native.printable(str(error).strip()[:1000])
        message = f"{name}: torch cannot import this TorchScript archive: {reason}"
        raise UnsupportedError(message) from error
    if not all(blocks.route(block).is_cpu for block in range(len(blocks))):
        move_tensors(module, blocks, on_host, placement)
    if extra_files is not None:
        extra_files.update({key: records.get(f"extra/{key}", b"") for key in extra_files})
    return Loaded(private.wrap_cpp_module(module.root), blocks)


def _device_literals(checkpoint: _native.Checkpoint, placement: Placement) -> Callable[[str], str]:
    # In a module saved from an accelerator, "cpu" in the code was meant: a call of .cpu().
    cpu_was_meant = any(tag != "cpu" for tag in checkpoint.locations())

    def remap(tag: str) -> str:
        if not placement.remaps(tag) or (tag == "cpu" and cpu_was_meant):
            return tag
        return str(placement.route_of_tag(tag).device)

    return remap
