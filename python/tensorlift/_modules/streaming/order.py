"""Guesses which weights come next, from those that came next before."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Order(Generic[T]):
    def __init__(self, first_guess: Sequence[T]) -> None:
        self._after_one: dict[T | None, T] = dict(
            zip(first_guess, [*first_guess[1:], *first_guess[:1]], strict=True)
        )
        # This tells apart the places of a weight that is used twice in a pass.
        self._after_two: dict[tuple[T | None, T | None], T] = {}
        self._latest: tuple[T | None, T | None] = None, None

    def note(self, used: T) -> None:
        self._after_two[self._latest] = self._after_one[self._latest[1]] = used
        self._latest = self._latest[1], used

    def forecast(self) -> Iterator[T]:
        """Goes on past the end of a pass, until it would repeat itself."""
        latest, seen = self._latest, set()
        while latest not in seen:
            seen.add(latest)
            guess = self._after_two.get(latest, self._after_one.get(latest[1]))
            if guess is None:
                return
            yield guess
            latest = latest[1], guess
