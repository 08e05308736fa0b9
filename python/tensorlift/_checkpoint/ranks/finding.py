"""Finds the DTensors in what is about to be saved."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ..._compat.queries import is_dtensor


def find_dtensors(obj: Any, pickle_module: Any, protocol: int) -> list[tuple[str, Any]]:
    """Each once, with its name. One that lies inside an object has a number instead."""
    if not {"torch.distributed.tensor", "torch.distributed._tensor"} & sys.modules.keys():
        return []
    named, objects, seen, stack = {}, [], {}, [("", obj)]
    while stack:
        name, value = stack.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping | list | tuple):
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            stack += [(f"{name}.{key}" if name else str(key), item) for key, item in items[::-1]]
        elif is_dtensor(value):
            named[id(value)] = name, value
        elif not isinstance(value, torch.Tensor):
            objects.append(value)
    if torch.distributed.is_initialized():
        for tensor in _pickled_with(objects, pickle_module, protocol):
            named.setdefault(id(tensor), (f"#{len(named)}", tensor))
    return list(named.values())


def _pickled_with(objects: list[Any], pickle_module: Any, protocol: int) -> list[Any]:
    """Only a pickler knows which of an object's attributes are saved."""

    class Pickler(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> str | None:
            if is_dtensor(value):
                self.found.append(value)
            is_data = isinstance(value, torch.Tensor) or torch.is_storage(value)
            return "data" if is_data else None

    with open(os.devnull, "wb") as nowhere:
        pickler = Pickler(nowhere, protocol=protocol)
        found: list[Any] = []
        pickler.found = found
        with contextlib.suppress(Exception):  # The save itself meets it, and tells every rank.
            pickler.dump(objects)
    return found
