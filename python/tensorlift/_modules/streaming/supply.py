"""What the streamed weights of one budget share, and the count of what they have cost."""

import dataclasses
import weakref
from typing import NamedTuple

import torch

from ..._base.settings import Settings
from ..._devices.route import Route
from ..._devices.routes import HOST
from .pages import Pages
from .window import Window

# Reads that share a disk tend to end together, and with two it then stands idle.
_READERS = 3
_DEPTH = _READERS + 1  # One weight is in use.
_LEAST_SHARED_BUDGET = 8 << 20


class StreamStats(NamedTuple):
    resident_bytes: int
    streamed_bytes: int
    window_bytes: int
    cached_bytes: int
    read_bytes: int
    waited_seconds: float
    advice: str


@dataclasses.dataclass
class Tally:
    """It holds no weight, so a report can keep it until the exit."""

    device: torch.device
    resident_bytes: int = 0
    streamed_bytes: int = 0
    window_bytes: int = 0
    cached_bytes: int = 0
    read_bytes: int = 0
    waited_seconds: float = 0

    def add_wait(self, seconds: float) -> None:
        self.waited_seconds += seconds

    def stats(self) -> StreamStats:
        resident, streamed, cached = self.resident_bytes, self.streamed_bytes, self.cached_bytes
        advice = f"a device budget of {resident + streamed:,} bytes would hold it all"
        if not streamed:
            advice = "nothing is streamed"
        elif cached < streamed and self.device.type != "cpu":
            advice += f", and a cache budget of {streamed:,} would spare reading the file"
        costs = self.read_bytes, self.waited_seconds
        return StreamStats(resident, streamed, self.window_bytes, cached, *costs, advice)


# Each gets the tally of every supply that is made while it is here.
observers: "weakref.WeakSet[Tallies]" = weakref.WeakSet()


class Tallies:
    def __init__(self) -> None:
        self.all: list[Tally] = []
        observers.add(self)


class Supply:
    def __init__(self, route: Route, settings: Settings) -> None:
        self.route, self.tally = route, Tally(route.device)
        self.has_warned, self.pages = False, Pages()
        is_threaded = route.carry_over() is not None
        self.depth = _DEPTH if is_threaded else 1
        is_roomy = settings.host_budget >= _LEAST_SHARED_BUDGET
        readers = _READERS if is_roomy else 1
        self.window = Window(route, 0, readers, self.tally.add_wait)
        # DirectML and MPS crash when two threads use them, so there threads read ahead into RAM.
        self.stage: Window | None = None
        engine_bytes = settings.host_budget
        if is_roomy and not is_threaded:
            engine_bytes //= 2
            self.stage = Window(HOST, engine_bytes, readers, lambda _: None)
        self.settings = dataclasses.replace(settings, host_budget=engine_bytes // readers)
        for observer in observers:
            observer.all.append(self.tally)

    def resize(self, window_bytes: int) -> None:
        self.window.resize(window_bytes)
        self.tally.window_bytes = window_bytes
        in_ram = self.window if self.route.is_cpu else self.stage
        self.pages.resize(0 if in_ram is None else in_ram.capacity_bytes)

    def close(self) -> None:
        self.window.close()
        if self.stage is not None:
            self.stage.close()
        self.pages.resize(0)
