"""Addresses for tensors that have none: those of a device without storage, and streamed ones.

Before they save a model, libraries compare its tensors' addresses to find the tied ones. These
addresses serve only that: they are too large for a pointer, and are null if cut down to one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from .._compat import private
from .._compat.lookup import require
from .._modules.walk import own_state
from .._transfer.lazy import Lazy
from .._transfer.tensors import is_plain
from .callers import calling_package, is_called_by_program
from .edits import Edits

# These ask for no other purpose. Any other caller gets a streamed weight's real memory.
_ONLY_COMPARE = ("safetensors", "huggingface_hub", "transformers", "diffusers", "peft")

# From an entry of a state dict to the module's own tensor. Nothing else shows that they are one.
_detached_from: Any = WeakTensorKeyDictionary()


class _Storage(NamedTuple):
    owner: object  # Whose memory it is.
    size_bytes: int
    device: torch.device

    def data_ptr(self) -> int:
        return id(self.owner) << 64

    def nbytes(self) -> int:
        return self.size_bytes

    def size(self) -> int:
        return self.size_bytes


def _lacks_storage(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and not private.has_storage(tensor) and is_plain(tensor)


def _storage_of(tensor: torch.Tensor) -> _Storage:
    if isinstance(tensor, Lazy):
        cell = tensor.recipe.cell
        return _Storage(cell, cell.source.twin.nbytes, tensor.device)
    for _ in range(2):  # A view of an entry, which may be of a parameter that is a view.
        base = private.view_base.of(tensor)
        tensor = tensor if base is None else base
        tensor = _detached_from.get(tensor, tensor)
    return _Storage(tensor, tensor.numel() * tensor.itemsize, tensor.device)


def _address_of(tensor: torch.Tensor) -> int:
    return _storage_of(tensor).data_ptr() + int(tensor.storage_offset()) * tensor.itemsize


def _or_else(make_up: Callable[[torch.Tensor], Any]) -> Callable[..., Any]:
    def ask(original: Callable[..., Any], tensor: torch.Tensor, /) -> Any:
        try:
            return original(tensor)
        except RuntimeError:
            if not (_lacks_storage(tensor) and is_called_by_program()):
                raise
        return make_up(tensor)

    return ask


def _unless_compared(make_up: Callable[[torch.Tensor], Any]) -> Callable[..., Any]:
    def ask(original: Callable[..., Any], tensor: Lazy, /) -> Any:
        is_streamed = tensor.recipe.cell.is_streamed and not tensor.is_cpu
        if is_streamed and calling_package() in _ONLY_COMPARE:
            return make_up(tensor)
        real = tensor.keep_data()
        is_made_up = _lacks_storage(real) and is_called_by_program()
        return make_up(real) if is_made_up else original(tensor)

    return ask


def _save(
    original: Callable[..., None],
    module: torch.nn.Module,
    /,
    destination: dict[str, Any],
    prefix: str,
    keep_vars: bool,
) -> None:
    original(module, destination, prefix, keep_vars)
    for name, tensor in () if keep_vars else own_state(module):
        if not torch.nn.parameter.is_lazy(tensor) and _lacks_storage(tensor):
            _detached_from[destination[prefix + name]] = tensor


def install(edits: Edits) -> None:
    require(private.has_storage, private.view_base, private.save_to_state_dict)
    edits.wrap_private(private.save_to_state_dict, _save)
    for name, make_up in (("untyped_storage", _storage_of), ("data_ptr", _address_of)):
        edits.wrap(torch.Tensor, name, _or_else(make_up))
        edits.wrap(Lazy, name, _unless_compared(make_up))
