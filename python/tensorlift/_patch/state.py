"""What the patch in force has chosen. Replacements can outlive it, so they read this each time."""

import dataclasses

import torch

from .._devices import Redirect
from .._settings import Settings, make_settings
from .report import Report


@dataclasses.dataclass(frozen=True)
class Choice:
    settings: Settings
    device: torch.device | None = None
    redirect: Redirect = dataclasses.field(default_factory=Redirect)

    @property
    def spares_ram(self) -> bool:
        """Whether models are only passing through the CPU."""
        return self.device is not None and self.device.type != "cpu"

    @property
    def replaces_cuda(self) -> bool:
        return self.device is not None and self.device.type != "cuda"


NO_CHOICE = Choice(make_settings(None, True))
choice = NO_CHOICE
report = Report()
