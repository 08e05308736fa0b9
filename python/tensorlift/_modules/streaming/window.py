"""The streamed weights that are on the device now, and the threads that read ahead.

No device memory is reused by hand: each weight gets its own from torch's allocator, which knows
when the kernels that read the last one have finished, and the engine's copies wait for those too.
"""

import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from ..._base.errors import ArgumentError
from ..._devices.route import Route
from .order import Order

T = TypeVar("T")

# How long an idle reader lasts. To start one holds an operator up; to wake one does not.
_IDLE_SECONDS = 0.2


class Item(Protocol):
    size_bytes: int
    # Its place in the order, which its successor inherits. None for what cannot be foreseen.
    number: int | None
    is_on_host: bool  # It was changed, and is in no checkpoint. So it outlasts the stream.

    def is_wanted(self) -> bool:
        """Whether it is worth reading ahead, and holding."""

    def read(self) -> torch.Tensor: ...


class Window:
    def __init__(
        self, route: Route, capacity_bytes: int, readers: int, on_wait: Callable[[float], None]
    ) -> None:
        self.capacity_bytes, self._on_wait = capacity_bytes, on_wait
        self._route, self._readers = route, readers
        self._order: Order[int] = Order([])
        # Weak, so that a model that is dropped frees the device.
        self._by_number: weakref.WeakValueDictionary[int, Item] = weakref.WeakValueDictionary()
        self._held: weakref.WeakKeyDictionary[Item, torch.Tensor] = weakref.WeakKeyDictionary()
        self._is_closed = False
        self._start_afresh()
        _windows.add(self)

    def _start_afresh(self) -> None:
        self._turn = threading.RLock()  # One operator at a time has the window.
        # Guards all the rest. It is taken directly, since a Ctrl-C can strike inside a Condition.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        # A Ctrl-C may leave this stale, so each operator sets it anew.
        self._in_use: Sequence[Item] = ()
        self._reading: set[Item] = set()  # By the threads.
        self._is_paused = False  # Until the next operator.
        # The idle readers, each of which waits to be given what it takes over from an operator.
        self._idle: list[queue.SimpleQueue[Callable[[], None] | None]] = []

    def expect(self, items: Sequence[Item]) -> None:
        numbered = {item.number: item for item in items if item.number is not None}
        with self._lock:
            self._by_number.update(numbered)
            self._order = Order(list(numbered))

    def resize(self, capacity_bytes: int) -> None:
        """Empties it too."""
        with self._turn, self._lock:
            self.capacity_bytes, self._is_paused = capacity_bytes, True
            self._changed.wait_for(lambda: not self._reading)
            self._held.clear()

    def give_up(self, item: Item) -> None:
        """Its data is the borrower's from now on."""
        with self._lock:
            self._held.pop(item, None)

    def lend(self, loans: Sequence[Any], lent: dict[Any, torch.Tensor], use: Callable[[], T]) -> T:
        with self._turn:
            try:
                with self._lock:
                    self._in_use, self._is_paused = loans, False
                    for item in loans:
                        if item.number is not None:
                            self._by_number[item.number] = item
                            self._order.note(item.number)
                for item in loans:
                    lent[item] = self._fetch(item)
                    if lent[item].is_cuda:  # It may have been allocated for another stream.
                        lent[item].record_stream(torch.cuda.current_stream(self._route.device))
                self._read_ahead()
                return use()
            finally:
                with self._lock:
                    self._in_use = ()
                    for item in loans:
                        lent.pop(item, None)
                        if self._is_closed or not item.is_wanted():
                            self._held.pop(item, None)
                self._read_ahead()

    def close(self) -> None:
        with self._turn:
            self._is_closed = True
            self.resize(self.capacity_bytes)
            with self._lock:
                while self._idle:
                    self._idle.pop().put(None)

    def _fetch(self, item: Item) -> torch.Tensor:
        if (data := self._held.get(item)) is not None:
            return data
        start = time.perf_counter()
        try:
            with self._lock:
                self._changed.wait_for(lambda: item in self._held or self._may_read(item))
                if self._is_closed and not item.is_on_host:
                    raise ArgumentError("this weight's stream is closed; load the model again")
                if item in self._held:
                    return self._held[item]
                self._make_room(item)
            return self._read(item)
        finally:
            self._on_wait(time.perf_counter() - start)

    def _read(self, item: Item) -> torch.Tensor:
        data = item.read()
        with self._lock:
            self._held[item] = data
        return data

    def _next_to_hold(self) -> list[Item]:
        """Those in use, and as many of those to come as fit beside them."""
        chosen = dict.fromkeys(self._in_use)
        room = self.capacity_bytes - sum(item.size_bytes for item in chosen)
        for item in map(self._by_number.get, self._order.forecast()):
            if item is not None and item not in chosen and item.is_wanted():
                if (room := room - item.size_bytes) < 0:
                    break
                chosen[item] = None
        return list(chosen)

    def _may_read(self, item: Item) -> bool:
        """Whether it fits beside the reads under way, which may be for wrong guesses."""
        if not self._reading:
            return True
        if item in self._reading or len(self._reading) >= self._readers:
            return False
        taken = {item, *self._reading, *filter(self._held.__contains__, self._next_to_hold())}
        return sum(each.size_bytes for each in taken) <= self.capacity_bytes

    def _make_room(self, item: Item) -> None:
        held, spared = list(self._held), self._next_to_hold()
        excess = (
            sum(each.size_bytes for each in {item, *held, *self._reading}) - self.capacity_bytes
        )
        for each in held:
            if excess > 0 and each not in spared:
                excess -= each.size_bytes
                del self._held[each]

    def _is_missing(self, item: Item) -> bool:
        return item not in self._held and item not in self._reading

    def _next_to_read(self) -> Item | None:
        # An operator reads what it misses by itself.
        if self._is_closed or self._is_paused or any(map(self._is_missing, self._in_use)):
            return None
        item = next(filter(self._is_missing, self._next_to_hold()), None)
        return item if item is not None and self._may_read(item) else None

    def _read_ahead(self) -> None:
        with self._lock:
            if self._next_to_read() is not None and (take_over := self._route.carry_over()):
                self._start_reader(take_over)

    def _start_reader(self, take_over: Callable[[], None]) -> None:
        if self._idle:
            self._idle.pop().put(take_over)
            return
        thread = threading.Thread(target=self._run, args=[take_over], name="tensorlift-stream")
        with contextlib.suppress(RuntimeError):  # No thread can start, as during the exit.
            thread.start()

    def _run(self, take_over: Callable[[], None] | None) -> None:
        inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        while take_over is not None:
            if self._read_next(take_over, inbox):
                continue
            try:
                take_over = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                    take_over = None if inbox.empty() else inbox.get()

    def _read_next(self, take_over: Callable[[], None], inbox: Any) -> bool:
        """False if there is nothing to read."""
        with self._lock:
            if (item := self._next_to_read()) is None:
                if self._is_closed:
                    inbox.put(None)
                else:
                    self._idle.append(inbox)
                return False
            self._make_room(item)
            self._reading.add(item)
            if self._next_to_read() is not None:
                self._start_reader(take_over)
        try:
            take_over()
            self._read(item)
        except Exception:  # It was a guess. If an operator does need it, that one will raise.
            self._is_paused = True
        finally:
            with self._lock:
                self._reading.remove(item)
                self._changed.notify_all()
        return True


_windows: "weakref.WeakSet[Window]" = weakref.WeakSet()


def _after_fork() -> None:
    for window in _windows:
        window._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
