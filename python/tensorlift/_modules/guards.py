"""Stands in the way of a module's use while its weights are absent, or on their way back.

Some operators take meta weights with real inputs and return garbage, and a copy into a meta tensor
does nothing. Methods are shadowed by attributes of the instance, because hooks would not do: a
guard must come after any pre-hook that restores the module, and copying or pickling runs no hook.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._compat import private
from .._compat.lookup import require


class Checks(NamedTuple):
    wait: Callable[[torch.nn.Module], None]  # For a restore in the background, if there is one.
    require_weights: Callable[[torch.nn.Module], None]  # Waits too, and raises if they are absent.
    require_unguarded: Callable[[torch.nn.Module], None]  # A copy must not take the guard along.


class Method:
    """Calls the method that it shadows, with a check. It stays sound for whoever keeps it."""

    def __init__(
        self,
        module: torch.nn.Module,
        name: str,
        before: Callable[[torch.nn.Module], None],
        after: Callable[[torch.nn.Module], None] | None = None,
    ) -> None:
        # A cycle would keep a module's memory until the next collection.
        self._module = weakref.ref(module)
        self._name, self._before, self._after = name, before, after
        self._shadowed = vars(module).get(name)

    def owner(self) -> torch.nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError(f"`{self._name}` was taken from an offloaded module that is gone")
        return module

    @property
    def __wrapped__(self) -> Any:
        if self._shadowed is not None:
            return self._shadowed
        module = self.owner()
        return getattr(type(module), self._name).__get__(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.owner()
        _run(self._before, module)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            if self._after is not None:
                _run(self._after, module)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def copy_for(self, module: torch.nn.Module, memo: dict[int, Any]) -> "Method":
        """For a deep copy of its module that is to stay guarded."""
        twin = object.__new__(type(self))
        shadowed = copy.deepcopy(self._shadowed, memo)
        vars(twin).update(vars(self), _module=weakref.ref(module), _shadowed=shadowed)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)

    def remove(self, module: torch.nn.Module) -> None:
        if vars(module).get(self._name) is not self:  # The program has put its own there.
            return
        if self._shadowed is None:
            del vars(module)[self._name]
        else:
            vars(module)[self._name] = self._shadowed


class Guard:
    """Guards one module, without its children. It does not keep the module alive."""

    def __init__(self, module: torch.nn.Module, checks: Checks) -> None:
        wait, require_weights, require_unguarded = checks
        self._methods = {
            name: Method(module, name, *pair)
            for name, pair in {
                "forward": (require_weights,),
                "state_dict": (wait, require_weights),  # It runs its own pre-hooks.
                private.load_from_state_dict.attribute: (require_weights,),
                private.apply.attribute: (wait,),
                "__reduce_ex__": (require_unguarded,),
                "__deepcopy__": (require_unguarded,),
            }.items()
            if hasattr(type(module), name)
        }
        vars(module).update(self._methods)
        self._hooks = [module.register_forward_pre_hook(_as_hook(wait), prepend=True)]

        # weight_norm and its like compute a weight in a pre-hook, and need their inputs by then.
        hooks = private.forward_pre_hooks.of(module)
        keys = list(hooks)
        torchs = [type(hooks[key]).__module__.startswith("torch.nn.utils.") for key in keys]
        if any(torchs):
            self._hooks.append(module.register_forward_pre_hook(_as_hook(require_weights)))
            for key in keys[torchs.index(True) :]:
                hooks.move_to_end(key)

    def remove(self, module: torch.nn.Module) -> None:
        for hook in self._hooks:
            hook.remove()
        for method in self._methods.values():
            method.remove(module)


def require_guards() -> None:
    """Raises, while nothing has changed, if this torch would make a `Guard` fail or miss a use."""
    require(private.load_from_state_dict, private.apply, private.version)
    private.forward_pre_hooks.of(torch.nn.Module())


def _run(check: Callable[[torch.nn.Module], None], module: torch.nn.Module) -> None:
    """Keeps `torch.compile` from tracing a restore, without the seconds that its import takes."""
    if "torch._dynamo" in sys.modules:
        check = torch.compiler.disable(check)
    check(module)


@functools.cache
def _as_hook(check: Callable[[torch.nn.Module], None]) -> Callable[..., None]:
    return lambda module, _inputs: _run(check, module)
