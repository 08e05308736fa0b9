"""`Module.to` and its relatives: one run of the engine, after which ties still hold."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .._base.errors import releasing_on_error, tensor_label
from .._base.interpreter import uninterrupted
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._compat import private
from .._compat.lookup import require
from .._devices import directml, names
from .._devices.dtypes import as_cast_target, core_dtype
from .._devices.names import CPU
from .._devices.route import Route
from .._devices.routes import route_for
from .._modules.streaming.pool import Arrival
from .._modules.swap import plain_mode, replace_all
from .._modules.walk import named_tensors, tensor_attributes
from .._transfer.copy_out import copy_out
from .._transfer.host_memory import InRam
from .._transfer.lazy import Lazy, become
from .._transfer.moves import to_device, to_host
from .._transfer.storage_groups import StorageGroup
from .._transfer.tensors import NamedTensors
from . import file_backed, scratch_tensors, state, tensor_moves
from .edits import Edits
from .streamed_moves import StreamedMove


class _InFiles:
    """Host memory in which each large tensor has a temporary file."""

    def copy_groups(
        self, groups: list[StorageGroup], settings: Settings, meter: ProgressMeter
    ) -> list[torch.Tensor]:
        copies = [scratch_tensors.zeros(group.base.shape, group.base.dtype) for group in groups]
        copy_out(groups, copies, settings, meter)
        return copies


def _compact(named: NamedTensors) -> list[tuple[str, torch.Tensor]]:
    """The engine moves whole storages, so a tensor that uses little of its own is copied out."""
    keys = [
        private.storage_id.of(t.untyped_storage()) if route_for(t.device).has_storage else 0
        for _, t in named
    ]
    used: Counter[int] = Counter()
    for key, (_, tensor) in zip(keys, named, strict=True):
        used[key] += tensor.nbytes
    return [
        (name, t.detach().clone() if key and 2 * used[key] < t.untyped_storage().nbytes() else t)
        for key, (name, t) in zip(keys, named, strict=True)
    ]


def _through(
    step: Callable[[NamedTensors], Any], named: NamedTensors
) -> list[tuple[str, torch.Tensor]]:
    """Each tensor's counterpart after the step, in the same order."""
    compact = _compact(named)
    results = {id(tensor): data for tensor, data in step(compact)}
    return [(name, results[id(tensor)]) for name, tensor in compact]


def _carry(named: NamedTensors, route: Route, dtype: torch.dtype) -> list[torch.Tensor]:
    """Counterparts of tensors that have one device and one dtype."""
    settings, first = state.options.settings, named[0][1]
    route.check_dtype(dtype, lambda: tensor_label(named[0][0]))
    if not first.is_cpu:
        memory = _InFiles() if state.options.spares_ram else InRam()
        named = _through(lambda items: to_host(items, memory, settings, ProgressMeter()), named)
    engine_casts = as_cast_target(dtype) is not None and first.dtype.itemsize > 1
    if dtype != first.dtype and (route.is_cpu or not engine_casts):
        cast = tensor_moves.cast_into_file if state.options.spares_ram else torch.Tensor.to
        named = [(name, cast(tensor.detach(), dtype)) for name, tensor in named]
    elif dtype != first.dtype:
        settings = dataclasses.replace(settings, cast=core_dtype(dtype))
    if not route.is_cpu:
        named = _through(
            lambda items: to_device(items, route, None, settings, ProgressMeter()), named
        )
    return [tensor for _, tensor in named]


