"""`safe_open.prefetch`: reads tensors in the background, and hands each out once."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

from .. import _native
from .._base.background import Background
from .._base.errors import ArgumentError, tensor_label
from .._base.progress import ProgressMeter
from .reader import Reader

Plan = Mapping[str, slice | None]


def checked_plan(
    subject: str, plan: Plan | None, tensors: Mapping[str, _native.TensorInfo]
) -> dict[str, slice | None]:
    """In the file's order."""
    if plan is None:
        return dict.fromkeys(tensors)
    if not isinstance(plan, Mapping):
        raise TypeError(f"a plan is a dict from names to slices or None, not {plan!r}")
    if not plan:
        raise ArgumentError(f"{subject}: the plan is empty; None loads every tensor")
    for name, rows in plan.items():
        if name not in tensors:
            raise ArgumentError(f"{subject}: no tensor is named {_native.quote(str(name))}")
        if rows is not None and (fault := _fault_of(rows, tensors[name].shape)):
            raise ArgumentError(f"{subject}: the plan for {tensor_label(name)} {fault}")
    return {name: plan[name] for name in tensors if name in plan}


def _fault_of(rows: object, shape: Sequence[int] | None) -> str | None:
    if not isinstance(rows, slice):
        return f"is a slice or None, not {type(rows).__name__}"
    if not shape:
        return "is a slice, but it has no rows"
    if rows.indices(shape[0])[2] != 1:
        return "has a step other than 1"
    if any(end is not None and abs(end) > shape[0] for end in (rows.start, rows.stop)):
        return f"goes beyond its {shape[0]} rows"
    return None


class _Work:
    """What the thread shares with the loader, which it must not keep alive."""

    def __init__(
        self, reader: Reader, plan: dict[str, slice | None], batches: list[list[str]]
    ) -> None:
        self._reader: Reader | None = reader
        self._plan, self._unclaimed = plan, dict.fromkeys(plan, True)
        self._ready: dict[str, Any] = {}
        self._batches = [(threading.Lock(), names) for names in batches]
        self._locks = {name: lock for lock, names in self._batches for name in names}
        self._process = os.getpid()
        read = reader.for_another_thread()
        self._thread = read and Background("tensorlift-prefetch", lambda: self._run(read))

    def _run(self, read: Callable[[list[str], ProgressMeter], list[Any]]) -> None:
        # If a read fails here, whoever wants that tensor reads it again, and gets the error.
        with contextlib.suppress(Exception):
            for lock, names in self._batches:
                with lock:
                    reader = self._check_wanted()
                    own = [name for name in names if self._unclaimed.pop(name, False)]
                    whole = [name for name in own if self._plan[name] is None]
                    values = read(whole, ProgressMeter(self._check_wanted))
                    self._ready.update(zip(whole, values, strict=True))
                    del values
                    for name in own:
                        if self._plan[name] is not None:
                            self._ready[name] = reader.read_part(name, self._plan[name])
        if self._reader is None:
            self._ready.clear()

    def _check_wanted(self, *_progress: int) -> Any:
        reader = self._reader
        if reader is None or not threading.main_thread().is_alive():
            raise CancelledError
        return reader

    def get(self, name: str) -> Any:
        """None once it is stopped."""
        if not self._unclaimed.pop(name, False) and self._process == os.getpid():
            with self._locks[name]:
                pass
        value, reader, rows = self._ready.pop(name, None), self._reader, self._plan[name]
        if value is not None or reader is None:
            return value
        return reader.read_one(name) if rows is None else reader.read_part(name, rows)

    def stop(self) -> None:
        self._reader = None
        self._ready.clear()

    def wait(self) -> None:
        if self._thread is not None and self._process == os.getpid():
            self._thread.wait()


class PrefetchLoader:
    """What `safe_open.prefetch` returns. Threads may share it, and it outlives its file."""

    def __init__(
        self,
        subject: str,
        reader: Reader,
        plan: dict[str, slice | None],
        batches: list[list[str]],
        as_error: Callable[[Exception], Exception],
    ) -> None:
        self._subject, self._as_error = subject, as_error
        self._names, self._untaken = dict.fromkeys(plan), dict.fromkeys(plan, True)
        self._work = _Work(reader, plan, batches)
        self._stop = weakref.finalize(self, self._work.stop)

    def names(self) -> list[str]:
        """Those of the plan, in the file's order."""
        return list(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def take(self, name: str) -> Any:
        """Gives that tensor, once. It waits for it, or reads it out of turn."""
        if (value := self._take(name)) is None:
            fault = "has been taken already" if name in self._names else "is not in the plan"
            raise self._error(f"{tensor_label(str(name))} {fault}")
        return value

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Yields `(name, tensor)` for those that have not been taken."""
        pairs = ((name, self._take(name)) for name in self._names)
        return filter(lambda pair: pair[1] is not None, pairs)

    def close(self) -> None:
        """Stops reading, and frees the tensors that have not been taken."""
        self._stop()
        self._work.wait()

    def __enter__(self) -> "PrefetchLoader":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _take(self, name: str) -> Any:
        if self._stop.alive and not self._untaken.pop(name, False):
            return None
        try:
            value = self._work.get(name) if self._stop.alive else None
        except BaseException:
            self._untaken[name] = True
            raise
        if value is None:
            raise self._error("the prefetch is closed")
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.is_cuda:  # Another stream allocated it.
            value.record_stream(torch.cuda.current_stream(value.device))
        return value

    def _error(self, text: str) -> Exception:
        return self._as_error(ArgumentError(f"{self._subject}: {text}"))
