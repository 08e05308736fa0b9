"""Takes the models that a library has loaded to their device, or streams them from their files."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ... import _native
from ..._base.errors import tensor_label
from ..._base.interpreter import uninterrupted
from ..._base.progress import ProgressMeter
from ..._base.settings import Settings
from ..._checkpoint.fill import fill_tensors
from ..._devices.failures import TRANSFER_ERRORS, device_failure
from ..._devices.route import Route
from ..._modules.streaming.choice import divide, weight_in_file
from ..._modules.streaming.eligibility import bound_to_their_memory, can_stream
from ..._modules.streaming.stored import Origin
from ..._modules.streaming.supply import Supply
from ..._modules.streaming.weights import Weight, expect
from ..._modules.swap import replace_all
from ..._modules.walk import named_tensors
from ..._transfer.lazy import Lazy, become
from ..._transfer.moves import to_device
from ..._transfer.tensors import is_plain
from .unread import as_in_file, is_unread

Named = dict[int, tuple[str, torch.Tensor]]  # By id.


class Budgets(NamedTuple):
    device_bytes: int
    cache_bytes: int


def place(
    subject: str, root: torch.nn.Module, route: Route, settings: Settings, budgets: Budgets | None
) -> None:
    """It moves the parameters and buffers that are dense, and on the CPU."""
    named: Named = {
        id(tensor): (name, tensor)
        for name, tensor in (*root.named_parameters(), *root.named_buffers())
        if tensor.is_cpu and (isinstance(tensor, Lazy) or _is_dense(tensor))
    }
    for name, tensor in named.values():
        route.check_dtype(tensor.dtype, functools.partial(_label, subject, name))
    if budgets is not None:
        for key in _stream(subject, root, named, Supply(route, settings), budgets):
            del named[key]
    _read(subject, [item for item in named.values() if as_in_file(item[1])], route, settings)
    read_to_host(root)
    if not route.is_cpu:
        rest = [(name, tensor) for name, tensor in named.values() if tensor.is_cpu]
        replace_all(to_device(rest, route, None, settings, ProgressMeter()))


def read_to_host(root: torch.nn.Module) -> None:
    """Gives each tensor that is still the library's lazy one its values, in a temporary file."""
    for _, tensor in list(named_tensors(root)):
        if isinstance(tensor, Lazy) and tensor.is_cpu:
            if is_unread(tensor):
                become(tensor, tensor.recipe.now().copy_to_host())
            elif not tensor.recipe.cell.is_streamed:
                become(tensor, tensor.keep_data())


def _is_dense(tensor: torch.Tensor) -> bool:
    is_usual = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_usual and is_plain(tensor) and tensor.is_leaf


def _label(subject: str, name: str) -> str:
    return f"{subject}: {tensor_label(name)}"


def _read(
    subject: str, named: Iterable[tuple[str, torch.Tensor]], route: Route, settings: Settings
) -> None:
    """Each file is one run of the engine."""
    by_file: dict[_native.Checkpoint, list[tuple[str, torch.Tensor]]] = {}
    pairs = []
    for name, tensor in named:
        source = as_in_file(tensor)
        assert source is not None
        try:
            data = torch.empty(tensor.shape, dtype=tensor.dtype, device=route.device)
        except TRANSFER_ERRORS as error:
            raise device_failure(_label(subject, name), route.device, error) from error
        by_file.setdefault(source.checkpoint, []).append((source.entry.name, data))
        pairs.append((tensor, data))
    for checkpoint, destinations in by_file.items():
        fill_tensors(checkpoint, destinations, settings, ProgressMeter())
    with uninterrupted():
        for tensor, data in pairs:
            become(tensor, data)


def _stream(
    subject: str, root: torch.nn.Module, named: Named, supply: Supply, budgets: Budgets
) -> list[int]:
    """Gives the ids of those that it has left off the device."""
    bound = bound_to_their_memory(root.modules(), [tensor for _, tensor in named.values()])
    able, fixed = {}, []
    for key, (name, tensor) in named.items():
        like = tensor.recipe.twin if isinstance(tensor, Lazy) else tensor
        if key not in bound and can_stream(like, like.dtype):
            able[key] = name, like.nbytes
        else:
            fixed.append((name, like.nbytes))
    is_cached = divide(subject, supply, able, fixed, *budgets)
    origins: dict[_native.Checkpoint, Origin] = {}
    weights = []
    for key in is_cached:
        name, tensor = named[key]
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if (source := as_in_file(tensor)) is None:
            values = tensor.recipe.now().on_host() if isinstance(tensor, Lazy) else tensor.detach()
            weight = Weight.of_copy(supply, _label(subject, name), values, twin)
        else:
            if (checkpoint := source.checkpoint) not in origins:
                origins[checkpoint] = Origin(checkpoint, guard=checkpoint.preserve())
            weight = weight_in_file(supply, origins[checkpoint], source.entry, twin)
        weight.stored.set_cached(is_cached[key])
        weights.append(weight)
        lazy = weight.as_tensor()
        lazy.recipe.cell.spills = isinstance(tensor, torch.nn.Parameter)
        become(tensor, lazy)
    expect(supply, weights)
    tally = supply.tally
    tally.streamed_bytes = sum(weight.size_bytes for weight in weights)
    tally.cached_bytes = sum(each.size_bytes for each in weights if each.stored.is_cached)
    tally.resident_bytes = sum(size for _, size in (*able.values(), *fixed)) - tally.streamed_bytes
    return list(is_cached)
