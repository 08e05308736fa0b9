"""Moves tensors between their devices and a place on the host: RAM, pinned RAM, or a file."""

import functools
import mmap
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from . import _native, _units
from ._blocks import DTYPES, Blocks, dtype_id
from ._errors import DeviceError, UnsupportedError, warn
from ._platform import system
from ._progress import Meter
from ._rebuild import SPARSE_STAYS
from ._scratch import lay_end_to_end, map_file, temporary_file
from ._settings import Settings
from ._swap import is_plain, is_wrapper
from ._targets import Route, Target, device_failure, is_nvidia, target_for
from ._units import Unit, tensor_subject
from ._views import Views, upload

Named = Sequence[tuple[str, torch.Tensor]]
Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # Each tensor, and the data it is to get.


class Place(Protocol):
    def take(self, units: list[Unit], settings: Settings, meter: Meter) -> list[torch.Tensor]:
        """A CPU copy of each unit's base."""


class Ram:
    def take(self, units: list[Unit], settings: Settings, meter: Meter) -> list[torch.Tensor]:
        copies = [
            torch.empty(unit.base.shape, dtype=unit.base.dtype, device="cpu") for unit in units
        ]
        _units.drain_into(copies, units, settings, meter)
        return copies


class Disk:
    """A nameless file. The copies are shared mappings of it, which cost RAM only if touched."""

    def __init__(self) -> None:
        self.file = temporary_file()
        weakref.finalize(self, self.file.close)
        self.offsets: dict[int, int] = {}  # By the address of a copy.
        self._memory: mmap.mmap | None = None  # Keeps those addresses from being reused.

    def take(self, units: list[Unit], settings: Settings, meter: Meter) -> list[torch.Tensor]:
        if not units:
            return []
        *offsets, total = lay_end_to_end(unit.size_bytes for unit in units)
        self._memory = map_file(self.file, total)
        copies = [
            _units.like_base(unit, self._memory, at)
            for unit, at in zip(units, offsets, strict=True)
        ]
        output = _native.write_descriptor(system.native_descriptor(self.file), "the offload file")
        _units.drain(units, copies, offsets, output, settings, meter)
        self.offsets = {copy.data_ptr(): at for copy, at in zip(copies, offsets, strict=True)}
        return copies


class Pinned:
    """RAM that is kept from one offload to the next, and that a GPU can reach by itself."""

    def __init__(self) -> None:
        self._arena: _Arena | None = None

    def take(self, units: list[Unit], settings: Settings, meter: Meter) -> list[torch.Tensor]:
        if not units:
            return []
        *offsets, total = lay_end_to_end(unit.size_bytes for unit in units)
        # Whoever still views the last copies, through a state_dict say, must not see them change.
        if self._arena is None or len(self._arena.memory) < total or self._arena.lent() is not None:
            self._arena = _Arena(total)
        arena, view = self._arena, self._arena.lend()
        copies = [_units.like_base(unit, view, at) for unit, at in zip(units, offsets, strict=True)]
        on_cuda = all(is_nvidia(unit.target.device) for unit in units)
        if on_cuda and arena.is_registered:
            _copy_async([(copy, unit.base) for unit, copy in zip(units, copies, strict=True)])
            meter.count(total)
        else:
            _units.drain_into(copies, units, settings, meter)
            if on_cuda:  # Only now: pinning pages that exist takes a fraction of the time.
                arena.register(units[0].target.device)
        return copies


class _Arena:
    def __init__(self, size_bytes: int) -> None:
        self.memory = system.private_memory(size_bytes)
        self.lent: Any = lambda: None
        self.is_registered = False

    def lend(self) -> memoryview:
        """Tensors hold the object that they were made from, so this one lives as long as any."""
        view = memoryview(self.memory)
        self.lent = weakref.ref(view)
        return view

    def register(self, device: torch.device) -> None:
        """Through the driver: a failure in CUDA's runtime would be reported by the next kernel."""
        address = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
        try:
            unpin = _native.pin_for_cuda(device.index, address, len(self.memory))
        except DeviceError as error:
            raise DeviceError(f"{error}; use pin=False") from None
        self.is_registered = True
        # The callback holds the memory, so that it is unpinned before it is unmapped.
        weakref.finalize(self, lambda _memory: unpin(), self.memory).atexit = False


