"""How to get the values of a lazy tensor: a source, and the views that were taken of it.

A source's values never change. A lazy tensor and its views share a cell, and a write gives that
cell another source. So whatever was computed lazily from the old one stays right.
"""

import abc
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

from .._devices.memory import lasting_scratch_like

T = TypeVar("T")

_MOST_CASTS = 8


class Loan(Hashable, Protocol):
    """Data that is on the device only while an operator needs it."""

    @property
    def lender(self) -> "Lender": ...


Lent: TypeAlias = dict[Loan, torch.Tensor]


class Lender(Protocol):
    def lend(self, loans: Sequence[Any], lent: Lent, use: Callable[[], T]) -> T:
        """Calls `use` while `lent` has the data of these loans."""


class Source(abc.ABC):
    twin: torch.Tensor  # On the meta device, with the same dtype and geometry.
    is_on_host = False  # Whether `on_host` reads nothing.

    @abc.abstractmethod
    def loan(self) -> Loan | None:
        """What `make` and `take` need."""

    @abc.abstractmethod
    def make(self, lent: Lent) -> torch.Tensor: ...

    def take(self, lent: Lent) -> torch.Tensor:
        """As `make`, for a caller that keeps the result, and may write to it."""
        return self.make(lent)

    @abc.abstractmethod
    def on_host(self) -> torch.Tensor:
        """The values on the CPU, in little RAM. They must only be read."""

    def copy_to_host(self) -> torch.Tensor:
        """The same, for a caller that may write to them."""
        return self.on_host()

    def row_count(self) -> int:
        """Zero unless it has `rows` to give."""
        return 0

    def rows(self, runs: Sequence[range]) -> Loan | None:
        """Just these rows, end to end. None where the whole is as cheap."""
        return None

    @property
    def root(self) -> "Root | None":
        """None if its values stay on the device."""
        return None


class Root(Source):
    """A source that reads its values from outside the device."""

    @property
    def root(self) -> "Root":
        return self

    @abc.abstractmethod
    def sibling(self, values: torch.Tensor, twin: torch.Tensor, replaces: bool) -> Source:
        """One that is streamed as this is, from a copy of those values, cast and broadcast."""

    @abc.abstractmethod
    def warn_of_staying(self) -> None: ...


class Held(Source):
    """Values that stay on the device. They alone are written in place."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data = data

    def loan(self) -> None:
        return None

    def make(self, lent: Lent) -> torch.Tensor:
        return self.data

    def on_host(self) -> torch.Tensor:
        return self.data.to("cpu", copy=True)


@dataclasses.dataclass(eq=False)
class Cell:
    source: Source
    # Whether it leaves the device again after a write. That costs a copy, which a passing result
    # is not worth, nor a buffer that every pass writes to.
    spills: bool = False
    lock: Any = dataclasses.field(default_factory=threading.RLock)  # Of those who change `source`.

    @property
    def is_streamed(self) -> bool:
        return self.source.root is not None

    def keep(self, warns: bool = True) -> None:
        """Brings its values to the device for good."""
        with self.lock:
            source, self.spills = self.source, False
            if source.root is not None:
                if warns and source is source.root:
                    source.root.warn_of_staying()
                with_loans([source.loan()], self.hold)

    def hold(self, lent: Lent) -> None:
        self.source = Held(self.source.take(lent))


class Step(NamedTuple):
    """An operator whose first argument is the tensor."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int | None = None  # In its result, if that is a list.

    def apply(self, tensor: torch.Tensor) -> Any:
        result = self.operator(tensor, *self.args, **self.kwargs)
        return result if self.position is None else result[self.position]


class Values(NamedTuple):
    """What a lazy tensor has at one moment."""

    source: Source
    steps: tuple[Step, ...]

    def loan(self) -> Loan | None:
        return self.source.loan()

    def make(self, lent: Lent) -> torch.Tensor:
        return self.view_of(self.source.make(lent))

    def on_host(self) -> torch.Tensor:
        """They must only be read."""
        if isinstance(self.source, Held):  # Not every device copies a view as it lies.
            return self.make({}).to("cpu", copy=True)
        return self.view_of(self.source.on_host())

    def copy_to_host(self) -> torch.Tensor:
        if isinstance(self.source, Held):
            return self.on_host()
        return self.view_of(self.source.copy_to_host())

    def view_of(self, whole: torch.Tensor) -> torch.Tensor:
        for step in self.steps:
            whole = step.apply(whole)
        return whole


class Recipe(NamedTuple):
    cell: Cell
    steps: tuple[Step, ...]
    twin: torch.Tensor

    @classmethod
    def of(cls, source: Source, spills: bool = False) -> "Recipe":
        return cls(Cell(source, spills), (), source.twin)

    def now(self) -> Values:
        return Values(self.cell.source, self.steps)


class Cast(Source):
    """A copy, as in another dtype. Autocast and autograd hold such copies of every weight."""

    def __init__(self, original: Values, step: Step, twin: torch.Tensor) -> None:
        self.original, self._step, self.twin = original, step, twin
        self.depth: int = original.source.depth + 1 if isinstance(original.source, Cast) else 1

    @property
    def root(self) -> Root | None:
        return self.original.source.root

    def loan(self) -> Loan | None:
        return self.original.loan()

    def make(self, lent: Lent) -> torch.Tensor:
        is_same = self._step.operator is torch.ops.aten.clone.default and not self.original.steps
        return self.original.make(lent) if is_same else self.take(lent)

    def take(self, lent: Lent) -> torch.Tensor:
        with torch.inference_mode(False):  # It may be kept, and written to in any mode.
            result: torch.Tensor = self._step.apply(self.original.make(lent))
        return result

    def on_host(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return lasting_scratch_like(self.twin).copy_(self.original.on_host())


def cast_of(original: Values, step: Step, twin: torch.Tensor) -> Source:
    """Each use makes all of a chain of casts, so a long one is worked out once and for all."""
    cast = Cast(original, step, twin)
    if cast.depth < _MOST_CASTS or cast.root is None or not twin.is_contiguous():
        return cast
    return cast.root.sibling(cast.on_host(), twin, replaces=False)


def with_loans(loans: Sequence[Loan | None], use: Callable[[Lent], T]) -> T:
    """Lenders are entered in one order, so that no two threads wait for each other."""
    wanted = [loan for loan in dict.fromkeys(loans) if loan is not None]
    lenders = sorted({id(loan.lender): loan.lender for loan in wanted}.items())
    lent: Lent = {}
    run = functools.partial(use, lent)
    for _, lender in lenders:
        own = [loan for loan in wanted if loan.lender is lender]
        run = functools.partial(lender.lend, own, lent, run)
    return run()
