"""Remembers which file `load_into` filled each of a module's tensors from."""

import weakref
from typing import NamedTuple

import torch

from .._compat import private
from .._io.sources import Reopen


class Origin(NamedTuple):
    reopen: Reopen
    name: str


# Beside the modules, not in them, so that they can still be copied and pickled. By the module that
# owns each tensor, so that any part of a model can be offloaded alone.
_origins: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Origin | None]] = (
    weakref.WeakKeyDictionary()
)


def _own_tensors(owner: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return {**private.parameters.of(owner), **private.buffers.of(owner)}


def record(module: torch.nn.Module, origins: dict[int, Origin | None]) -> None:
    """`origins` is by the id of each tensor; None for a stream, which cannot be read again."""
    for owner in module.modules():
        for attribute, tensor in _own_tensors(owner).items():
            if id(tensor) in origins:
                _origins.setdefault(owner, {})[attribute] = origins[id(tensor)]


def look_up(module: torch.nn.Module) -> dict[int, Origin | None]:
    """By the id of the tensor that now stands where one was filled."""
    found = {}
    for owner in module.modules():
        if recorded := _origins.get(owner):
            tensors = _own_tensors(owner)
            found.update({id(tensors.get(name)): origin for name, origin in recorded.items()})
    return found
