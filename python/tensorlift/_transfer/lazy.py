"""A tensor that has its shape, dtype and device, but whose data comes when an operator needs it.

Views and casts of one are lazy too.
"""

import copy
import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _native
from .._base.errors import UnsupportedError
from .._compat import private
from .._devices.routes import route_for
from .recipes import Cell, Held, Lent, Recipe, Step, cast_of, with_loans
from .rows import by_rows, look_up, multiply_by_groups
from .tensors import copy_in_pieces, is_plain, swap_data
from .writes import overwrite, write

_aten = torch.ops.aten
_MOST_SHOWN = 1000  # Values in a repr, as for torch. A debugger must not read whole weights.


class _Facts(NamedTuple):
    """What an operator does with its arguments."""

    written: list[tuple[int, str]]  # Positions and names.
    is_view: bool  # Or, if it is composite, may be.
    needs_only_shape: bool
    is_grouped: bool  # A product with one matrix for each group of rows.


@functools.cache
def _facts_of(operator: Any) -> _Facts:
    schema = private.operator_schema.of(operator)
    aliases = [(at, each) for at, each in enumerate(schema.arguments) if each.alias_info]
    written = [(at, each.name) for at, each in aliases if each.alias_info.is_write]
    if "batch_norm" in schema.name and "backward" not in schema.name:  # Its schema does not say so.
        named = enumerate(each.name for each in schema.arguments)
        written += [(at, name) for at, name in named if name.startswith("running_")]
    is_like = schema.name.startswith("aten::new_") or schema.name.endswith("_like")
    is_grouped = schema.name == "aten::_grouped_mm"
    return _Facts(written, bool(aliases) and not written, is_like and not aliases, is_grouped)


class Lazy(torch.Tensor):
    recipe: Recipe
    is_detached = False  # As a state dict's entries are, and a module's own tensors are not.

    # Off, as for a parameter: torch's fast paths refuse any class that has it.
    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """accelerate makes a new parameter by calling the class of the old one."""
        return torch.nn.Parameter(data, requires_grad)

    @staticmethod
    def of(recipe: Recipe, device: torch.device) -> "Lazy":
        twin = recipe.twin
        lazy: Lazy = private.make_wrapper(
            Lazy, twin.shape, twin.stride(), twin.storage_offset(), dtype=twin.dtype, device=device
        )
        lazy.recipe = recipe
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # torch.compile would trace this package too. To keep it out costs seconds of imports.
        if _dispatchers[-1] is _dispatch and "torch._dynamo" in sys.modules:
            _dispatchers.append(torch.compiler.disable(_dispatch))
        try:
            return _dispatchers[-1](func, args, kwargs or {})
        except BaseException as error:
            # Ctrl-C can leave an `inference_mode` open in a frame. When that is freed, it gives the
            # thread back the state that it has now, in which autograd is off.
            traceback.clear_frames(error.__traceback__)
            raise

    def keep_data(self) -> torch.Tensor:
        """Its data as an ordinary tensor, which it keeps for good."""
        self.recipe.cell.keep()
        return self.recipe.now().make({})

    def on_host(self) -> torch.Tensor:
        """An ordinary copy on the CPU."""
        values = self.recipe.now().copy_to_host()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    # These reach the memory without an operator.

    def data_ptr(self) -> int:
        return self.keep_data().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.keep_data().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self._real_with_flag().numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._real_with_flag().__dlpack__(*args, **kwargs)

    def _real_with_flag(self) -> torch.Tensor:
        return self.keep_data().detach().requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return self.recipe.now().on_host().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A module's own go back to the device, where the rest of it will be."""
        values = self.on_host()
        if self.is_cpu or private.rebuild_on_device.find() is None:
            return values.__reduce_ex__(protocol)
        if isinstance(values, torch.nn.Parameter):
            rebuild, (data, *rest) = values.__reduce_ex__(protocol)
            return rebuild, (_OnDevice(data, self.device), *rest)
        is_own = not (self.is_detached or self.recipe.steps or self.requires_grad)
        return (_OnDevice(values, self.device) if is_own else values).__reduce_ex__(protocol)

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else repr(self)

    def __copy__(self) -> torch.Tensor:
        twin = Lazy.of(self.recipe, self.device).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        values = self.recipe.now()
        if values.source.root is None:
            twin = values.make({}).clone()
        else:
            clone = cast_of(values, Step(_aten.clone.default, (), {}), self.recipe.twin.clone())
            twin = Lazy.of(Recipe.of(clone, self.recipe.cell.spills), self.device)
        twin.requires_grad_(self.requires_grad)
        state = {key: value for key, value in vars(self).items() if key != "recipe"}
        vars(twin).update(copy.deepcopy(state, memo))
        twin.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.numel() <= _MOST_SHOWN:
            return repr(self.detach().clone())
        return f"<streamed tensor: {list(self.shape)}, {self.dtype}, on {self.device}>"


