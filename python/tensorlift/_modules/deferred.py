"""tensorlift.deferred."""

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from .construction import Construction


class _Thread(threading.local):
    construction: Construction | None = None


_thread = _Thread()


class _Watch:
    """Tells each thread's construction of its new parameters, while any thread is in a block."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def join(self) -> None:
        with self.lock:
            if self._users == 0:
                self._install()
            self._users += 1

    def leave(self) -> None:
        with self.lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def _install(self) -> None:
        # No torch mode sees a Parameter being made. Its metaclass does, also for a subclass.
        metaclass: type = type(torch.nn.Parameter)
        original = inspect.getattr_static(metaclass, "__call__")

        def make(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            made = original(cls, *args, **kwargs)
            if _thread.construction is not None:
                _thread.construction.note_parameter(made, (args, kwargs))
            return made

        if "__call__" in vars(metaclass):
            self._undo.callback(setattr, metaclass, "__call__", original)
        else:
            self._undo.callback(delattr, metaclass, "__call__")
        metaclass.__call__ = make  # type: ignore[method-assign]
        self._undo.enter_context(register_module_parameter_registration_hook(_on_registration))


def _on_registration(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> None:
    if _thread.construction is not None:
        _thread.construction.defer(parameter)


_watch = _Watch()

if sys.platform != "win32":
    os.register_at_fork(
        before=_watch.lock.acquire,
        after_in_parent=_watch.lock.release,
        after_in_child=_watch.lock.release,
    )


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Builds modules with their parameters on the meta device, ready for `load_into`.

    Buffers and the constructor's other computations stay real, which `torch.device("meta")` would
    not allow. Only what is computed from a new parameter is on the meta device too. It affects the
    calling thread alone, and no parameter that existed before, or that is made from one that did.

    Example:
        >>> with tensorlift.deferred():
        ...     model = torch.nn.BatchNorm1d(4)
        >>> model.weight.device.type, model.running_mean.device.type
        ('meta', 'cpu')
    """
    if _thread.construction is not None:
        yield
        return
    _watch.join()
    try:
        construction = _thread.construction = Construction()
        with construction:
            yield
            construction.defer_the_rest()
    finally:
        _thread.construction = None
        _watch.leave()
