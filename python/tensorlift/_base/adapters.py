"""tensorlift.adapters."""

from typing import NamedTuple

from .. import _native
from .errors import DeviceUnavailableError


class Adapter(NamedTuple):
    name: str
    description: str
    memory_bytes: int
    luid: int | None
    onnxruntime_device_id: int | None


def adapters() -> list[Adapter]:
    """The Direct3D 12 adapters, the fastest first, with what other programs know each by.

    Each has a `name` such as "d3d12:0", a `description`, `memory_bytes`, a `luid`, and the
    `onnxruntime_device_id` that selects it in ONNX Runtime's DirectML provider. The last two are
    None except on Windows. The list is empty where there is no Direct3D 12.

    Example:
        >>> ids = {each.description: each.onnxruntime_device_id for each in tensorlift.adapters()}
    """
    try:
        found = _native.list_d3d12_adapters()
    except DeviceUnavailableError:
        return []
    return [
        Adapter(
            each.name, each.description, each.memory_bytes, each.luid, each.onnxruntime_device_id
        )
        for each in found
    ]
