"""What the patch in force has chosen. Replacements can outlive it, so they read this each time."""

import dataclasses
import os
import threading

import torch

from .._base.settings import Settings, make_settings
from .budget import Budget
from .report import Report


@dataclasses.dataclass(frozen=True)
class Redirect:
    """Where requests for CUDA go."""

    device: torch.device | None = None

    def of_cuda(self, index: int | None) -> torch.device | None:
        """With a GPU chosen, the other GPUs keep their numbers."""
        is_other_gpu = self.device is not None and self.device.type == "cuda" and bool(index)
        return None if is_other_gpu else self.device

    def of_type(self, kind: str) -> torch.device | None:
        """A bare type, as in `x.to(y.device.type)`. torch would take it for the first device."""
        return self.device if self.device is not None and self.device.type == kind else None


@dataclasses.dataclass(frozen=True)
class Options:
    settings: Settings
    device: torch.device | None = None
    redirect: Redirect = dataclasses.field(default_factory=Redirect)
    budget: Budget | None = None

    @property
    def spares_ram(self) -> bool:
        """Whether models are only passing through the CPU."""
        return self.device is not None and self.device.type != "cpu"

    @property
    def replaces_cuda(self) -> bool:
        return self.device is not None and self.device.type != "cuda"


DEFAULTS = Options(make_settings(None, True))
options = DEFAULTS
report = Report()
lock = threading.RLock()  # Of those who edit torch. Edits must be undone in reverse order.


def _after_fork() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
