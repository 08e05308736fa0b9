"""What `safe_open` asks of each framework."""

from collections.abc import Callable
from typing import Any, Protocol

from .._base.progress import ProgressMeter


class Reader(Protocol):
    def read(self, names: list[str], meter: ProgressMeter) -> list[Any]:
        """The tensors, each in memory of its own."""

    def read_one(self, name: str) -> Any:
        """The same for one tensor, at the least cost a call."""

    def for_another_thread(self) -> Callable[[list[str], ProgressMeter], list[Any]] | None:
        """`read` as this thread would do it, or None if it must stay on this thread."""

    def read_part(self, name: str, index: Any) -> Any:
        """`tensor[index]`, in memory of its own."""
