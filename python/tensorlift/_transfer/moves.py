"""Copies tensors from their devices to the host and back. The copies share memory as they did."""

import functools

import torch

from .. import _native
from .._base.errors import UnsupportedError, tensor_label
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._devices import directml
from .._devices.dtypes import TORCH_DTYPES, core_dtype
from .._devices.failures import TRANSFER_ERRORS, device_failure
from .._devices.names import is_nvidia
from .._devices.route import Route
from .._devices.routes import HOST
from .blocks import Blocks
from .host_memory import HostMemory, OnDisk
from .storage_groups import StorageGroup, group_by_storage
from .tensors import NamedTensors, Replacements, is_plain, is_wrapper
from .views import Views


def to_host(
    named: NamedTensors, memory: HostMemory, settings: Settings, meter: ProgressMeter
) -> Replacements:
    pairs = _move_special(named, HOST)
    groups = group_by_storage(item for item in named if is_plain(item[1]))
    meter.expect(sum(group.size_bytes for group in groups))
    copies = memory.copy_groups(groups, settings, meter) if groups else []
    for group, copy in zip(groups, copies, strict=True):
        pairs += group.views_of(copy)
    return pairs


def to_device(
    named: NamedTensors, route: Route, disk: OnDisk | None, settings: Settings, meter: ProgressMeter
) -> Replacements:
    """Takes CPU tensors. Those that lie in `disk` are read from its file.

    A cast in the settings is for tensors that are all plain, and of one floating dtype.
    """
    pairs = _move_special(named, route)
    plain = [item for item in named if is_plain(item[1])]
    if not route.copies_pieces:
        dtype = None if settings.cast is None else TORCH_DTYPES[settings.cast]
        for name, tensor in plain:
            meter(0)
            label = functools.partial(tensor_label, name)
            pairs.append((tensor, route.upload(tensor.detach(), label, dtype)))
            meter.count(tensor.nbytes)
        return pairs
    pinned: list[StorageGroup] = []
    streamed: list[StorageGroup] = []
    for group in group_by_storage(plain):
        is_direct = is_nvidia(route.device) and settings.cast is None and group.base.is_pinned()
        (pinned if is_direct else streamed).append(group)
    if pinned:
        pairs += _from_pinned(pinned, route.device)

    names = {id(tensor): name for name, tensor in plain}
    arrays = [_describe(names[id(group.tensors[0])], group, disk) for group in streamed]
    source = _native.open_arrays(arrays, None if disk is None else disk.descriptor, "the module")
    request = _native.Request.root(source, None)
    request.place(_native.MapLocation(), {}, False)
    blocks = Blocks(source.name, request, [route], settings, meter, casts_all=True)
    blocks.load(range(len(blocks)))
    views = Views(blocks)
    for block, group in enumerate(streamed):
        for tensor in group.tensors:
            dtype = tensor.dtype if settings.cast is None else blocks.dtype(block)
            pairs.append((tensor, views.of_block(block, dtype, group.route.geometry(tensor))))
    return pairs


def _describe(name: str, group: StorageGroup, disk: OnDisk | None) -> _native.HostArray:
    """With the first tensor's shape if that fills the base, so that it needs no view."""
    base, first = group.base, group.tensors[0]
    fills = first.is_contiguous() and first.numel() == base.numel() and first.dtype == base.dtype
    array = _native.ArraySpec(name, core_dtype(base.dtype), (first if fills else base).shape)
    return _native.HostArray(array, base.data_ptr(), None if disk is None else disk.offset_of(base))


def _from_pinned(groups: list[StorageGroup], device: torch.device) -> Replacements:
    """The GPU reads pinned memory by itself, while the next tensor is being allocated."""
    pairs: Replacements = []
    try:
        for group in groups:
            pairs += group.views_of(group.base.to(device, non_blocking=True))
    except RuntimeError as error:
        raise device_failure(group.label, device, error) from error
    finally:
        torch.cuda.current_stream(device).synchronize()
    return pairs


def _move_special(named: NamedTensors, route: Route) -> Replacements:
    """The sparse tensors, the quantized and the like: torch moves these, whole."""
    return [(t, _move_one(tensor_label(name), t, route)) for name, t in named if not is_plain(t)]


def _move_one(label: str, tensor: torch.Tensor, route: Route) -> torch.Tensor:
    if is_wrapper(tensor):
        raise UnsupportedError(f"{label}: a {type(tensor).__name__} cannot be moved")
    if tensor.layout != torch.strided and not route.holds_sparse:
        directml.warn_sparse_stays(label)
        return tensor.detach()
    try:
        return tensor.detach().to(route.device)
    except TRANSFER_ERRORS as error:
        raise device_failure(label, route.device, error) from error
