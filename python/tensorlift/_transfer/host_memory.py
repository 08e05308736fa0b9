"""Where tensors wait while they are off their device: RAM, pinned RAM, or a file."""

import weakref
from typing import Any, Protocol

import torch

from .. import _native
from .._base.errors import DeviceError
from .._base.platform import system
from .._base.progress import ProgressMeter
from .._base.scratch import lay_end_to_end, temporary_file
from .._base.settings import Settings
from .._devices.memory import like_on_buffer
from .._devices.names import is_nvidia
from .copy_out import copy_out
from .storage_groups import StorageGroup


class HostMemory(Protocol):
    def copy_groups(
        self, groups: list[StorageGroup], settings: Settings, meter: ProgressMeter
    ) -> list[torch.Tensor]:
        """A CPU copy of each group's base. There is at least one."""


class InRam:
    def copy_groups(
        self, groups: list[StorageGroup], settings: Settings, meter: ProgressMeter
    ) -> list[torch.Tensor]:
        copies = [torch.empty(g.base.shape, dtype=g.base.dtype, device="cpu") for g in groups]
        copy_out(groups, copies, settings, meter)
        return copies


class OnDisk:
    """A nameless file. The copies are mappings of it, which cost RAM only if they are touched."""

    def __init__(self) -> None:
        self._file = temporary_file()
        weakref.finalize(self, self._file.close).atexit = False  # A daemon may still use it.
        self._offsets: dict[int, int] = {}  # By the address of a copy.
        self._scratch: _native.Scratch | None = None  # Keeps those addresses from being reused.

    @property
    def descriptor(self) -> int:
        return system.native_descriptor(self._file)

    def offset_of(self, base: torch.Tensor) -> int | None:
        """None unless it is one of the copies, and the file has all that was written to it."""
        if self._scratch is None or self._scratch.is_detached:
            return None
        return self._offsets.get(base.data_ptr())

    def copy_groups(
        self, groups: list[StorageGroup], settings: Settings, meter: ProgressMeter
    ) -> list[torch.Tensor]:
        *offsets, total = lay_end_to_end(group.size_bytes for group in groups)
        self._scratch = _native.map_scratch(self.descriptor, total)
        self._scratch.reserve(0, total)
        copies = _copies_in(self._scratch.memory(), groups, offsets)
        output = _native.write_descriptor(self.descriptor, "the offload file")
        copy_out(groups, copies, settings, meter, output, offsets)
        self._offsets = {copy.data_ptr(): at for copy, at in zip(copies, offsets, strict=True)}
        return copies


class InPinnedRam:
    """RAM that is kept from one offload to the next, and that a GPU can reach by itself."""

    def __init__(self) -> None:
        self._arena: Arena | None = None

    def copy_groups(
        self, groups: list[StorageGroup], settings: Settings, meter: ProgressMeter
    ) -> list[torch.Tensor]:
        *offsets, total = lay_end_to_end(group.size_bytes for group in groups)
        # Whoever still views the last copies, through a state_dict say, must not see them change.
        if self._arena is None or len(self._arena.memory) < total or self._arena.lent() is not None:
            self._arena = Arena(total)
        arena = self._arena
        copies = _copies_in(arena.lend(), groups, offsets)
        on_cuda = all(is_nvidia(group.route.device) for group in groups)
        if on_cuda and arena.is_registered:
            _copy_async(copies, [group.base for group in groups])
            meter.count(total)
        else:
            copy_out(groups, copies, settings, meter)
            if on_cuda:  # Only now: pinning pages that exist takes a fraction of the time.
                arena.register(groups[0].route.device)
        return copies


class Arena:
    def __init__(self, size_bytes: int) -> None:
        self.memory = system.private_memory(size_bytes)
        self.lent: Any = lambda: None
        self.is_registered = False

    def lend(self) -> memoryview:
        """Tensors hold the object that they were made from, so this one lives as long as any."""
        view = memoryview(self.memory)
        self.lent = weakref.ref(view)
        return view

    def register(self, device: torch.device) -> None:
        """Through the driver: a failure in CUDA's runtime would be reported by the next kernel."""
        address = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
        try:
            unpin = _native.pin_for_cuda(device.index, address, len(self.memory))
        except DeviceError as error:
            raise DeviceError(f"{error}; use pin=False") from None
        self.is_registered = True
        # The callback holds the memory, so that it is unpinned before it is unmapped.
        weakref.finalize(self, lambda _memory: unpin(), self.memory).atexit = False


def _copies_in(memory: Any, groups: list[StorageGroup], offsets: list[int]) -> list[torch.Tensor]:
    return [like_on_buffer(g.base, memory, at) for g, at in zip(groups, offsets, strict=True)]


def _copy_async(pinned: list[torch.Tensor], on_gpus: list[torch.Tensor]) -> None:
    """On the GPUs' current streams."""
    try:
        for destination, source in zip(pinned, on_gpus, strict=True):
            destination.copy_(source, non_blocking=True)
    finally:
        for device in {source.device for source in on_gpus}:
            torch.cuda.current_stream(device).synchronize()
