"""Swaps the CPU tensors of a freshly imported ScriptModule for their loaded counterparts."""

import copy
import enum
from collections.abc import Iterator
from typing import Any

import torch

from .. import _native
from .._base.errors import UnsupportedError
from .._compat import private
from .._compat.queries import script_attributes, script_submodules
from .._devices import directml
from .._devices.failures import DEVICE_ERRORS
from .._devices.route import Route
from .._devices.routes import HOST
from .._transfer.blocks import Blocks
from .._transfer.placement import Placement
from .._transfer.views import Views
from .archive import Imported


def move_tensors(
    module: Imported, blocks: Blocks, on_host: list[torch.Tensor], placement: Placement
) -> None:
    """`on_host[i]` is what torch was given for block `i`."""
    mover = _Mover(blocks, on_host, placement)
    for function in module.unit.get_functions():
        mover.move_constants(function.graph)
    pending = [module.root]
    while pending:
        current = pending.pop()
        pending += map(current.getattr, script_submodules(current))
        for name in script_attributes(current):
            mover.move_attribute(current, name)
        for name in private.script_method_names(current):
            mover.move_constants(private.script_method(current, name).graph)


class _Mover:
    def __init__(self, blocks: Blocks, on_host: list[torch.Tensor], placement: Placement) -> None:
        self._blocks = blocks
        self._owner = ""  # What is being moved, for messages.
        self._views = Views(blocks)
        self._default = placement.default or blocks.route(0)
        self._block_of = {_storage_id(base): i for i, base in enumerate(on_host)}
        self._moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def move_attribute(self, module: Any, name: str) -> None:
        self._owner = f"attribute {_native.quote(name)}"
        try:
            value = module.getattr(name)
            moved = self._move(value)
        except _Opaque:
            raise UnsupportedError(
                f"{self._blocks.name}: {self._owner} is an object whose tensors cannot be "
                "moved, such as packed quantized weights; load this module to the CPU"
            ) from None
        if moved is not value:
            module.setattr(name, moved)

    def move_constants(self, graph: Any) -> None:
        self._owner = "a constant"
        for node in _constants(graph):
            kind = node.kindOf("value")
            if kind == "t":
                node.t_("value", self._move(node.t("value")).detach())
            elif kind == "ival":
                value = node.output().toIValue()
                if (moved := self._move(value)) is not value:
                    node.ival_("value", moved)

    def _move(self, value: Any) -> Any:
        """Returns `value` itself if nothing in it moves."""
        if isinstance(value, torch.Tensor):
            key = private.tensor_id.of(value)
            if key not in self._moved:
                self._moved[key] = value, self._move_tensor(value)
            return self._moved[key][1]
        if isinstance(value, torch.ScriptObject):
            raise _Opaque
        if hasattr(value, "__dict__") and not isinstance(value, enum.Enum | tuple):
            # An instance of a TorchScript class. Python has a copy, which must be stored back.
            attributes = self._move(vars(value))
            if attributes is vars(value):
                return value
            moved = copy.copy(value)
            vars(moved).update(attributes)
            return moved
        if not isinstance(value, list | tuple | dict):
            return value
        before = list(value.values() if isinstance(value, dict) else value)
        after = [self._move(item) for item in before]
        if all(old is new for old, new in zip(before, after, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, after, strict=True))
        return after if isinstance(value, list) else tuple(after)

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            return tensor
        plain = tensor.layout == torch.strided and not tensor.is_quantized
        block = self._block_of.get(_storage_id(tensor)) if plain else None
        route = self._default if block is None else self._blocks.route(block)
        if route.is_cpu:
            return tensor
        if not plain:
            return self._move_composite(tensor, route)
        if block is None:  # Made by a __setstate__.
            moved = route.upload(tensor.detach(), lambda: self._blocks.name)
        else:
            moved = self._views.of_block(block, tensor.dtype, HOST.geometry(tensor))
        return moved.requires_grad_(tensor.requires_grad)

    def _move_composite(self, tensor: torch.Tensor, route: Route) -> torch.Tensor:
        label = f"{self._blocks.name}: {self._owner}"
        if not tensor.is_quantized and not route.holds_sparse:
            directml.warn_sparse_stays(label)
            return tensor
        try:
            return tensor.detach().to(route.device).requires_grad_(tensor.requires_grad)
        except DEVICE_ERRORS as error:
            raise UnsupportedError(
                f"{label}: {route.device} cannot hold this sparse or quantized tensor; "
                "load this module to the CPU"
            ) from error


class _Opaque(Exception):
    """An object that Python cannot look into."""


def _storage_id(tensor: torch.Tensor) -> Any:
    return private.storage_id.of(tensor.untyped_storage())


def _constants(graph: Any) -> Iterator[Any]:
    return (node for node in graph.findAllNodes("prim::Constant") if node.hasAttribute("value"))
