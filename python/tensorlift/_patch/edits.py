"""Changes to other packages, each of which can be taken back."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import torch

from .._base.interpreter import uninterrupted
from .._compat import private
from .._compat.lookup import Name, require

_ABSENT = object()


class _Replacement(functools.partial[Any]):
    """Takes the place of one of torch's C functions, and equals it.

    Tensor subclasses look functions up in tables, which may have been filled before the patch or
    under it.
    """

    __name__: str
    __wrapped__: Any
    is_method: bool

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and self.is_method
        return types.MethodType(self, instance) if binds else self

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return (getattr, (torch.Tensor, self.__name__)) if self.is_method else self.__name__


def _trampoline(*args: Any, _replacement: Callable[..., Any], **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


class Edits:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def undo(self) -> None:
        with uninterrupted():
            self._undo.close()

    def on_undo(self, action: Callable[..., object], *arguments: Any) -> None:
        self._undo.callback(action, *arguments)

    def set(self, owner: Any, name: str, value: Any) -> None:
        is_inherited = isinstance(owner, type) and name not in vars(owner)
        old = _ABSENT if is_inherited else getattr(owner, name, _ABSENT)
        setattr(owner, name, value)
        if old is _ABSENT:
            self.on_undo(delattr, owner, name)
        else:
            self.on_undo(setattr, owner, name, old)

    def set_item(self, table: Any, key: Any, value: Any) -> None:
        table[key] = value
        self.on_undo(table.pop, key)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Makes `owner.name(...)` call `wrapper(original, ...)`."""
        original = getattr(owner, name)
        replacement: Any
        if isinstance(original, types.FunctionType):

            def replacement(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            functools.update_wrapper(replacement, original)
        else:
            replacement = _Replacement(wrapper, original)
            functools.update_wrapper(replacement, original, updated=())
            replacement.is_method = isinstance(owner, type)
        self.keep_scriptable(original, replacement)
        self.set(owner, name, replacement)

    def wrap_private(self, name: Name, wrapper: Callable[..., Any]) -> None:
        require(name)
        self.wrap(name.owner, name.attribute, wrapper)

    def keep_scriptable(self, original: Any, replacement: Any) -> None:
        """TorchScript knows its operators by the identity of their Python functions."""
        is_possible = private.find_builtin.find() and private.builtin_table.find()
        if is_possible and (operator := private.find_builtin(original)):
            self.set_item(private.builtin_table(), id(replacement), operator)

    def reroute(self, function: Any, wrapper: Callable[..., Any]) -> None:
        """Like `wrap`, but changes the function itself, so that every reference to it follows."""
        function = inspect.unwrap(function)
        code, signature = function.__code__, inspect.signature(function)
        original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__
        # Applications look for an argument's name in both of these, to tell versions apart.
        names = tuple(dict.fromkeys((*_trampoline.__code__.co_varnames, *signature.parameters)))
        self.set(function, "__signature__", signature)
        self.set(
            function,
            "__kwdefaults__",
            {
                **(function.__kwdefaults__ or {}),
                "_replacement": functools.partial(wrapper, original),
            },
        )
        self.set(
            function,
            "__code__",
            _trampoline.__code__.replace(co_varnames=names, co_nlocals=len(names)),
        )

    def rebind_everywhere(self, original: Any, replacement: Any, spare: Collection[str]) -> None:
        """Replaces an object in all modules but those named in `spare`."""
        _rebind(original, replacement, spare)
        self.on_undo(_rebind, replacement, original, spare)


def _rebind(old: Any, new: Any, spare: Collection[str]) -> None:
    for name, module in list(sys.modules.items()):
        if name not in spare and issubclass(type(module), types.ModuleType):
            # Not vars(): a lazy module would import itself.
            names = object.__getattribute__(module, "__dict__")
            names.update({key: new for key, value in list(names.items()) if value is old})


def check_scriptable(_edits: Edits) -> None:
    """`keep_scriptable` does nothing where it cannot, so that the rest of the patch still works."""
    require(private.find_builtin, private.builtin_table)
