"""Has the engine read storage groups off their devices, into CPU memory or a file."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from .. import _native
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._devices.failures import TRANSFER_ERRORS, device_failure
from .._devices.memory import scratch_like
from .._devices.route import Route
from .storage_groups import StorageGroup


def plan_copies(
    groups: Sequence[StorageGroup], destinations: Iterable[int] = itertools.repeat(0)
) -> list[_native.CopyOut]:
    """A destination is an address, or an offset in a file. A format's writer sets its own."""
    by_route: dict[Route, list[StorageGroup]] = {}
    for group in groups:
        by_route.setdefault(group.route, []).append(group)
    sources = {}
    for route, same in by_route.items():
        labels = [group.label for group in same]
        buffers = route.read([group.base for group in same], labels.__getitem__)
        sources[route] = buffers, iter(buffers.handles)
    copies = []
    for group, destination in zip(groups, destinations, strict=False):
        buffers, handles = sources[group.route]
        copies.append(
            _native.CopyOut(
                group.label, buffers.device, next(handles), group.size_bytes, destination, buffers
            )
        )
    return copies


def copy_out(
    groups: list[StorageGroup],
    copies: list[torch.Tensor],
    settings: Settings,
    meter: ProgressMeter,
    file: _native.OutputFile | None = None,
    offsets: Sequence[int] = (),
) -> None:
    """Fills a contiguous CPU copy of each base.

    If the copies map a file at those offsets, that is written instead, which costs no RAM.
    """
    destinations = [copy.data_ptr() for copy in copies] if file is None else offsets
    streamed = []
    for group, copy, destination in zip(groups, copies, destinations, strict=True):
        if group.route.copies_pieces:
            streamed.append((group, destination))
            continue
        meter(0)
        try:
            copy.copy_(group.base)
        except TRANSFER_ERRORS as error:
            raise device_failure(group.label, group.route.device, error) from error
        meter.count(group.size_bytes)
    planned = plan_copies([group for group, _ in streamed], [where for _, where in streamed])
    _native.copy_out(planned, file, settings.host_budget, meter)
    meter.count(sum(group.size_bytes for group, _ in streamed))


def host_copy(label: str, tensor: torch.Tensor, settings: Settings) -> torch.Tensor:
    """A passing CPU copy with the same strides: in a temporary file, if it is large."""
    group = StorageGroup.of_tensor(label, tensor)
    if group.size_bytes > settings.host_budget // 8:
        (copy,) = scratch_like([group.base])
    else:
        copy = torch.empty(group.base.shape, dtype=group.base.dtype, device="cpu")
    copy_out([group], [copy], settings, ProgressMeter())
    geometry = group.route.geometry(tensor)
    return copy.as_strided(geometry.shape, geometry.strides)
