"""Streams a checkpoint's tensors into tensors that exist, or compares the two.

Each tensor is given with its name in the file, and has the shape that it has there.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import _native
from .._base.errors import ArgumentError, tensor_label
from .._base.overflow import warn_of_overflow
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._devices import directml
from .._devices.dtypes import as_cast_target
from .._devices.failures import TRANSFER_ERRORS, device_failure
from .._devices.route import Route
from .._devices.routes import SCRATCH, route_for
from .._transfer.blocks import Blocks
from .._transfer.tensors import NamedTensors, copy_in_pieces, is_plain, is_wrapper
from .._transfer.views import Views
from .torch_reader import TorchReader


class _Item(NamedTuple):
    name: str
    tensor: torch.Tensor
    block: int
    saved: _native.PlainTensor


class _Batch(NamedTuple):
    """The tensors of one device and dtype."""

    route: Route
    dtype: torch.dtype
    blocks: Blocks
    alike: list[_Item]  # Laid out just as their blocks are.
    unlike: list[_Item]
    special: list[tuple[str, torch.Tensor]]  # Not plain in the file.


def fill_tensors(
    checkpoint: _native.Checkpoint,
    named: NamedTensors,
    settings: Settings,
    meter: ProgressMeter,
    *,
    warns: bool = True,
) -> None:
    """Overwrites each tensor with the file's, cast to its dtype.

    Unless `warns` is false, it warns of the tensors in which a finite value became infinite.
    """
    overflowed: dict[torch.dtype, list[str]] = defaultdict(list)
    for batch in _batches(checkpoint, named, settings, meter):
        route, blocks, alike, unlike = batch.route, batch.blocks, batch.alike, batch.unlike
        if not route.copies_pieces:
            alike, unlike = [], alike + unlike
        blocks.load_into({item.block: item.tensor.detach() for item in alike})

        blocks.load(sorted({item.block for item in unlike}), by=SCRATCH)
        names = overflowed[batch.dtype]
        if warns:
            names += blocks.request.take_overflowed()
        views = Views(blocks)
        for name, tensor, _, saved in unlike:
            meter(0)
            value = views.plain(saved).view(tensor.shape)  # Before torch 0.4, a scalar had an axis.
            copy_tensor(f"{checkpoint.name}: {tensor_label(name)}", tensor, value, settings)
            if warns and _overflows(value, tensor.dtype, settings.host_budget):
                names.append(name)
        for name, tensor in batch.special:
            (value,) = TorchReader(checkpoint, "cpu", settings).read([name], ProgressMeter())
            copy_tensor(f"{checkpoint.name}: {tensor_label(name)}", tensor, value, settings)
            if warns and _overflows(value, tensor.dtype, settings.host_budget):
                names.append(name)
    for dtype, names in overflowed.items():
        warn_of_overflow(checkpoint.name, list(dict.fromkeys(names)), dtype)


def find_unchanged(
    checkpoint: _native.Checkpoint, named: NamedTensors, settings: Settings, meter: ProgressMeter
) -> list[torch.Tensor]:
    """The tensors that are known to hold exactly the bytes that `fill_tensors` would give them."""
    same = []
    for route, _, blocks, items, _, _ in _batches(checkpoint, named, settings, meter):
        if items:
            labels = [tensor_label(item.name) for item in items]
            spans = [route.span(item.tensor.detach()) for item in items]
            buffers = route.read(spans, labels.__getitem__)
            different = set(blocks.find_different([item.block for item in items], buffers))
            same += [item.tensor for item in items if item.block not in different]
    return same


def _batches(
    checkpoint: _native.Checkpoint, named: NamedTensors, settings: Settings, meter: ProgressMeter
) -> Iterator[_Batch]:
    kinds: dict[tuple[torch.device, torch.dtype], list[tuple[str, torch.Tensor]]] = {}
    for name, tensor in named:
        kinds.setdefault((tensor.device, tensor.dtype), []).append((name, tensor))
    for (device, dtype), members in kinds.items():
        route = route_for(device)
        request = _native.Request.plain(checkpoint, [name for name, _ in members])
        request.place(_native.MapLocation("cpu"), {}, False)
        casting = dataclasses.replace(settings, cast=as_cast_target(dtype))
        blocks = Blocks(checkpoint.name, request, [route], casting, meter, casts_all=True)
        batch, items = _Batch(route, dtype, blocks, [], [], []), []
        for (name, tensor), saved in zip(members, request.plain_tensors(), strict=True):
            if saved is None:
                batch.special.append((name, tensor))
            else:
                items.append(_Item(name, tensor, request.reference(saved.reference).block, saved))
        users = Counter(item.block for item in items)
        for item in items:
            is_alike = users[item.block] == 1 and _is_alike(item, blocks)
            (batch.alike if is_alike else batch.unlike).append(item)
        yield batch


def _is_alike(item: _Item, blocks: Blocks) -> bool:
    spec, tensor = blocks.spec(item.block), item.tensor
    if spec.shape is None or not is_plain(tensor) or tensor.dtype != blocks.dtype(item.block):
        return False
    return tensor.is_contiguous() if spec.strides is None else tensor.stride() == spec.strides


def _overflows(value: torch.Tensor, dtype: torch.dtype, host_budget: int) -> bool:
    """For the casts that torch does and the engine does not, such as to float8 or from integers."""
    if value.dtype == dtype or not (dtype.is_floating_point or dtype.is_complex):
        return False
    if value.is_meta or value.is_quantized or value.is_nested or is_wrapper(value):
        return False
    if value.layout != torch.strided:
        value = (value.coalesce() if value.is_sparse else value).values()
    wide = torch.complex128 if value.is_complex() or dtype.is_complex else torch.float64
    pieces = [value]
    while pieces:
        piece = pieces.pop()
        if piece.numel() * wide.itemsize * 8 > host_budget:
            pieces += piece.chunk(2, piece.shape.index(max(piece.shape)))
        elif (piece.to(dtype).to(wide).isinf() & piece.to(wide).isfinite()).any():
            return True
    return False


def copy_tensor(label: str, tensor: torch.Tensor, value: torch.Tensor, settings: Settings) -> None:
    route = route_for(tensor.device)
    route.check_dtype(tensor.dtype, lambda: label)
    try:
        if route.copies_pieces and is_plain(tensor) and is_plain(value):
            copy_in_pieces(tensor.detach(), value, settings.host_budget)
        else:
            tensor.copy_(value.to(tensor.dtype))
            directml.note_upload(tensor, has_views=False)
    except Exception as error:
        is_full = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
        if is_wrapper(value) and not is_full:  # Its class may raise anything.
            raise wrong_class(label, value, tensor) from error
        if isinstance(error, TRANSFER_ERRORS):
            raise device_failure(label, route.device, error) from error
        raise


def wrong_class(label: str, saved: torch.Tensor, tensor: torch.Tensor) -> ArgumentError:
    return ArgumentError(
        f"{label} is of class {type(saved).__name__} in the file, and cannot fill the module's "
        f"{type(tensor).__name__}; build the module as the saved one was built"
    )