class _Move:
    """torch's `_apply` still decides what moves, so that a module's override of it holds."""

    def __init__(
        self, module: torch.nn.Module, device: torch.device | None, dtype: torch.dtype | None
    ) -> None:
        self._module, self._device, self._dtype = module, device, dtype
        # By id: a tensor, held so that the id stays its own, and its data after the move.
        self._moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def prepare(self, streamed: StreamedMove | None) -> None:
        """The slow part, which changes nothing that a program can see."""
        reached: dict[int, torch.Tensor] = {}
        private.apply.of(self._module)(lambda tensor: reached.setdefault(id(tensor), tensor))
        attributes = {id(attribute.tensor) for attribute in tensor_attributes(self._module)}
        wanted = [
            Arrival(name, t, self._dtype_for(t) if id(t) in reached else t.dtype)
            for name, t in named_tensors(self._module)
            if id(t) in reached or (id(t) in attributes and _can_follow(t))
        ]
        if streamed is not None:
            self._moved = streamed.prepare(wanted)
        groups: dict[tuple[Any, ...], dict[int, tuple[str, torch.Tensor]]] = {}
        for name, tensor, dtype in wanted:
            for each in (tensor, tensor.grad if tensor.is_leaf else None):
                if each is not None and id(each) not in self._moved and self._is_ours(each, dtype):
                    key = each.device, each.dtype, dtype
                    groups.setdefault(key, {}).setdefault(id(each), (name, each))
        for (home, _, dtype), group in groups.items():
            named, device = list(group.values()), self._device or home
            with state.report.timing("move", type(self._module).__name__) as row:
                results = _carry(named, route_for(device), dtype)
                row.add(device, sum(result.nbytes for result in results))
            for (_, tensor), data in zip(named, results, strict=True):
                self._moved[id(tensor)] = tensor, data

    def _dtype_for(self, tensor: torch.Tensor) -> torch.dtype:
        is_cast = self._dtype is not None and (tensor.is_floating_point() or tensor.is_complex())
        return self._dtype or tensor.dtype if is_cast else tensor.dtype

    def _is_ours(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        if not file_backed.is_ordinary(tensor) or tensor.is_meta or not tensor.is_leaf:
            return False
        home, device = tensor.device, self._device or tensor.device
        if home.type == "cpu" == device.type:
            return (
                dtype != tensor.dtype and state.options.spares_ram and file_backed.is_large(tensor)
            )
        # Within one kind of device torch is faster, and keeps ties.
        return home.type != device.type or (home != device and directml.is_directml(home))

    def commit(self) -> None:
        for child in self._module.modules():
            if isinstance(child, torch.jit.RecursiveScriptModule):  # `_apply` cannot reach in.
                tables = private.parameters.of(child), private.buffers.of(child)
                for name, tensor in [item for table in tables for item in table.items()]:
                    if id(tensor) in self._moved:
                        data = self._moved[id(tensor)][1]
                        private.cpp_module.of(child).setattr(
                            name, data.requires_grad_(tensor.requires_grad)
                        )
        private.apply.of(self._module)(self._convert)
        for attribute in tensor_attributes(self._module):
            tensor = attribute.tensor
            is_behind = self._device not in (None, tensor.device) and _can_follow(tensor)
            if is_behind and id(tensor) not in self._moved:
                self._moved[id(tensor)] = tensor, tensor.detach().to(self._device)
            if id(tensor) in self._moved:
                attribute.assign(self._convert(tensor))

    def _convert(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._moved:
            return tensor.to(self._device, self._dtype_for(tensor))
        data = self._moved[id(tensor)][1]
        is_trained = isinstance(tensor, torch.nn.Parameter) or (
            tensor.is_leaf and tensor.requires_grad
        )
        if not is_trained or data is tensor:
            return data
        owned = [each for each in (tensor, tensor.grad) if id(each) in self._moved]
        if isinstance(tensor, Lazy) or isinstance(data, Lazy):
            grad = None if tensor.grad is None else self._convert(tensor.grad)
            become(tensor, data)
            tensor.grad, owned = grad, [tensor]
        else:
            replace_all([self._moved[id(each)] for each in owned])
        self._moved.update({id(each): (self._moved[id(each)][0],) * 2 for each in owned})
        return tensor


def _can_follow(tensor: torch.Tensor) -> bool:
    """An attribute computed from the parameters, as weight_norm's is, will be computed again. So it
    leaves a device, without its graph, but is not worth the room on one."""
    return (
        file_backed.is_ordinary(tensor)
        and not tensor.is_meta
        and (tensor.is_leaf or not tensor.is_cpu)
    )


def _to(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    device, dtype, _, memory_format = private.parse_to(*args, **kwargs)
    is_usual = (dtype is None or dtype.is_floating_point) and not torch.compiler.is_compiling()
    if not is_usual or (device is not None and device.type == "meta"):
        return original(module, *args, **kwargs)
    _move(module, device and names.device(device), dtype)
    return original(module, *args, **kwargs) if memory_format else module


def _move(module: torch.nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    move, budget = _Move(module, device, dtype), state.options.budget
    streamed = None if budget is None else StreamedMove(budget, module, device)
    with releasing_on_error(), budget.lock if budget else contextlib.nullcontext():
        with plain_mode():
            move.prepare(streamed)
        with uninterrupted():
            move.commit()
        del move  # It holds old data.
        if streamed is not None:
            streamed.finish()


def _shorthand(
    device: torch.device | None, dtype: torch.dtype | None, _original: Any, module: Any, /
) -> Any:
    _move(module, device, dtype)
    return module


def install(edits: Edits) -> None:
    require(private.parse_to, *file_backed.NEEDS)
    edits.wrap(torch.nn.Module, "to", _to)
    edits.wrap(torch.nn.Module, "cpu", functools.partial(_shorthand, CPU, None))
    for name, dtype in tensor_moves.CASTS.items():
        edits.wrap(torch.nn.Module, name, functools.partial(_shorthand, None, dtype))
