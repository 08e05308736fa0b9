"""Stops a layer that was left on `meta` from taking real data, and so returning garbage."""

import copy
import sys
from typing import Any

import torch

from .._base.errors import ArgumentError
from .guards import Method
from .mismatch import some_names
from .walk import tensors_in


class _Forward(Method):
    """It takes itself away at the first call after the layer has been filled."""

    def __init__(self, layer: torch.nn.Module, path: str) -> None:
        super().__init__(layer, "forward", lambda _: None)
        self._path = path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        check = (
            torch.compiler.disable(self._check) if "torch._dynamo" in sys.modules else self._check
        )
        check(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _check(self, args: Any, kwargs: Any) -> None:
        layer = self.owner()
        if not (empty := _empty_in(layer, self._path)):
            self.remove(layer)
        elif any(not tensor.is_meta for tensor in tensors_in((args, kwargs))):
            raise ArgumentError(
                f"load_into left these on the meta device, without data: {some_names(empty)}; "
                "load them from another checkpoint, or give them values"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy_for(copy.deepcopy(self.owner(), memo), memo)


def guard_unfilled(module: torch.nn.Module) -> None:
    for path, layer in module.named_modules():
        guard = vars(layer).get("forward")
        if isinstance(guard, _Forward):
            guard.remove(layer)
        if _empty_in(layer, path):
            vars(layer)["forward"] = _Forward(layer, path)


def _empty_in(layer: torch.nn.Module, path: str) -> list[str]:
    """Its own tensors, and those of the children that it uses without calling them."""
    tensors = (*layer.named_parameters(path, False), *layer.named_buffers(path, False))
    names = [name for name, tensor in tensors if tensor.is_meta]
    for name, child in layer.named_children():
        is_held = isinstance(layer, _USERS) or isinstance(child, _HOLDERS)
        if is_held or "parametrizations" in (name, path.rpartition(".")[2]):
            names += _empty_in(child, f"{path}.{name}" if path else name)
    return names


_USERS = torch.nn.MultiheadAttention | torch.nn.utils.parametrize.ParametrizationList
_HOLDERS = torch.nn.ParameterList | torch.nn.ParameterDict
