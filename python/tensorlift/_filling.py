"""Streams a checkpoint's tensors into tensors that exist, or compares the two."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import _native, _units
from ._blocks import DTYPES, HOST, Blocks, dtype_id
from ._progress import Meter
from ._settings import CAST_TARGETS, Settings
from ._swap import is_plain
from ._targets import Route, Target, copies_by_stream, device_failure, target_for
from ._torch_reader import TorchReader
from ._views import Views, check_dtype

Named = Sequence[tuple[str, torch.Tensor]]  # A name in the file, and a tensor of the same shape.


class _Item(NamedTuple):
    name: str
    tensor: torch.Tensor
    block: int
    fields: Any


class _Batch(NamedTuple):
    """The tensors of one device and dtype."""

    target: Target
    blocks: Blocks
    alike: list[_Item]  # Laid out just as their blocks are.
    unlike: list[_Item]
    special: list[tuple[str, torch.Tensor]]  # Not plain in the file.


def _batches(
    checkpoint: _native.Checkpoint, named: Named, settings: Settings, meter: Meter
) -> Iterator[_Batch]:
    kinds: dict[tuple[torch.device, torch.dtype], list[tuple[str, torch.Tensor]]] = {}
    for name, tensor in named:
        kinds.setdefault((tensor.device, tensor.dtype), []).append((name, tensor))
    for (device, dtype), members in kinds.items():
        target = target_for(device)
        request, all_fields = _native.Request.arrays(checkpoint, [name for name, _ in members])
        request.place(_native.MapLocation("cpu"), {}, False)
        cast = dtype_id(dtype) if str(dtype).removeprefix("torch.") in CAST_TARGETS else None
        blocks = Blocks(
            checkpoint.name, request, [target], dataclasses.replace(settings, cast=cast), meter
        )
        batch, items = _Batch(target, blocks, [], [], []), []
        for (name, tensor), fields in zip(members, all_fields, strict=True):
            if fields is None:
                batch.special.append((name, tensor))
            else:
                items.append(_Item(name, tensor, request.reference(fields[0])[0], fields))
        users = Counter(item.block for item in items)
        for item in items:
            is_alike = users[item.block] == 1 and _is_alike(item, blocks)
            (batch.alike if is_alike else batch.unlike).append(item)
        yield batch


def _is_alike(item: _Item, blocks: Blocks) -> bool:
    shape, strides = blocks.sole_layout(item.block)
    tensor = item.tensor
    if shape is None or not is_plain(tensor) or tensor.dtype != blocks.dtype(item.block):
        return False
    return tensor.is_contiguous() if strides is None else tensor.stride() == strides


def fill(checkpoint: _native.Checkpoint, named: Named, settings: Settings, meter: Meter) -> None:
    """Overwrites each tensor with the file's, cast to its dtype."""
    for target, blocks, alike, unlike, special in _batches(checkpoint, named, settings, meter):
        if target.route is Route.WHOLE:
            alike, unlike = [], alike + unlike
        for item in alike:
            blocks.bases[item.block] = item.tensor.detach()
        blocks.fill([item.block for item in alike])

        blocks.targets = [HOST] * len(blocks)
        blocks.load_file_backed(sorted({item.block for item in unlike}))
        views = Views(blocks)
        for name, tensor, _, (reference, dtype, offset, shape, strides, _) in unlike:
            meter(0)
            # torch before 0.4 saved a scalar with one dimension.
            value = views.tensor(reference, DTYPES[dtype], offset, shape, strides).view(
                tensor.shape
            )
            _copy(f"{checkpoint.name}: {_units.tensor_subject(name)}", tensor, value, settings)
        for name, tensor in special:
            (value,) = TorchReader(checkpoint, "cpu", settings).read([name], Meter())
            _copy(f"{checkpoint.name}: {_units.tensor_subject(name)}", tensor, value, settings)


def _copy(subject: str, tensor: torch.Tensor, value: torch.Tensor, settings: Settings) -> None:
    target = target_for(tensor.device)
    check_dtype(tensor.dtype, target, lambda: subject)
    try:
        if target.route is not Route.WHOLE and is_plain(tensor) and is_plain(value):
            copy_in_pieces(tensor.detach(), value, settings.host_budget)
        else:
            tensor.copy_(value.to(tensor.dtype))
    except (RuntimeError, MemoryError) as error:
        raise device_failure(subject, target.device, error) from error


def copy_in_pieces(to: torch.Tensor, source: torch.Tensor, host_budget: int) -> None:
    """torch converts strides and dtypes through temporaries as large as what it is given."""
    widest = 16
    if to.numel() * widest <= host_budget // 2:
        # On ROCm a copy between a device and a file mapping crawls, and either side may be one.
        if to.is_cpu:
            to.copy_(source.cpu() if copies_by_stream(source.device) else source)
        else:
            to.copy_(source.to(to.dtype, copy=copies_by_stream(to.device)))
        return
    axis = next(axis for axis, size in enumerate(to.shape) if size > 1)
    half = to.shape[axis] // 2
    for start, length in ((0, half), (half, to.shape[axis] - half)):
        copy_in_pieces(
            to.narrow(axis, start, length), source.narrow(axis, start, length), host_budget
        )


def unchanged(
    checkpoint: _native.Checkpoint, named: Named, settings: Settings, meter: Meter
) -> list[torch.Tensor]:
    """The tensors that are known to hold exactly the bytes that `fill` would give them."""
    same = []
    for batch in _batches(checkpoint, named, settings, meter):
        same += _compare(batch.blocks, batch.alike)
    return same


def _compare(blocks: Blocks, items: list[_Item]) -> list[torch.Tensor]:
    if not items:
        return []
    units = _units.readable(
        [_units.unit_of_tensor(_units.tensor_subject(item.name), item.tensor) for item in items]
    )
    flows = _units.flows(units, itertools.repeat(0))
    handles = [handle for _, _, handle, _, _ in flows]
    different = set(blocks.find_different([item.block for item in items], flows[0][1], handles))
    return [item.tensor for item in items if item.block not in different]
