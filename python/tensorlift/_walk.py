"""Finds every tensor that a module holds."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.jit._script import RecursiveScriptModule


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


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, RecursiveScriptModule):
        names = torch._C.ConcreteModuleType.from_jit_type(value._c._type()).get_attributes()  # type: ignore[attr-defined]
        return [(name, value._c.getattr(name)) for name in sorted(names)] + [
            *value._modules.items()
        ]
    if isinstance(value, torch.nn.Module):
        tables = ("_parameters", "_buffers", "_modules")
        attributes = {key: item for key, item in vars(value).items() if key not in tables}
        return [
            *value._parameters.items(),
            *value._buffers.items(),
            *attributes.items(),
            *value._modules.items(),
        ]
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []
