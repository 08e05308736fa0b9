"""Chooses the route by which data reaches a device."""

import dataclasses
import enum
import functools
import os

import torch

from . import _directml, _native, _streams
from ._errors import ArgumentError, DeviceError, Error, OutOfMemoryError, first_line


class Route(enum.Enum):
    HOST = enum.auto()  # The engine reads into the tensor.
    CUDA = enum.auto()  # The engine copies to the tensor's address.
    STREAMS = enum.auto()  # torch copies pinned slots to and from its storage, asynchronously.
    VIEWS = enum.auto()  # torch copies each of the engine's slots into a view of the tensor.
    WHOLE = enum.auto()  # torch copies the whole tensor, from a file mapping.
    META = enum.auto()  # Nothing is read.


@dataclasses.dataclass(frozen=True)
class Target:
    device: torch.device
    route: Route
    has_storage: bool = True

    @property
    def is_fully_featured(self) -> bool:
        """Whether its tensors can have any strides, and its storages can be sliced."""
        return self.route in (Route.HOST, Route.CUDA, Route.STREAMS)

    @property
    def holds_sparse(self) -> bool:
        return not _directml.is_directml(self.device)

    def holds(self, dtype: torch.dtype) -> bool:
        if _directml.is_directml(self.device):
            return _directml.holds(self.device, dtype)
        return self.device.type != "mps" or dtype not in (torch.float64, torch.complex128)


class _TorchOutOfMemoryError(OutOfMemoryError, torch.cuda.OutOfMemoryError):
    """Also caught by code that waits for torch's own error."""


def device_failure(subject: str, device: torch.device, error: Exception) -> Error:
    """What to raise when torch fails to allocate or copy."""
    text = first_line(error)
    # Only CUDA has an exception type for it; the others say it in words.
    signs = ("out of memory", "not enough memory", "can't allocate", "could not allocate")
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or any(
        sign in text.lower() for sign in signs
    ):
        return _TorchOutOfMemoryError(f"{subject}: {device} is out of memory: {text}")
    return DeviceError(f"{subject}: {device} failed: {text}")


def target_for(device: torch.device) -> Target:
    if device.type in ("cpu", "meta"):
        return Target(device, Route.HOST if device.type == "cpu" else Route.META)
    if is_nvidia(device) and not _avoids_driver():
        return Target(device, Route.CUDA)
    return _probe(device)


def is_nvidia(device: torch.device) -> bool:
    """A ROCm build of torch calls its devices "cuda" too."""
    return device.type == "cuda" and torch.version.hip is None


def _avoids_driver() -> bool:
    route = os.environ.get("TENSORLIFT_CUDA_ROUTE") or "driver"
    if route not in ("driver", "streams"):
        raise ArgumentError(f'TENSORLIFT_CUDA_ROUTE is "driver" or "streams", not {route!r}')
    return route == "streams"


def copies_by_stream(device: torch.device) -> bool:
    return target_for(device).route is Route.STREAMS


def open_cuda(device: torch.device) -> _native.Device:
    """The engine's device, ordered after the work now on torch's current stream."""
    return _native.cuda_device(device.index, torch.cuda.current_stream(device).cuda_stream)


def run_of(base: torch.Tensor, start: int, count: int) -> torch.Tensor:
    """A flat view of a packed tensor: the one operation that the VIEWS route relies on."""
    return base.as_strided((count,), (1,), int(base.storage_offset()) + start)


def write_piece(base: torch.Tensor, start: int, piece: torch.Tensor) -> None:
    run_of(base, start, len(piece)).copy_(piece)


@functools.cache
def _probe(device: torch.device) -> Target:
    """Tries the operations, because a view that is a copy would lose data without an error.

    A failure of the first steps is the device's, not an answer, so it is raised and not cached.
    """
    values = torch.arange(6, dtype=torch.float32, device="cpu")
    base = torch.empty((2, 3), dtype=torch.float32, device=device)
    base.copy_(torch.zeros_like(values).view(2, 3))
    try:
        write_piece(base, 0, values[:2])
        write_piece(base, 2, values[2:])
        view = ((2, 2), (1, 3), 1)
        aliases = torch.equal(base.cpu().view(-1), values) and torch.equal(
            base.as_strided(*view).data.cpu(), values.as_strided(*view)
        )
    except RuntimeError:
        aliases = False
    if not aliases:
        return Target(device, Route.WHOLE, has_storage=False)
    if not _has_storage(base, values):
        return Target(device, Route.VIEWS, has_storage=False)
    return Target(device, Route.STREAMS if _streams.work_on(device) else Route.VIEWS)


def _has_storage(base: torch.Tensor, values: torch.Tensor) -> bool:
    if _directml.is_directml(base.device):
        return False
    try:
        storage = base.untyped_storage()
        if storage.device != base.device:
            return False
        view = torch.empty(0, dtype=torch.int32, device=base.device).set_(storage, 1, (2,), (2,))
        return torch.equal(view.cpu(), values.view(torch.int32)[1:4:2])
    except RuntimeError:
        return False
