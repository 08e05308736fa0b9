"""Fixtures of the remote tests."""

import os
import threading

import pytest
from support import servers

from tensorlift._io import waiting


class Clock:
    """Time that passes only when a retry pauses."""

    def __init__(self):
        self.seconds = 0.0
        self.pauses = []
        self._lock = threading.Lock()

    def pause(self, seconds):
        with self._lock:
            self.seconds += seconds
            self.pauses.append(seconds)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(waiting, "now", lambda: clock.seconds)
    monkeypatch.setattr(waiting, "pause", clock.pause)
    return clock


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def server():
    pytest.importorskip("aiohttp", reason="the remote extra is not installed")
    with servers.Scripted() as server:
        yield server


@pytest.fixture
def other():
    """A second origin."""
    with servers.Scripted() as server:
        yield server
