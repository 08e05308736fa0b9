"""One count of progress over all the engine's passes of a load."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

Progress: TypeAlias = bool | Callable[[int, int], object] | None


class ProgressMeter:
    def __init__(self, report: Callable[[int, int], object] | None = None) -> None:
        self.total_bytes = 0
        self._report = report
        self._counted = 0  # By the passes that are over.

    def __call__(self, done_bytes: int) -> None:
        """Reports how far the current pass has come."""
        if self._report is not None:
            self._report(min(self._counted + done_bytes, self.total_bytes), self.total_bytes)

    def expect(self, size_bytes: int) -> None:
        """Announces passes to come. A total that was set beforehand stands, if it covers them."""
        self.total_bytes = max(self.total_bytes, self._counted + size_bytes)

    def count(self, size_bytes: int) -> None:
        """Ends a pass that covered this many bytes."""
        self._counted += size_bytes

    def finish(self) -> None:
        self(self.total_bytes)


@contextlib.contextmanager
def track_progress(progress: Progress, name: str) -> Iterator[ProgressMeter]:
    if callable(progress):
        yield ProgressMeter(progress)
    elif progress is None or progress is False:
        yield ProgressMeter()
    elif progress is True:
        from tqdm.auto import tqdm  # Slow to import, and most loads show no bar.

        with tqdm(desc=name[-40:], unit="B", unit_scale=True, unit_divisor=1024) as bar:

            def draw(done_bytes: int, total_bytes: int) -> None:
                bar.total = total_bytes
                bar.update(done_bytes - bar.n)

            yield ProgressMeter(draw)
    else:
        raise TypeError("progress takes True, or a function of (done_bytes, total_bytes)")
