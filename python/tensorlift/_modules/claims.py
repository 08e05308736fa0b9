"""Gives one thread at a time the use of a module, its parts and its tensors.

Modules that have nothing in common never wait for each other. A claim takes all that it needs in
one step, so there is no order of locks to get wrong.
"""

import _thread
import contextlib
import dataclasses
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch

from .._base.interpreter import uninterrupted
from .walk import named_tensors

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Use:
    """One thread's use of a module."""

    members: dict[int, object]  # Its modules and tensors by id, held so that the ids stay theirs.
    thread: int = dataclasses.field(default_factory=threading.get_ident)

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Use":
        members: dict[int, object] = {id(part): part for part in module.modules()}
        members.update({id(tensor): tensor for _, tensor in named_tensors(module)})
        return cls(members)

    def overlaps(self, other: "Use") -> bool:
        return not self.members.keys().isdisjoint(other.members.keys())

    def is_mine(self) -> bool:
        return self.thread == threading.get_ident()


class _WeakSet(Generic[T]):
    """Unlike `weakref.WeakSet`, it forgets without running Python, which would swallow a Ctrl-C."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, item: T) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def discard(self, item: T) -> None:
        self._references.discard(weakref.ref(item))

    def __iter__(self) -> Iterator[T]:
        return (item for each in self._references.copy() if (item := each()) is not None)


class Claim(_thread.RLock):  # type: ignore[misc]
    """The claim lasts while this lock is held. The lock's own `__exit__` ends it, because a Ctrl-C
    can stop one that is written in Python before its first line."""

    use: Use
    is_ready: Callable[[], bool]
    check: Callable[[], None]

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            self.acquire()
            while not self._take():
                pass
            self.check()
            return True
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise

    def _take(self) -> bool:
        """False after a wait for whatever was in the way."""
        with _lock:
            others = (each for each in _claims if not each.use.is_mine())
            other = next((each for each in others if each.use.overlaps(self.use)), None)
            if other is None:
                if self.is_ready():
                    _claims.add(self)
                    return True
                _wait_for_a_block()
                return False
        _wait_for(other)
        return False


# Taken directly: a Ctrl-C in a Condition's `__enter__`, which is Python, would leave it locked.
_lock = threading.RLock()
_block_closed = threading.Condition(_lock)
_claims = _WeakSet[Claim]()  # Those of two threads never overlap.
_blocks = _WeakSet[Use]()  # Open `on_device` blocks, which may.


def claimed(
    use: Use, is_ready: Callable[[], bool] = lambda: True, check: Callable[[], None] = lambda: None
) -> Claim:
    """A context manager. It waits until no other thread has claimed any member, and `is_ready`,
    which may depend on the open blocks. Then it runs `check`."""
    claim = Claim()
    claim.use, claim.is_ready, claim.check = Use(use.members), is_ready, check
    return claim


def _wait_for(claim: Claim) -> None:
    try:
        claim.acquire()
        _claims.discard(claim)
    finally:
        try:  # noqa: SIM105 - `suppress` is Python, which a Ctrl-C could stop first.
            claim.release()
        except RuntimeError:  # The wait was interrupted.
            pass


def _wait_for_a_block() -> None:
    _block_closed.wait(1)  # A block whose end a Ctrl-C cut short goes without notice.


def is_claimed_twice(use: Use) -> bool:
    """Whether this call was made from inside another, by a callback or a hook."""
    mine = [each for each in _claims if each._is_owned()]  # type: ignore[attr-defined]
    return sum(each.use.overlaps(use) for each in mine) > 1


def open_block(use: Use) -> None:
    _blocks.add(use)


def close_block(use: Use) -> None:
    with _lock:
        _blocks.discard(use)
        _block_closed.notify_all()


def blocks_over(use: Use) -> list[Use]:
    return [block for block in _blocks if block.overlaps(use)]


def is_in_a_block() -> bool:
    return any(block.is_mine() for block in _blocks)


@contextlib.contextmanager
def in_one_step() -> Iterator[None]:
    """Neither a signal's handler nor a forked child sees the block half done."""
    with uninterrupted(), _lock:
        yield


def _forget_other_threads() -> None:
    global _lock, _block_closed
    _lock = threading.RLock()
    _block_closed = threading.Condition(_lock)
    for claim in _claims:
        if not claim.use.is_mine():
            _claims.discard(claim)
    for block in _blocks:
        if not block.is_mine():
            _blocks.discard(block)


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_forget_other_threads,
    )
