"""Runs one piece of work on a thread of its own."""

import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """Unlike an executor, it still works after the main thread has ended. Its thread is a daemon if
    the one that starts it is, so the process waits for it only if it waits for that one."""

    def __init__(self, name: str, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._values: list[T] = []
        self._error: BaseException | None = None
        # A bare lock, because a Ctrl-C can leave `join` or an Event in a wrong state.
        self._running = threading.Lock()
        self._running.acquire()
        self._thread = threading.Thread(target=self._main, name=name)
        try:
            self._thread.start()
        except RuntimeError:  # No thread can be had, so `wait` does the work.
            self._running.release()

    def _main(self) -> None:
        try:
            self._run()
        finally:
            self._running.release()

    def _run(self) -> None:
        work, self._work = self._work, None
        try:
            if work is not None:
                self._values.append(work())
        except BaseException as error:
            self._error = error
        finally:
            del work  # The failure's traceback holds this frame.

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def wait(self) -> None:
        """Ctrl-C ends the wait, not the work."""
        if not sys.is_finalizing():  # By then Python has stopped the thread, wherever it was.
            with self._running:
                self._run()

    def take(self) -> T:
        """Waits, and hands over the result, once. A failure is raised at every call."""
        self.wait()
        self.raise_failure()
        return self._values.pop()

    def raise_failure(self) -> None:
        if self._error is not None:
            raise self._error
