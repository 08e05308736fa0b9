"""Pairs a file's tensors with a module's by name, and says where they do not fit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _native
from .._base.errors import ArgumentError, UnsupportedError, some_of, tensor_label
from .._compat import private
from .._compat.queries import is_dtensor
from .._transfer.tensors import is_wrapper
from .walk import named_tensors

Renaming = Mapping[str, str] | Callable[[str], str | None] | None


def _renamed(name: str, rename: Renaming) -> str | None:
    if rename is None or callable(rename):
        return name if rename is None else rename(name)
    matches = [old for old in rename if f"{name}.".startswith(old.rstrip(".") + ".") or not old]
    if not matches:
        return name
    old = max(matches, key=len)
    parts = (rename[old].strip("."), name[len(old) :].lstrip("."))
    return ".".join(part for part in parts if part)


def wrong_shape(label: str, shape: Any, tensor: torch.Tensor) -> str:
    return f"{label} has shape {list(shape)}, but the module's has {list(tensor.shape)}"


def some_names(names: list[str]) -> str:
    return some_of([_native.quote(name) for name in names])


class Match:
    """`tensors` has each of the module's that is to be filled, with its name in the file."""

    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        module: torch.nn.Module,
        key: str | None,
        rename: Renaming,
    ) -> None:
        self._name = checkpoint.name
        entries = module.state_dict(keep_vars=True)
        _refuse_hooked(entries, module)
        self._wrong: list[str] = []
        self._seen: set[str] = set()
        self.unexpected: list[str] = []
        self.size_bytes = 0
        filled: dict[int, tuple[str, torch.Tensor]] = {}
        prefix = f"{key}." if key else ""
        listed = [saved for saved in checkpoint.tensors() if saved.name.startswith(prefix)]
        if key and not listed:
            _native.Request.root(checkpoint, [key])  # Raises, with the keys that there are.
        for saved in listed:
            name = _renamed(saved.name.removeprefix(prefix), rename)
            if name is None:
                continue
            if name not in entries:
                self.unexpected.append(name)
                continue
            self._check_one(name, entries[name], saved)
            if id(entries[name]) not in filled and saved.dtype is not None:
                self.size_bytes += entries[name].numel() * saved.dtype.size_bytes
            filled[id(entries[name])] = saved.name, entries[name]  # Of tied names, the last wins.
        self.tensors = list(filled.values())
        absent = {name: tensor for name, tensor in entries.items() if id(tensor) not in filled}
        norm_base = private.norm_base.get()
        # Files from before torch 0.4.1, such as torchvision's ResNets, lack these counters.
        self.counters = [
            owner.num_batches_tracked
            for owner in module.modules()
            if isinstance(owner, norm_base) and owner.num_batches_tracked is not None
        ]
        if any(id(counter) in filled for counter in self.counters):
            self.counters = []
        excused = set(map(id, self.counters))
        self.missing = [name for name, tensor in absent.items() if id(tensor) not in excused]

    def _check_one(self, name: str, tensor: torch.Tensor, saved: _native.TensorInfo) -> None:
        label, shape = tensor_label(name), saved.shape
        if name in self._seen:
            self._wrong.append(f"two of the file's tensors are renamed to {label}")
        elif shape is not None and saved.storage is None:
            self._wrong.append(f"{label} was saved on the meta device, without data")
        elif shape is not None and shape != tensor.shape and (shape, tensor.shape) != ((1,), ()):
            self._wrong.append(wrong_shape(label, shape, tensor))
        self._seen.add(name)

    def check(self, strict: bool) -> None:
        problems = self._wrong[:8]
        for kind, names in (("missing", self.missing), ("unexpected", self.unexpected)):
            if strict and names:
                problems.append(f"{kind} keys: {some_names(names)}")
        if problems:
            raise ArgumentError(f"{self._name} does not fit the module: {'; '.join(problems)}")


def _refuse_hooked(entries: dict[str, Any], module: torch.nn.Module) -> None:
    """A state dict entry that is computed, not held, can only be set by the module's own code."""
    held = {id(tensor) for _, tensor in named_tensors(module)}
    for name, value in entries.items():
        is_opaque = isinstance(value, torch.Tensor) and is_wrapper(value) and not is_dtensor(value)
        if id(value) not in held or is_opaque or torch.nn.parameter.is_lazy(value):
            raise UnsupportedError(
                f"{_native.quote(name)} is not an ordinary parameter or buffer; "
                "use module.load_state_dict(tensorlift.load(f, mmap=True))"
            )
