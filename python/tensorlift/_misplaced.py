"""tensorlift.misplaced."""

import torch

from . import _devices
from ._devices import DeviceLike
from ._walk import named_tensors


def misplaced(module: torch.nn.Module, device: DeviceLike) -> list[str]:
    """The names of the module's tensors that are not on `device`.

    Covers parameters, buffers, and plain attributes, also inside lists, tuples and dicts.
    `module.to()` leaves those attributes behind, which is the usual cause of DirectML's "unbox
    expects Dml tensor as inputs". A device with no index matches every index.
    """
    spelled = _devices.spell(device)
    wanted = _devices.resolve(spelled)
    return [
        name
        for name, tensor in named_tensors(module)
        if tensor.device.type != wanted.type or (":" in spelled and tensor.device != wanted)
    ]