class _OnDevice:
    """Is pickled as the CPU's tensor, and unpickled as the device's."""

    def __init__(self, values: torch.Tensor, device: torch.device) -> None:
        self._arguments = values, values.dtype, str(device), False

    def __reduce__(self) -> tuple[Any, ...]:
        return private.rebuild_on_device.get(), self._arguments


def become(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """As `tensor.data = data`, where either of them is lazy."""
    if not isinstance(data, torch.Tensor):
        raise TypeError(f"data must be a tensor, not {type(data).__name__}")
    if data is tensor:
        return
    is_parameter, recipe = isinstance(tensor, torch.nn.Parameter), vars(tensor).get("recipe")
    grad = tensor.grad if tensor.is_leaf else None
    with torch.inference_mode(False):
        if data.is_inference():  # A parameter must outlast that mode.
            data = Lazy.of(data.recipe, data.device) if isinstance(data, Lazy) else data.clone()
        was_lazy = isinstance(tensor, Lazy)
        if isinstance(data, Lazy):  # First, since another thread may be using the tensor.
            _dress(tensor, data.recipe, is_parameter)
            data.recipe.cell.spills |= is_parameter and data.recipe.cell.is_streamed
        old = swap_data(tensor, data)
    _dress(old, recipe if was_lazy else None, is_parameter=False)
    if not isinstance(data, Lazy):
        _dress(tensor, None, is_parameter)
    if grad is not None and (grad.shape, grad.dtype, grad.device) == (
        data.shape,
        data.dtype,
        data.device,
    ):
        tensor.grad = grad


def _dress(tensor: torch.Tensor, recipe: Recipe | None, is_parameter: bool) -> None:
    """Gives it the class that its insides need."""
    if recipe is None:
        vars(tensor).pop("recipe", None)
        vars(tensor).pop(private.is_parameter.attribute, None)
        tensor.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor
    else:
        vars(tensor)["recipe"] = recipe
        private.is_parameter.set(tensor, is_parameter)
        tensor.__class__ = Lazy


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    facts = _facts_of(func)
    # In inference mode torch leaves these whole. Only their parts tell a view from a copy.
    if facts.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if args and isinstance(args[0], Lazy):
        result = _without_data(func, facts, args[0], args[1:], kwargs)
        if result is not NotImplemented:
            return result
    if facts.is_grouped and len(args) == 3 and not kwargs and isinstance(args[1], Lazy):
        result = multiply_by_groups(func, args[0], args[1].recipe.now(), args[2])
        if result is not NotImplemented:
            return result
    if func is _aten.copy_.default and _copy_on_host(*args[:2]):
        return args[0]
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in facts.written]
    return _run(func, args, kwargs, [lazy.recipe.cell for lazy in _lazy_in(written)])


def _copy_on_host(to: torch.Tensor, source: object) -> bool:
    """As `load_state_dict` needs. False if the copy takes the window."""
    if isinstance(source, Lazy):
        values = source.recipe.now()
        to_host = to.recipe.cell.is_streamed if isinstance(to, Lazy) else to.is_cpu
        is_whole = values.source.root is not None and not values.steps
        if not (values.source.is_on_host or (is_whole and to_host)):
            return False
        source = values.on_host()
    if not (isinstance(source, torch.Tensor) and source.is_cpu and is_plain(source)):
        return False
    if isinstance(to, Lazy):
        return overwrite(to.recipe, source)
    if to.is_cpu:
        _aten.copy_.default(to, source)
    elif to.shape == source.shape and is_plain(to) and route_for(to.device).copies_pieces:
        copy_in_pieces(to, source, _native.DEFAULT_HOST_BUDGET)
    else:
        return False
    return True


