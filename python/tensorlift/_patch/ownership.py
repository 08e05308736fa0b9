"""Gives a tensor other memory, if nothing else would notice."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat import private
from .._devices.memory import on_storage
from .._devices.routes import HOST
from .._transfer.tensors import shares_storage

NEEDS = (private.storage_from_weak, private.view_base)


def may_be_sole_owner(tensor: torch.Tensor) -> bool:
    """False if something else is known to use the tensor's memory."""
    storage = tensor.untyped_storage()
    if private.view_base.of(tensor) is not None or storage.is_shared() or tensor.is_pinned():
        return False
    return not shares_storage(tensor)


def assign_if_sole_owner(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """`tensor.data = data`, which is taken back if the old storage lives on without the tensor."""
    old, geometry = StorageWeakRef(tensor.untyped_storage()), HOST.geometry(tensor)
    tensor.data = data
    survivor = private.storage_from_weak(old.cdata)
    if survivor is not None:
        tensor.data = on_storage(survivor, tensor.dtype, geometry)
    return survivor is None
