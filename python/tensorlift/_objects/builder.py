"""Carries out a pickle's calls and edits for the core, which walks its graph."""

import _compat_pickle
import copyreg
import functools
import io
import itertools
from typing import Any

from .. import _native
from .rebuild import Rebuilder
from .saved_source import warn_if_changed


def modern_name(module: str, name: str) -> tuple[str, str]:
    """Pickles before protocol 3 use Python 2's names, and torch has renamed one module."""
    if (module, name) in _compat_pickle.NAME_MAPPING:
        return _compat_pickle.NAME_MAPPING[module, name]
    if module == "torch.tensor":
        return "torch._tensor", name
    return _compat_pickle.IMPORT_MAPPING.get(module, module), name


class Builder:
    """Does what pickle does. A subclass says which globals exist, and may refuse operations."""

    def __init__(self, rebuilder: Rebuilder, encoding: str, errors: str) -> None:
        self.rebuilder = rebuilder
        self._encoding = encoding
        self._errors = errors

    def find_class(self, module: str, name: str) -> Any:
        raise NotImplementedError

    def extension(self, code: int) -> Any:
        return self.find_class(*copyreg._inverted_registry[code])  # type: ignore[attr-defined]

    def decode(self, text: bytes) -> str | bytes:
        return text if self._encoding == "bytes" else text.decode(self._encoding, self._errors)

    def storage(self, reference: int) -> Any:
        return self.rebuilder.views.storage(reference)

    def leaf(self, plain: _native.PlainTensor) -> Any:
        tensor = self.rebuilder.views.plain(plain)
        tensor.requires_grad = plain.requires_grad
        return tensor

    def call(self, function: Any, arguments: Any) -> Any:
        return function(*arguments)

    def new(self, cls: Any, arguments: Any, keywords: Any = None) -> Any:
        return cls.__new__(cls, *arguments, **(keywords or {}))

    def instantiate(self, cls: Any, arguments: Any) -> Any:
        if arguments or not isinstance(cls, type) or hasattr(cls, "__getinitargs__"):
            return self.call(cls, arguments)
        return self.new(cls, ())

    def extend(self, target: Any, items: list[Any]) -> None:
        if hasattr(target, "extend"):
            target.extend(items)
        else:
            for item in items:
                target.append(item)

    def add(self, target: Any, items: list[Any]) -> None:
        for item in items:
            target.add(item)

    def set_items(self, target: Any, items: list[Any]) -> None:
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[key] = value

    def set_state(self, target: Any, state: Any) -> Any:
        """Returns the object that stands for `target` from here on."""
        if hasattr(target, "__setstate__"):
            target.__setstate__(state)
            return target
        attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
        if attributes:
            target.__dict__.update(attributes)
        for name, value in (slots or {}).items():
            setattr(target, name, value)
        return target


class UnrestrictedBuilder(Builder):
    """For weights_only=False where no one pickle gives the result: shards, tar, a selection."""

    def __init__(self, rebuilder: Rebuilder, pickle_module: Any, options: dict[str, Any]) -> None:
        super().__init__(rebuilder, options["encoding"], options.get("errors", "strict"))
        self._finder = _unpickler(b"", rebuilder, pickle_module, options)

    def find_class(self, module: str, name: str) -> Any:
        outer, *inner = name.split(".")
        self._finder.proto = 2  # What an unpickler written in Python consults.
        return functools.reduce(getattr, inner, self._finder.find_class(module, outer))


def unpickle(
    checkpoint: _native.Checkpoint,
    rebuilder: Rebuilder,
    pickle_module: Any,
    options: dict[str, Any],
) -> Any:
    """Runs the caller's own unpickler over storages that the engine has filled."""
    return _unpickler(checkpoint.read_pickle(), rebuilder, pickle_module, options).load()


def _unpickler(
    data: bytes, rebuilder: Rebuilder, pickle_module: Any, options: dict[str, Any]
) -> Any:
    # A class is freed only by the collector, so this one must not close over the load's tensors.
    class Unpickler(pickle_module.Unpickler):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            replacement = self.rebuilder.find(module, name)
            if replacement is not None:
                return replacement
            return super().find_class("torch._tensor" if module == "torch.tensor" else module, name)

        def persistent_load(self, identifier: tuple[Any, ...]) -> Any:
            if identifier[0] in ("module", b"module"):
                if all(identifier[2:]):
                    warn_if_changed(*identifier[1:])
                return identifier[1]
            # The core numbered the references in the order in which they come.
            return self.rebuilder.views.storage(next(self.references))

    unpickler = Unpickler(io.BytesIO(data), **options)
    unpickler.rebuilder = rebuilder
    unpickler.references = itertools.count()
    return unpickler
