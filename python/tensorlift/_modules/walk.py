"""Finds every tensor that a module holds."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._compat import private
from .._compat.queries import script_attributes

_TABLES = {name.attribute for name in (private.parameters, private.buffers, private.submodules)}
_CONTAINERS = {dict, OrderedDict, set}


def named_tensors(root: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and plain attributes, also in containers. A tied one comes twice."""
    stack: list[tuple[str, Any]] = [("", root)]
    seen: dict[int, Any] = {}  # Holds the objects too, so that their ids stay theirs.
    while stack:
        name, value = stack.pop()
        if isinstance(value, torch.Tensor):
            yield name, value
        elif id(value) not in seen and (children := _children(value)):
            seen[id(value)] = value
            stack += [(f"{name}.{key}" if name else str(key), item) for key, item in children[::-1]]


def own_state(owner: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its own parameters and persistent buffers."""
    unsaved = private.unsaved_buffers.of(owner)
    for table in (private.parameters.of(owner), private.buffers.of(owner)):
        for name, tensor in table.items():
            if tensor is not None and name not in unsaved:
                yield name, tensor


def state_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By key, in the order in which torch loads them. A tied one comes under each of its keys."""
    return {
        f"{path}.{name}" if path else name: tensor
        for path, owner in module.named_modules(remove_duplicate=False)
        for name, tensor in own_state(owner)
    }


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Those among the arguments of a call, or in its result."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, int | float):  # `torch.tensor` can be given millions.
                yield from tensors_in(item)


class TensorAttribute(NamedTuple):
    tensor: torch.Tensor
    assign: Callable[[torch.Tensor], object]


def tensor_attributes(root: torch.nn.Module) -> list[TensorAttribute]:
    """The tensors that modules hold as plain attributes, also in lists, dicts and plain tuples."""
    stack = [
        _Place(vars(each), key) for each in root.modules() for key in vars(each).keys() - _TABLES
    ]
    found, seen = [], set()
    while stack:
        place = stack.pop()
        value = place.get()
        if isinstance(value, torch.Tensor):
            found.append(TensorAttribute(value, place.assign))
        elif type(value) is tuple:
            stack += [_Place(place, index) for index in range(len(value))]
        elif isinstance(value, list | dict) and id(value) not in seen:
            seen.add(id(value))
            keys = value if isinstance(value, dict) else range(len(value))
            stack += [_Place(value, key) for key in keys]
    return found


class _Place(NamedTuple):
    holder: Any  # A list or a dict; or the place of a tuple, which can only be replaced whole.
    key: Any

    def get(self) -> Any:
        return (self.holder.get() if type(self.holder) is _Place else self.holder)[self.key]

    def assign(self, value: Any) -> None:
        if type(self.holder) is _Place:
            items = self.holder.get()
            self.holder.assign((*items[: self.key], value, *items[self.key + 1 :]))
        else:
            self.holder[self.key] = value


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, torch.jit.RecursiveScriptModule):
        compiled = private.cpp_module.of(value)
        own = [(name, compiled.getattr(name)) for name in sorted(script_attributes(compiled))]
        return [*own, *private.submodules.of(value).items()]
    if isinstance(value, torch.nn.Module):
        return [
            *private.parameters.of(value).items(),
            *private.buffers.of(value).items(),
            *_attributes(value),
            *private.submodules.of(value).items(),
        ]
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _attributes(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """Less its dozen empty tables of hooks, which would take most of a walk's time."""
    return [
        (key, item)
        for key, item in vars(module).copy().items()  # Another thread may add or remove a guard.
        if key not in _TABLES and (type(item) not in _CONTAINERS or item)
    ]
