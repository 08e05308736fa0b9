"""Swaps the CPU tensors of a freshly imported ScriptModule for their loaded counterparts."""

import copy
import enum
from collections.abc import Iterator
from typing import Any

import torch

from . import _native
from ._blocks import Blocks
from ._errors import UnsupportedError, warn
from ._placement import Placement
from ._rebuild import SPARSE_STAYS
from ._script_archive import Imported
from ._targets import Route, Target
from ._views import Views, upload


def move_tensors(
    module: Imported, blocks: Blocks, on_host: list[torch.Tensor], placement: Placement
) -> None:
    """`on_host[i]` is what torch was given for block `i`."""
    mover = _Mover(blocks, on_host, placement)
    for function in module.unit.get_functions():
        mover.move_constants(function.graph)
    internals: Any = torch._C
    pending = [module.root]
    while pending:
        current = pending.pop()
        description = internals.ConcreteModuleType.from_jit_type(current._type())
        pending += [current.getattr(name) for name, _ in description.get_modules()]
        for name in description.get_attributes():
            mover.move_attribute(current, name)
        for name in current._method_names():
            mover.move_constants(current._get_method(name).graph)


class _Mover:
    def __init__(self, blocks: Blocks, on_host: list[torch.Tensor], placement: Placement) -> None:
        self._blocks = blocks
        self._owner = ""  # What is being moved, for messages.
        self._views = Views(blocks)
        self._default = placement.default or blocks.targets[0]
        self._block_of = {base.untyped_storage()._cdata: i for i, base in enumerate(on_host)}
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
            if value._cdata not in self._moved:
                self._moved[value._cdata] = value, self._move_tensor(value)
            return self._moved[value._cdata][1]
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
        block = self._block_of.get(tensor.untyped_storage()._cdata) if plain else None
        target = self._default if block is None else self._blocks.targets[block]
        if target.route is Route.HOST:
            return tensor
        if not plain:
            return self._move_composite(tensor, target)
        if block is None:  # Made by a __setstate__.
            moved = upload(tensor.detach(), target, lambda: self._blocks.name)
        else:
            geometry = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
            moved = self._views.of_block(block, tensor.dtype, *geometry)
        return moved.requires_grad_(tensor.requires_grad)

    def _move_composite(self, tensor: torch.Tensor, target: Target) -> torch.Tensor:
        subject = f"{self._blocks.name}: {self._owner}"
        if not tensor.is_quantized and not target.holds_sparse:
            warn(f"{subject}: {SPARSE_STAYS}")
            return tensor
        try:
            return tensor.detach().to(target.device).requires_grad_(tensor.requires_grad)
        except RuntimeError as error:
            raise UnsupportedError(
                f"{subject}: {target.device} cannot hold this sparse or quantized tensor; "
                "load this module to the CPU"
            ) from error


class _Opaque(Exception):
    """An object that Python cannot look into."""


def _constants(graph: Any) -> Iterator[Any]:
    return (node for node in graph.findAllNodes("prim::Constant") if node.hasAttribute("value"))
