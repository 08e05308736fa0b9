"""What is particular to torch-directml."""

import importlib
import sys

import torch

from .._base.errors import DeviceUnavailableError, warn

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
    count = directml.device_count()
    if (index or 0) >= count:
        raise DeviceUnavailableError(f"DirectML sees {count} adapters")
    device: torch.device = directml.device(index)
    return device


def is_directml(device: torch.device) -> bool:
    """torch-directml keeps torch's default name for the one private back end."""
    return device.type == "privateuseone" and is_imported()


def is_imported() -> bool:
    return sys.modules.get("torch_directml") is not None


def holds(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype == torch.float64:
        return bool(sys.modules["torch_directml"].has_float64_support(device.index))
    return dtype in _DTYPES


def warn_sparse_stays(label: str) -> None:
    warn(f"{label}: stays on the CPU, because DirectML has no sparse tensors")
