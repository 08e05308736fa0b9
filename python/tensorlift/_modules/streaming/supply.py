"""What the streamed weights of one budget share, and the count of what they have cost."""

import dataclasses
import weakref
from typing import NamedTuple

import torch

from ..._base.settings import Settings
from ..._devices.route import Route
from ..._devices.routes import HOST
from .window import Window

_DEPTH = 3  # One weight in use, one ready, and one on its way.
_LEAST_STAGING_BUDGET = 8 << 20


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
        self.route, self.settings, self.tally = route, settings, Tally(route.device)
        self.window = Window(route, 0, self.tally.add_wait)
        self.has_warned = False
        is_threaded = route.carry_over() is not None
        self.depth = _DEPTH if is_threaded else 1
        # DirectML and MPS crash when two threads use them, so there a thread reads ahead into RAM.
        self.stage: Window | None = None
        if not is_threaded and settings.host_budget >= _LEAST_STAGING_BUDGET:
            self.stage = Window(HOST, settings.host_budget // 2, lambda _: None)
            self.settings = dataclasses.replace(settings, host_budget=settings.host_budget // 4)
        for observer in observers:
            observer.all.append(self.tally)

    def resize(self, window_bytes: int) -> None:
        self.window.resize(window_bytes)
        self.tally.window_bytes = window_bytes

    def close(self) -> None:
        self.window.close()
        if self.stage is not None:
            self.stage.close()
