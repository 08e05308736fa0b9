"""How to get the values of a lazy tensor: a source, and the views that were taken of it."""

import abc
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

T = TypeVar("T")


class Loan(Hashable, Protocol):
    """Data that is on the device only while an operator needs it."""

    @property
    def lender(self) -> "Lender": ...


Lent: TypeAlias = dict[Loan, torch.Tensor]


class Lender(Protocol):
    def lend(self, loans: Sequence[Any], lent: Lent, use: Callable[[], T]) -> T:
        """Calls `use` while `lent` has the data of these loans."""


class Source(abc.ABC):
    def __init__(self) -> None:
        self.kept: torch.Tensor | None = None  # Once it has these, they are its values for good.
        self.copies: weakref.WeakSet[Source] = weakref.WeakSet()

    @abc.abstractmethod
    def loan(self) -> Loan | None:
        """What `make` needs."""

    @abc.abstractmethod
    def make(self, lent: Lent) -> torch.Tensor: ...

    @abc.abstractmethod
    def make_on_host(self) -> torch.Tensor:
        """A CPU copy that takes little RAM."""

    def row_count(self) -> int:
        """Zero unless it has `rows` to give."""
        return 0

    def rows(self, runs: Sequence[range]) -> Loan | None:
        """Just these rows, end to end. None where the whole is as cheap."""
        return None

    def keep(self) -> None:
        """For one that is about to be written to, or whose address is given away."""
        for copy in list(self.copies):  # They are of the values that it has now.
            copy.keep()
        if self.kept is None:
            with_loans([self.loan()], self._adopt)

    def _adopt(self, lent: Lent) -> None:
        if self.kept is None:  # Another thread may have come first.
            self.kept = self.make(lent)


class Step(NamedTuple):
    """An operator whose first argument is the tensor."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int | None = None  # In its result, if that is a list.

    def apply(self, tensor: torch.Tensor) -> Any:
        result = self.operator(tensor, *self.args, **self.kwargs)
        return result if self.position is None else result[self.position]


class Recipe(NamedTuple):
    source: Source
    steps: tuple[Step, ...]
    twin: torch.Tensor  # On the meta device, with the same dtype and geometry.

    def loan(self) -> Loan | None:
        return self.source.loan() if self.source.kept is None else None

    def make(self, lent: Lent) -> torch.Tensor:
        kept = self.source.kept
        return self.view_of(self.source.make(lent) if kept is None else kept)

    def make_on_host(self) -> torch.Tensor:
        if self.source.kept is not None:
            return self.make({}).cpu()
        return self.view_of(self.source.make_on_host())

    def view_of(self, whole: torch.Tensor) -> torch.Tensor:
        for step in self.steps:
            whole = step.apply(whole)
        return whole


class Cast(Source):
    """A copy in another dtype. Autocast and autograd hold such copies of every weight."""

    def __init__(self, original: Recipe, step: Step) -> None:
        super().__init__()
        self._original, self._step = original, step
        original.source.copies.add(self)

    def loan(self) -> Loan | None:
        return self._original.loan()

    def make(self, lent: Lent) -> torch.Tensor:
        with torch.inference_mode(False):  # It may be kept, and written to in any mode.
            result: torch.Tensor = self._step.apply(self._original.make(lent))
        return result

    def make_on_host(self) -> torch.Tensor:
        result: torch.Tensor = self._step.apply(self._original.make_on_host())
        return result


class Given(Source):
    """An ordinary tensor that a lazy one was set to."""

    def __init__(self, data: torch.Tensor) -> None:
        super().__init__()
        self._data = self.kept = data.detach()

    def loan(self) -> None:
        return None

    def make(self, lent: Lent) -> torch.Tensor:
        return self._data

    def make_on_host(self) -> torch.Tensor:
        return self._data.cpu()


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
