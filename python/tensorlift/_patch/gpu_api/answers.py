"""A device that is not CUDA is shown to a program as its one CUDA GPU.

torch itself must hear the truth, or it would go on to call the CUDA driver.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

from .. import state
from ..callers import is_called_by_program
from ..edits import Edits

Answer: TypeAlias = Callable[..., Any]  # Takes the chosen device, then the call's own arguments.


def shown_as_cuda() -> torch.device | None:
    """The chosen device, if the present call is to be answered for it."""
    device = state.options.device
    is_shown = device is not None and device.type != "cuda" and is_called_by_program()
    return device if is_shown else None


def own(device: torch.device, name: str) -> Any:
    """The function or class of that name in the device's own module, or None."""
    return None if device.type == "cpu" else getattr(getattr(torch, device.type, None), name, None)


def always(value: Any) -> Answer:
    return lambda *_, **__: value


def install_answers(
    edits: Edits,
    modules: Iterable[Any],
    answers: Mapping[str, Answer],
    answered: Callable[[], torch.device | None] = shown_as_cuda,
) -> None:
    """In each of the modules that has the name, in this release of torch."""

    def call(answer: Answer, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        device = answered()
        return original(*args, **kwargs) if device is None else answer(device, *args, **kwargs)

    for module in modules:
        for name in answers.keys() & vars(module).keys():
            edits.wrap(module, name, functools.partial(call, answers[name]))


def replace_class(
    edits: Edits, module: Any, name: str, make: Callable[..., Any], also: tuple[type, ...] = ()
) -> None:
    """Makes `module.name(...)` call `make(original, ...)`. The name still serves as a base class,
    and in `isinstance`, which then takes the classes of `also` too."""
    original = getattr(module, name)

    class PassesFor(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is stand_in:
                return make(original, *args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            if cls is stand_in:
                return isinstance(value, (original, *also))
            return bool(super().__instancecheck__(value))

        def __subclasscheck__(cls, other: type) -> bool:
            if cls is stand_in:
                # Not `issubclass`: an abstract class would ask its subclasses, and this is one.
                return type.__subclasscheck__(original, other)
            return bool(super().__subclasscheck__(other))

        def __eq__(cls, other: object) -> bool:
            return cls is other or (cls is stand_in and other is original)

        def __hash__(cls) -> int:
            return hash(original) if cls is stand_in else id(cls)

    members = {"__module__": module.__name__, "__doc__": original.__doc__, "__slots__": ()}
    stand_in = PassesFor(name, (original,), members)
    edits.keep_scriptable(original, stand_in)
    edits.set(module, name, stand_in)