_dispatchers: list[Callable[..., Any]] = [_dispatch]  # The last is in use.


def _without_data(
    operator: Any, facts: _Facts, lazy: Lazy, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The result, if less than the whole of `lazy` gives it. Otherwise NotImplemented."""
    recipe = lazy.recipe
    if operator is _aten.detach_.default:
        return lazy
    if operator is _aten.set_.source_Tensor and _is_alike(lazy, args[0]):  # Parametrizations do it.
        given = args[0]
        held = Recipe(Cell(Held(given.detach())), (), recipe.twin)
        lazy.recipe = given.recipe if isinstance(given, Lazy) else held
        return lazy
    if torch.Tag.inplace_view in operator.tags:
        raise UnsupportedError(
            f"{operator} cannot change a streamed weight's shape or memory; assign to its `.data`"
        )
    if operator is _aten.embedding.default:  # The other arguments concern only the gradient.
        return look_up(recipe.now(), args[0], operator)
    if operator is _aten.index_select.default and args[0] == 0:
        return look_up(recipe.now(), args[1], lambda rows, at: operator(rows, 0, at))
    if operator is _aten.index.Tensor and len(args[0]) == 1:
        return look_up(recipe.now(), args[0][0], lambda rows, at: operator(rows, [at]))
    if any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values())):
        return NotImplemented
    if facts.needs_only_shape:
        return operator(
            recipe.twin, *args, **{**kwargs, "device": kwargs.get("device") or lazy.device}
        )
    if facts.is_view:
        with torch.inference_mode(lazy.is_inference()):  # As torch's own views are.
            return _views(lazy, Step(operator, args, kwargs))
    values = recipe.now()
    is_copy = operator is private.copy_operator.get().default and values.source.root is not None
    if is_copy and kwargs.get("device") in (None, lazy.device) and not kwargs.get("pin_memory"):
        step = Step(operator, args, {key: kwargs[key] for key in kwargs.keys() - {"device"}})
        return Lazy.of(Recipe.of(cast_of(values, step, step.apply(recipe.twin))), lazy.device)
    return NotImplemented


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.stride(), a.dtype, a.device) == (b.shape, b.stride(), b.dtype, b.device)


def _views(lazy: Lazy, step: Step) -> Any:
    cell, steps, twin = lazy.recipe
    if step.operator in (_aten.detach.default, _aten.alias.default):
        alias = Lazy.of(lazy.recipe, lazy.device)
        alias.is_detached = True
        return alias
    twins = step.apply(twin)
    if isinstance(twins, torch.Tensor):
        if twins.is_conj() or twins.is_neg():  # A wrapper has no such flags.
            return step.apply(lazy.keep_data())
        return Lazy.of(Recipe(cell, (*steps, step), twins), lazy.device)
    return [
        Lazy.of(Recipe(cell, (*steps, step._replace(position=at)), each), lazy.device)
        for at, each in enumerate(twins)
    ]


def _lazy_in(values: Any) -> list[Lazy]:
    items = (
        item for each in values for item in (each if isinstance(each, list | tuple) else [each])
    )
    return [item for item in items if isinstance(item, Lazy)]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(change, value)) if type(value) in (list, tuple) else value
    return change(value)


def _run(operator: Any, args: Any, kwargs: dict[str, Any], written: list[Cell]) -> Any:
    lazies = {id(each): each for each in _lazy_in([*args, *kwargs.values()])}
    plans = {
        key: by_rows(each.recipe.now())
        for key, each in lazies.items()
        if each.recipe.cell not in written
    }

    def call(lent: Lent) -> Any:
        real = {key: plans.get(key, each.recipe.now()).make(lent) for key, each in lazies.items()}
        back = {id(value): lazies[key] for key, value in real.items()}

        def made(value: Any) -> Any:
            return _mapped(value, lambda each: real.get(id(each), each))

        try:
            result = operator(*map(made, args), **{key: made(each) for key, each in kwargs.items()})
            return _mapped(result, lambda each: back.get(id(each), each))
        finally:
            real.clear()  # A traceback would hold them.

    loans = [plan.loan() for plan in plans.values()]
    return write(written, loans, call) if written else with_loans(loans, call)
