"""Follows the tensors of constructors that run in `deferred`, where meta and real ones meet."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._compat import private
from .._devices.routes import route_for
from .._transfer.tensors import is_plain
from .swap import replace
from .walk import tensors_in

_SET_DATA = vars(torch.Tensor.__base__)["data"].__set__
_IN_PLACE = re.compile(
    r".*[^_]_|__setitem__|__i(add|sub|(mat)?mul|(true|floor)?div|mod|pow|and|x?or|[lr]shift)__"
)
# These take no values from their other tensors, so a real tensor stays real beside a meta one.
_SHAPE_ONLY = {
    *("view_as", "reshape_as", "expand_as", "resize_as_", "is_same_size", "is_set_to"),
    private.can_assign_data.attribute,
}
_MOVES = {"to", "cpu", "cuda"}
_ById = weakref.WeakValueDictionary[int, torch.Tensor]
_SMALL_BYTES = 64 << 10
_FAILURES = (RuntimeError, TypeError, IndexError)


class Construction(TorchFunctionMode):
    """One thread's `deferred` block.

    A real tensor is of one of three sorts. The block's *own* are made from nothing older, so only
    those may lose their data. *Inherited* ones are parameters that existed before, and whatever is
    made from them. Any other, such as a table that the caller passes in, is left as it is, although
    a new parameter that wraps it is deferred.
    """

    def __init__(self) -> None:
        super().__init__()
        self._own = _ById()
        self._new_parameters = _ById()  # Until they are deferred.
        self._inherited = _ById()
        self._kept_until_the_end = _ById()
        self._has_named_device = _ById()
        self._is_paused = False

    def note_parameter(self, parameter: torch.Tensor, arguments: Any) -> None:
        inputs = list(tensors_in(arguments))
        with self._paused():
            if not any(map(self._is_inherited, inputs)):
                self._new_parameters[id(parameter)] = parameter
            self._note([parameter], inputs)

    def defer(self, parameter: torch.Tensor) -> None:
        if self._new_parameters.pop(id(parameter), None) is None:
            return
        with self._paused():
            if torch.nn.parameter.is_lazy(parameter) or not _can_be_meta(parameter):
                return
            # Under `torch.device("meta")` these have values, which a constructor may go on to read.
            has_values = id(parameter) not in self._own or id(parameter) in self._has_named_device
            if has_values and parameter.nbytes <= _SMALL_BYTES:
                self._kept_until_the_end[id(parameter)] = parameter
            else:
                self._drop_data(parameter)

    def defer_the_rest(self) -> None:
        with self._paused():
            for parameter in list(self._kept_until_the_end.values()):
                if _can_be_meta(parameter):
                    self._drop_data(parameter)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        on_meta = sum(tensor.is_meta for tensor in inputs)
        if func == _SET_DATA and len(inputs) == 2:
            return self._set_data(*inputs)
        name = getattr(func, "__name__", "")
        if on_meta and name in _MOVES and inputs[0].is_meta:
            return _move_on_meta(func, args, kwargs)
        if 0 < on_meta < len(inputs) and name not in _SHAPE_ONLY:
            return self._call_mixed(func, name, args, kwargs, inputs[0])
        result = func(*args, **kwargs)
        given = set(map(id, inputs))
        made = [each for each in tensors_in(result) if id(each) not in given]
        self._note(made, inputs)
        if kwargs.get("device") is not None:
            self._has_named_device.update({id(tensor): tensor for tensor in made})
        return result

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _is_inherited(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, torch.nn.Parameter):
            is_new = id(tensor) in self._new_parameters or id(tensor) in self._kept_until_the_end
            return not is_new and not tensor.is_meta
        return id(tensor) in self._inherited

    def _note(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        real = [tensor for tensor in outputs if not tensor.is_meta]
        if not real:
            return
        if any(id(tensor) in self._has_named_device for tensor in inputs):
            self._has_named_device.update({id(tensor): tensor for tensor in real})
        if any(map(self._is_inherited, inputs)):
            self._inherited.update({id(tensor): tensor for tensor in real})
        elif all(tensor.is_meta or id(tensor) in self._own for tensor in inputs):
            self._own.update({id(tensor): tensor for tensor in real})

    def _drop_data(self, tensor: torch.Tensor) -> None:
        """In place, because the constructor may already have it under other names."""
        self._own.pop(id(tensor), None)
        replace(tensor, torch.empty_like(tensor, device="meta"))

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        if tensor.is_meta and self._is_inherited(data):
            replace(tensor, data.detach())  # As if the module had been given that weight itself.
            return
        if tensor.is_meta and _can_be_meta(data):
            data = _on_meta(data)
        elif data.is_meta and id(tensor) in self._own and _can_be_meta(tensor):
            self._drop_data(tensor)
        tensor.data = data
        # Its memory is now that of `data`, which may be older than the block; or the reverse.
        if id(data) not in self._own:
            self._own.pop(id(tensor), None)
        if self._is_inherited(data):
            self._new_parameters.pop(id(tensor), None)
            self._kept_until_the_end.pop(id(tensor), None)

    def _call_mixed(
        self,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        first: torch.Tensor,
    ) -> Any:
        """Runs the call as `torch.device("meta")` would, with all of its tensors on meta."""
        written = list(tensors_in(kwargs.get("out", first if _IN_PLACE.fullmatch(name) else None)))
        real = [tensor for tensor in written if not tensor.is_meta]
        if not all(id(tensor) in self._own and _can_be_meta(tensor) for tensor in real):
            return func(*args, **kwargs)
        try:
            result = func(*_all_on_meta(args), **_all_on_meta(kwargs))
        except _FAILURES:  # It may need the values, as of a mask or of a size.
            return func(*args, **kwargs)
        if not real:
            return result
        # Their values now depend on weights that are yet to be loaded.
        memory = set(map(_memory_of, real))
        for tensor in list(self._own.values()):
            if _can_be_meta(tensor) and _memory_of(tensor) in memory:
                self._drop_data(tensor)
        return func(*_all_on_meta(args), **_all_on_meta(kwargs))


def _move_on_meta(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """There is no data to move, so only a change of dtype is made."""
    try:
        return func(*args, **kwargs)
    except NotImplementedError:
        given = [*args[1:], *kwargs.values()]
        dtypes = [getattr(each, "dtype", each) for each in given]
        return args[0].to(
            next((each for each in dtypes if type(each) is torch.dtype), args[0].dtype)
        )


def _can_be_meta(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and is_plain(tensor)


def _memory_of(tensor: torch.Tensor) -> int:
    has_storage = route_for(tensor.device).has_storage
    return private.storage_id.of(tensor.untyped_storage()) if has_storage else id(tensor)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _all_on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _on_meta(value) if _can_be_meta(value) else value
    if type(value) is dict:
        return {key: _all_on_meta(item) for key, item in value.items()}
    return type(value)(map(_all_on_meta, value)) if type(value) in (list, tuple) else value
