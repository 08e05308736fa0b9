"""tensorlift.misplaced."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import _devices
from ._devices import DeviceLike


def misplaced(module: torch.nn.Module, device: DeviceLike) -> list[str]:
    """The names of the module's tensors that are not on `device`.

    Covers parameters, buffers, and plain attributes, also inside lists, tuples and dicts.
    `module.to()` leaves those attributes behind, which is the usual cause of DirectML's "unbox
    expects Dml tensor as inputs". A device with no index matches every index.
    """
    spelled = _devices.spell(device)
    wanted = _devices.resolve(spelled)
    return [
        name
        for name, tensor in _named_tensors(module)
        if tensor.device.type != wanted.type or (":" in spelled and tensor.device != wanted)
    ]


def _named_tensors(root: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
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
    if isinstance(value, torch.jit.RecursiveScriptModule):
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
