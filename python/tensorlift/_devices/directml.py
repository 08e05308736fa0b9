"""What is particular to torch-directml."""

import importlib
import sys
from collections import Counter

import torch

from .._base.errors import DeviceUnavailableError, warn
from .failures import DEVICE_ERRORS, device_text
from .memory import flat_view

_MOST_QUEUED_BYTES = 16 << 20
_queued_bytes = Counter[torch.device]()

# DirectML aborts the process on a dtype that it lacks, so only these are known to be safe.
_DTYPES = frozenset(
    (
        torch.float32,
        torch.float16,
        torch.int64,
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
        torch.bool,
    )
)


def open_adapter(index: int | None) -> torch.device:
    try:
        directml = importlib.import_module("torch_directml")
    except (ImportError, OSError) as error:
        message = f"torch_directml cannot be imported ({error}); pip install torch-directml"
        raise DeviceUnavailableError(message) from error
    except DEVICE_ERRORS as error:  # Its import lists the adapters.
        raise _not_started(error) from error
    try:
        count = directml.device_count()
        if (index or 0) < count:
            device: torch.device = directml.device(index)
            return device
    except DEVICE_ERRORS as error:
        raise _not_started(error) from error
    raise DeviceUnavailableError(f"DirectML sees {count} adapters")


def _not_started(error: Exception) -> DeviceUnavailableError:
    return DeviceUnavailableError(f"DirectML did not start ({device_text(error)})")


def note_upload(uploaded: torch.Tensor, *, has_views: bool) -> None:
    """Waits for the GPU now and then. Until it is done, DirectML keeps each upload in host RAM."""
    device = uploaded.device
    if not is_directml(device):
        return
    _queued_bytes[device] += uploaded.numel() * uploaded.element_size()
    if _queued_bytes[device] >= _MOST_QUEUED_BYTES and uploaded.numel():
        _queued_bytes[device] = 0
        if has_views:
            flat_view(uploaded, 0, 1).cpu()  # This works on a device that is full.
        else:
            synchronize(device)


def synchronize(device: torch.device) -> None:
    """It has no such function, but a download waits for all that is queued before it."""
    torch.empty(2, dtype=torch.float32, device=device).cpu()


def is_directml(device: torch.device) -> bool:
    """torch-directml keeps torch's default name for the one private back end."""
    return device.type == "privateuseone" and is_imported()


def is_other_adapter(source: torch.device, to: torch.device) -> bool:
    """A copy between two adapters gives zeros, so it must go through the CPU."""
    return source != to and is_directml(source) and is_directml(to)


def is_imported() -> bool:
    return sys.modules.get("torch_directml") is not None


def holds(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype == torch.float64:
        return bool(sys.modules["torch_directml"].has_float64_support(device.index))
    return dtype in _DTYPES


def warn_sparse_stays(label: str) -> None:
    warn(f"{label}: stays on the CPU, because DirectML has no sparse tensors")
