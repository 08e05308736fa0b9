"""The patch's device budget: a pool for each device of the chosen type."""

import threading

import torch

from .._base.errors import ArgumentError
from .._base.settings import Settings, parse_budget
from .._compat import private
from .._compat.lookup import require
from .._devices.routes import route_for
from .._modules.streaming.pool import Pool


class Budget:
    def __init__(self, kind: str, settings: Settings, device_bytes: int, cache_bytes: int) -> None:
        self._kind, self._arguments = kind, (settings, device_bytes, cache_bytes)
        self.lock = threading.RLock()  # For a whole move, so that two do not plan for one room.
        self._pools: dict[torch.device, Pool] = {}

    def pool_of(self, device: torch.device) -> Pool | None:
        """The device has its index."""
        if device.type != self._kind:
            return None
        if device not in self._pools:
            self._pools.setdefault(device, Pool(route_for(device), *self._arguments))
        return self._pools[device]

    def streams(self, tensor: torch.Tensor) -> bool:
        pool = self._pools.get(tensor.device)
        return pool is not None and pool.streams(tensor)

    def meet(self, module: torch.nn.Module, device: torch.device) -> None:
        """For a model that is called, however it came to the device."""
        pool = self.pool_of(device)
        if pool is not None and not pool.knows(module):
            with self.lock:
                pool.settle(module)


def make_budget(
    device: torch.device | None,
    settings: Settings,
    device_budget: int | str | None,
    cache_budget: int | str,
) -> Budget | None:
    cache_bytes = parse_budget("cache_budget", cache_budget)
    if device_budget is None:
        if cache_bytes:
            raise ArgumentError("a cache budget is for streamed weights; give a device budget too")
        return None
    device_bytes = parse_budget("device_budget", device_budget)
    if device is None or device.type in ("cpu", "meta"):
        raise ArgumentError(
            "a device budget needs a device other than the CPU; for a model that is larger than "
            "RAM, call tensorlift.stream_weights"
        )
    require(private.make_wrapper, private.copy_operator, private.swap_tensor_impl)
    return Budget(device.type, settings, device_bytes, cache_bytes)
