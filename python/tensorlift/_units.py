"""Groups tensors into the runs of memory that they view, and reads those runs off devices."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from . import _native, _streams
from ._errors import Error
from ._progress import Meter
from ._scratch import lay_end_to_end, mapped_scratch
from ._settings import Settings
from ._slicing import reach
from ._targets import Route, Target, device_failure, open_cuda, run_of, target_for

Flow = tuple[str, _native.Device, int, int, int]


@dataclasses.dataclass
class Unit:
    """A storage; or, on a device without storage, the memory of one tensor."""

    subject: str
    target: Target
    base: torch.Tensor  # Contiguous, except on the WHOLE route.
    members: list[torch.Tensor] = dataclasses.field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return self.base.numel() * self.base.element_size()

    def geometry(self, member: torch.Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """The member's offset, shape and strides in a packed copy of the base."""
        shape = tuple(member.shape)
        if self.target.route is Route.WHOLE:
            return 0, shape, torch.empty(shape, device="meta").stride()
        offset = member.storage_offset() if self.target.has_storage else 0
        return int(offset), shape, member.stride()

    def view_in(self, copy: torch.Tensor, member: torch.Tensor) -> torch.Tensor:
        """The member's counterpart in a CPU copy of the base."""
        empty = torch.empty(0, dtype=member.dtype, device=copy.device)
        return empty.set_(copy.untyped_storage(), *self.geometry(member))


def tensor_subject(name: str) -> str:
    return f"tensor {_native.quote(name)}"


def unit_of_storage(subject: str, storage: torch.UntypedStorage, dtype: torch.dtype) -> Unit:
    if storage.nbytes() % dtype.itemsize:
        dtype = torch.uint8
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    base = empty.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))
    return Unit(subject, target_for(storage.device), base)


def unit_of_tensor(subject: str, tensor: torch.Tensor) -> Unit:
    """The memory from the tensor's first element to its last."""
    target, base = target_for(tensor.device), tensor.detach()
    if target.route is not Route.WHOLE and not base.is_contiguous():
        base = run_of(base, 0, reach(base.shape, base.stride()))
    return Unit(subject, target, base)


def group(named: Iterable[tuple[str, torch.Tensor]]) -> list[Unit]:
    """The units of plain tensors, each of which is given once."""
    units: dict[int, Unit] = {}
    for name, tensor in named:
        has_storage = target_for(tensor.device).has_storage
        key = tensor.untyped_storage()._cdata if has_storage else id(tensor)
        if key not in units and has_storage:
            units[key] = unit_of_storage(
                tensor_subject(name), tensor.untyped_storage(), tensor.dtype
            )
        elif key not in units:
            units[key] = unit_of_tensor(tensor_subject(name), tensor)
        units[key].members.append(tensor)
    return list(units.values())


def like_base(unit: Unit, memory: Any, offset: int = 0) -> torch.Tensor:
    """A contiguous CPU tensor over `memory`, of the base's shape and dtype."""
    base = unit.base
    if base.numel() == 0:
        return torch.empty(base.shape, dtype=base.dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=base.dtype, count=base.numel(), offset=offset)
    return flat.view(base.shape)


def copy_whole(unit: Unit, host: torch.Tensor) -> None:
    try:
        host.copy_(unit.base)
    except (RuntimeError, MemoryError) as error:
        raise device_failure(unit.subject, unit.target.device, error) from error


def scratch_like(units: Sequence[Unit]) -> list[torch.Tensor]:
    """A CPU tensor like each base, in memory that the kernel can reclaim."""
    if not units:
        return []
    offsets = lay_end_to_end(unit.size_bytes for unit in units)
    memory = mapped_scratch(offsets[-1])
    return [like_base(unit, memory, offset) for unit, offset in zip(units, offsets, strict=False)]


def readable(units: Sequence[Unit]) -> list[Unit]:
    """The units, with those that the engine cannot read in pieces copied to a temporary file."""
    wholes = [unit for unit in units if unit.target.route is Route.WHOLE]
    copies = {}
    for unit, host in zip(wholes, scratch_like(wholes), strict=True):
        copy_whole(unit, host)
        copies[id(unit)] = unit_of_tensor(unit.subject, host)
    return [copies.get(id(unit), unit) for unit in units]


def _read_slot(units: Sequence[Unit], slot: Any, copies: list[tuple[int, int, int, int]]) -> None:
    for number, offset, slot_offset, size_bytes in copies:
        unit = units[number]
        width = unit.base.element_size()
        count = size_bytes // width
        piece = torch.frombuffer(slot, dtype=unit.base.dtype, count=count, offset=slot_offset)
        try:
            piece.copy_(run_of(unit.base, offset // width, count))
        except (RuntimeError, MemoryError) as error:
            raise _failure(units, number, error) from error


def _failure(units: Sequence[Unit], number: int, error: Exception) -> Error:
    return device_failure(units[number].subject, units[number].target.device, error)


def flows(units: Sequence[Unit], destinations: Iterable[int]) -> list[Flow]:
    """What the engine needs to read the units, which must be readable, and stay alive."""

    def open_device(target: Target) -> _native.Device:
        if target.route is Route.VIEWS:
            return _native.callback_device(functools.partial(_read_slot, units))
        if target.route is Route.STREAMS:
            bases = [unit.base for unit in units]
            return _streams.open_device(target.device, bases, functools.partial(_failure, units))
        return open_cuda(target.device) if target.route is Route.CUDA else _native.cpu_device()

    devices = {target: open_device(target) for target in {unit.target for unit in units}}
    return [
        (
            unit.subject,
            devices[unit.target],
            unit.base.data_ptr() if unit.target.route in (Route.HOST, Route.CUDA) else number,
            unit.size_bytes,
            destination,
        )
        for number, (unit, destination) in enumerate(zip(units, destinations, strict=False))
    ]


def drain(
    units: list[Unit],
    copies: list[torch.Tensor],
    destinations: Sequence[int],
    file: _native.OutputFile | None,
    settings: Settings,
    meter: Meter,
) -> None:
    streamed = []
    for unit, copy, destination in zip(units, copies, destinations, strict=False):
        if unit.target.route is Route.WHOLE:
            meter(0)
            copy_whole(unit, copy)
            meter.count(unit.size_bytes)
        else:
            streamed.append((unit, destination))
    listed = flows([unit for unit, _ in streamed], [where for _, where in streamed])
    _native.drain(listed, file, settings.host_budget, meter)
    meter.count(sum(unit.size_bytes for unit, _ in streamed))


def drain_into(
    copies: list[torch.Tensor], units: list[Unit], settings: Settings, meter: Meter
) -> None:
    drain(units, copies, [copy.data_ptr() for copy in copies], None, settings, meter)


def host_copy(subject: str, tensor: torch.Tensor, settings: Settings) -> torch.Tensor:
    """A passing CPU copy with the same strides: in a temporary file, if it is large."""
    unit = unit_of_tensor(subject, tensor)
    if unit.size_bytes > settings.host_budget // 8:
        (copy,) = scratch_like([unit])
    else:
        copy = torch.empty(unit.base.shape, dtype=unit.base.dtype, device="cpu")
    drain_into([copy], [unit], settings, Meter())
    return copy.as_strided(*unit.geometry(tensor)[1:])
