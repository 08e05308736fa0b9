"""tensorlift.misplaced."""

import torch

from .._devices.names import DeviceLike, resolve_device, spell_device
from .walk import named_tensors


def misplaced(module: torch.nn.Module, device: DeviceLike) -> list[str]:
    """The names of the module's tensors that are not on `device`.

    Covers parameters, buffers, and plain attributes, also inside lists, tuples and dicts.
    `module.to()` leaves those attributes behind, which is the usual cause of DirectML's "unbox
    expects Dml tensor as inputs". A device with no index matches every index.

    Example:
        >>> model = torch.nn.Linear(2, 2)
        >>> model.mask = torch.ones(2)
        >>> tensorlift.misplaced(model.to("meta"), "meta")
        ['mask']
    """
    spelled = spell_device(device)
    wanted = resolve_device(spelled)
    return [
        name
        for name, tensor in named_tensors(module)
        if tensor.device.type != wanted.type or (":" in spelled and tensor.device != wanted)
    ]