def _copy_async(pairs: Pairs) -> None:
    """Copies between pinned memory and GPUs, on their current streams."""
    try:
        for destination, source in pairs:
            destination.copy_(source, non_blocking=True)
    finally:
        for device in {side.device for pair in pairs for side in pair if side.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


def _move_special(name: str, tensor: torch.Tensor, target: Target) -> torch.Tensor:
    """Sparse, quantized and the like: torch moves these, whole."""
    if is_wrapper(tensor):
        raise UnsupportedError(f"{tensor_subject(name)}: a {type(tensor).__name__} cannot be moved")
    if tensor.layout != torch.strided and not target.holds_sparse:
        warn(f"{tensor_subject(name)}: {SPARSE_STAYS}")
        return tensor.detach()
    try:
        return tensor.detach().to(target.device)
    except (RuntimeError, MemoryError) as error:
        raise device_failure(tensor_subject(name), target.device, error) from error


def park(named: Named, place: Place, settings: Settings, meter: Meter) -> Pairs:
    """CPU counterparts of the tensors, which share memory as they do."""
    cpu = target_for(torch.device("cpu"))
    pairs = [
        (tensor, _move_special(name, tensor, cpu)) for name, tensor in named if not is_plain(tensor)
    ]
    units = _units.group(item for item in named if is_plain(item[1]))
    meter.expect(sum(unit.size_bytes for unit in units))
    for unit, copy in zip(units, place.take(units, settings, meter), strict=True):
        pairs += [(member, unit.view_in(copy, member)) for member in unit.members]
    return pairs


def unpark(
    named: Named, target: Target, disk: Disk | None, settings: Settings, meter: Meter
) -> Pairs:
    """Counterparts on the target of CPU tensors. Those parked in `disk` are read from its file.

    A cast in the settings is for tensors that are all plain, and of one floating dtype.
    """
    pairs = [
        (tensor, _move_special(name, tensor, target))
        for name, tensor in named
        if not is_plain(tensor)
    ]
    plain = [item for item in named if is_plain(item[1])]
    if target.route is Route.WHOLE:
        for name, tensor in plain:
            meter(0)
            subject = functools.partial(tensor_subject, name)
            dtype = None if settings.cast is None else DTYPES[settings.cast]
            pairs.append((tensor, upload(tensor.detach(), target, subject, dtype)))
            meter.count(tensor.numel() * tensor.element_size())
        return pairs
    names = {id(tensor): name for name, tensor in plain}
    pinned: list[Unit] = []
    streamed: list[Unit] = []
    for unit in _units.group(plain):
        is_direct = is_nvidia(target.device) and settings.cast is None and unit.base.is_pinned()
        (pinned if is_direct else streamed).append(unit)
    if pinned:
        pairs += _unpark_pinned(pinned, target)

    offsets = {} if disk is None else disk.offsets
    arrays = []
    for unit in streamed:
        first, address = unit.members[0], unit.base.data_ptr()
        fills = (
            first.is_contiguous()
            and first.numel() == unit.base.numel()
            and first.dtype == unit.base.dtype
        )
        shape = tuple(first.shape if fills else unit.base.shape)
        where = (address in offsets, offsets.get(address, address))
        arrays.append((names[id(first)], dtype_id(unit.base.dtype), shape, *where))
    descriptor = None if disk is None else system.native_descriptor(disk.file)
    source = _native.open_arrays(arrays, descriptor, "the module")
    request = _native.Request.root(source, None)
    request.place(_native.MapLocation(), {}, False)
    blocks = Blocks(source.name, request, [target], settings, meter)
    blocks.load(range(len(blocks)))
    views = Views(blocks)
    for block, unit in enumerate(streamed):
        for member in unit.members:
            dtype = member.dtype if settings.cast is None else blocks.dtype(block)
            pairs.append((member, views.of_block(block, dtype, *unit.geometry(member))))
    return pairs


def _unpark_pinned(units: list[Unit], target: Target) -> Pairs:
    """The GPU reads pinned memory by itself, while the next tensor is being allocated."""
    pairs: Pairs = []
    try:
        for unit in units:
            copy = unit.base.to(target.device, non_blocking=True)
            pairs += [(member, unit.view_in(copy, member)) for member in unit.members]
    except RuntimeError as error:
        raise device_failure(unit.subject, target.device, error) from error
    finally:
        torch.cuda.current_stream(target.device).synchronize()
    return pairs
