"""What `--report` prints: what went where, how fast, and the peak of host RAM."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

from .. import _native
from .._modules.streaming.supply import Tallies, Tally

_SAMPLE_SECONDS = 0.005


class Row:
    def __init__(self) -> None:
        self.sizes: Counter[str] = Counter()
        self.seconds = 0.0
        self._lock = threading.Lock()
        self._running = 0

    def add(self, place: object, size_bytes: int) -> None:
        with self._lock:
            self.sizes[str(place)] += size_bytes

    @contextlib.contextmanager
    def timing(self) -> Iterator["Row"]:
        """Counts the time during which any thread is in such a block."""
        with self._lock:
            self._running += 1
            self.seconds -= time.perf_counter() if self._running == 1 else 0
        try:
            yield self
        finally:
            with self._lock:
                self._running -= 1
                self.seconds += time.perf_counter() if self._running == 0 else 0


class Report:
    """Keeps nothing until it is started."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Row] | None = None
        self._tallies: Tallies | None = None
        self._first_bytes = self._peak_bytes = 0

    def start(self) -> None:
        self._rows, self._tallies = {}, Tallies()
        self._first_bytes = self._peak_bytes = _native.anonymous_resident_bytes()
        # The system keeps a peak only of all resident memory, mapped files included.
        threading.Thread(target=self._sample, name="tensorlift-report", daemon=True).start()

    @property
    def is_started(self) -> bool:
        return self._rows is not None

    def row(self, action: str, label: str) -> Row:
        return Row() if self._rows is None else self._rows.setdefault((action, label), Row())

    def timing(self, action: str, label: str) -> contextlib.AbstractContextManager[Row]:
        return self.row(action, label).timing()

    def _sample(self) -> None:
        while True:
            self._peak_bytes = max(self._peak_bytes, _native.anonymous_resident_bytes())
            time.sleep(_SAMPLE_SECONDS)

    def __str__(self) -> str:
        lines = []
        for (action, label), row in list((self._rows or {}).items()):
            if total := row.sizes.total():
                places = ", ".join(f"{_mib(size)} to {place}" for place, size in row.sizes.items())
                rate = f"{row.seconds:.3f} s, {total / row.seconds / 1e9:.2f} GB/s"
                lines.append(f"{action} {_native.printable(label)}: {places} in {rate}")
        for tally in self._tallies.all if self._tallies else []:
            lines += _on_streaming(tally)
        peak = max(self._peak_bytes, _native.anonymous_resident_bytes())
        ram = f"peak host RAM: {_mib(peak)} anonymous, up from {_mib(self._first_bytes)}"
        return "\n".join(f"tensorlift: {line}" for line in [*(lines or ["nothing loaded"]), ram])


def _on_streaming(tally: Tally) -> list[str]:
    stats = tally.stats()
    return [
        f"weights on {tally.device}: {_mib(stats.resident_bytes)} resident, "
        f"{_mib(stats.streamed_bytes)} streamed, of which {_mib(stats.cached_bytes)} cached; "
        f"read {_mib(stats.read_bytes)}, waited {stats.waited_seconds:.3f} s",
        stats.advice,
    ]


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 20):,.1f} MiB"
