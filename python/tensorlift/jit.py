"""Loads TorchScript archives onto any device."""

from typing import Any, cast

import torch

from ._base.errors import releasing_on_error
from ._base.progress import Progress
from ._base.settings import make_settings
from ._io.sources import FileLike, OpenedCheckpoint, StorageOptions
from ._script.load import check_is_archive, load_module
from ._transfer.placement import MapLocation, Placement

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

    Example, for a traced `Linear(2, 3)`:
        >>> module = tensorlift.jit.load("traced.pt", map_location="cpu")  # or "cuda", "dml"
        >>> module(torch.ones(2)).shape
        torch.Size([3])
    """
    settings = make_settings(host_budget, verify)

    def run() -> torch.jit.ScriptModule:
        checkpoint = OpenedCheckpoint(f, settings.verify, storage_options).checkpoint
        check_is_archive(checkpoint)
        placement = Placement(checkpoint, map_location)
        loaded = load_module(checkpoint, placement, settings, progress, _extra_files)
        return cast("torch.jit.ScriptModule", loaded.value)

    with releasing_on_error():
        return run()
