"""A look-alike of torch-directml 0.2.5 over the test device. Importing it plugs the device in.

From the wheel's Python source come the functions below, and that:
- the back end keeps the name "privateuseone";
- torch's device module is a class, with no current_device, synchronize or empty_cache;
- its `device` takes an index, so torch's own storage mover fails on it with a TypeError;
- the storage hook returns a storage on the CPU.

From its bug reports, device.cpp takes that tensors have no storage; that bfloat16 and complex (and
so, presumably, float8) abort the process; that sparse tensors fail; and that a copy between
adapters gives zeros.
"""

import torch
from support import fake

# The default is the second adapter, as on a laptop whose integrated GPU is listed first.
_ADAPTERS = ("Integrated look-alike", "Discrete look-alike")
_DEFAULT = 1


def is_available():
    return device_count() > 0


def device_count():
    return len(_ADAPTERS)


def default_device():
    return _DEFAULT


def device_name(device_id):
    return _ADAPTERS[device_id] if 0 <= device_id < device_count() else ""


def device(device_id=None):
    index = default_device() if device_id is None else device_id
    if not 0 <= index < device_count():
        raise Exception(f"Invalid device_id {index}: there are {device_count()} adapters")
    return torch.device("privateuseone", index)


def has_float64_support(device_id=_DEFAULT):
    return 0 <= device_id < device_count()


def _storage_hook(storage, dev=None, non_blocking=False):
    with device(dev):
        return torch.UntypedStorage(storage.size()).copy_(storage, non_blocking)


class PrivateUse1Module:
    is_available = staticmethod(is_available)
    device_count = staticmethod(device_count)
    default_device = staticmethod(default_device)
    device_name = staticmethod(device_name)
    device = staticmethod(device)
    has_float64_support = staticmethod(has_float64_support)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16])
    manual_seed_all = staticmethod(torch.default_generator.manual_seed)
    _is_in_bad_fork = staticmethod(lambda: False)


fake.plug_in(fake.KINDS["directml"], PrivateUse1Module)
torch.storage._StorageBase.privateuseone = _storage_hook
