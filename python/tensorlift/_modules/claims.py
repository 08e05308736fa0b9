"""Gives one thread at a time the use of a module, its parts and its tensors.

Modules that have nothing in common never wait for each other. A claim takes all that it needs in
one step, so there is no order of locks to get wrong.
"""

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Iterator

import torch

from .._base.interpreter import uninterrupted
from .walk import named_tensors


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


_changed = threading.Condition(threading.RLock())
_claims: set[Use] = set()  # Calls that read or change tensors. Those of two threads never overlap.
_blocks: set[Use] = set()  # Open `on_device` blocks, which may.


@contextlib.contextmanager
def claimed(use: Use, is_ready: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Waits until no other thread has claimed any member, and `is_ready`."""
    claim = Use(use.members)

    def is_free() -> bool:
        return (
            all(each.is_mine() or not each.overlaps(claim) for each in _claims.copy())
            and is_ready()
        )

    try:
        with _changed:
            _changed.wait_for(is_free)
            _claims.add(claim)
        yield
    finally:
        _claims.discard(claim)  # First, because a Ctrl-C can end the wait for the lock.
        with _changed:
            _changed.notify_all()


def is_claimed_twice(use: Use) -> bool:
    """Whether this call was made from inside another, by a callback or a hook."""
    with _changed:
        return sum(each.is_mine() and each.overlaps(use) for each in _claims.copy()) > 1


def open_block(use: Use) -> None:
    with _changed:
        _blocks.add(use)


def close_block(use: Use) -> None:
    _blocks.discard(use)
    with _changed:
        _changed.notify_all()


def blocks_over(use: Use) -> list[Use]:
    return [block for block in _blocks.copy() if block.overlaps(use)]


def is_in_a_block() -> bool:
    return any(block.is_mine() for block in _blocks.copy())


@contextlib.contextmanager
def in_one_step() -> Iterator[None]:
    """Neither a signal's handler nor a forked child sees the block half done."""
    with uninterrupted(), _changed:
        yield


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition(threading.RLock())
    for uses in (_claims, _blocks):
        uses -= {use for use in uses if not use.is_mine()}


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _changed.acquire(),
        after_in_parent=lambda: _changed.release(),
        after_in_child=_forget_other_threads,
    )
