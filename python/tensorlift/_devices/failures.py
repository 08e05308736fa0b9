"""Turns torch's failures to allocate or copy into errors that name the tensor and the device."""

import torch

from .._base.errors import DeviceError, Error, OutOfMemoryError, first_line
from .._base.platform import system

# torch takes a message for UTF-8. DirectML's are in the language and the encoding of Windows.
DEVICE_ERRORS = (RuntimeError, UnicodeDecodeError)
TRANSFER_ERRORS = (*DEVICE_ERRORS, MemoryError)


class _TorchOutOfMemoryError(OutOfMemoryError, torch.cuda.OutOfMemoryError):
    """Also caught by code that waits for torch's own error."""


def device_text(error: Exception) -> str:
    """What a device said, fit to quote."""
    if isinstance(error, UnicodeDecodeError):
        error = RuntimeError(error.object.decode(system.MESSAGE_ENCODING, "replace"))
    return first_line(error)


def device_failure(label: str, device: torch.device, error: Exception) -> Error:
    text = device_text(error)
    # Only CUDA has an exception type for it; the others say it in words.
    signs = (
        "out of memory",
        "not enough memory",
        "can't allocate",
        "could not allocate",
        system.OUT_OF_MEMORY_TEXT.lower(),
    )
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or any(
        sign in text.lower() for sign in signs
    ):
        return _TorchOutOfMemoryError(f"{label}: {device} is out of memory: {text}")
    return DeviceError(f"{label}: {device} failed: {text}")
