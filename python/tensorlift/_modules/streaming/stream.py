"""tensorlift.stream_weights."""

from typing import Any

import torch

from ..._base.errors import ArgumentError
from ..._base.progress import Progress, ProgressMeter
from ..._base.settings import Settings, parse_budget
from ..._compat import private
from ..._compat.lookup import require
from ..._devices.names import DeviceLike
from ..._io.sources import FileLike, StorageOptions
from ..._transfer.host_memory import OnDisk
from ..._transfer.lazy import Lazy, become
from ..._transfer.moves import to_host
from ..._transfer.tensors import is_wrapper
from ..filler import Wanted
from ..load_into import IncompatibleKeys, fill_module
from ..saved_state import Renaming, SavedState
from ..source_offload import find_reloadable
from ..swap import plain_mode, replace_all
from ..walk import named_tensors
from .choice import Choice
from .supply import StreamStats
from .weights import Weight, expect, weight_of

_LEAST_ACTIVATION_BYTES = 1 << 30


class WeightStream:
    """What `stream_weights` returns. The model goes on streaming whether or not this is kept.

    Example:
        >>> torch.save(torch.nn.Linear(2, 3).state_dict(), "small.pt")
        >>> model = torch.nn.Linear(2, 3)
        >>> with tensorlift.stream_weights(model, "small.pt", device="cpu", device_budget=99) as s:
        ...     s.stats().resident_bytes
        36
    """

    def __init__(self, module: torch.nn.Module, choice: Choice, keys: IncompatibleKeys) -> None:
        self.missing_keys, self.unexpected_keys = keys.missing_keys, keys.unexpected_keys
        self._module: torch.nn.Module | None = module
        self._choice = choice
        expect(choice.supply, self._take_stock())

    def stats(self) -> StreamStats:
        """Where the weights are, and what streaming has cost so far."""
        self._take_stock()
        return self._choice.supply.tally.stats()

    def close(self) -> None:
        """Frees the device. Weights that equal the file's go to `meta`, and the rest to the CPU."""
        if self._module is None:
            return
        supply = self._choice.supply
        for weight in self._take_stock():
            weight.stored.set_cached(False)
        supply.close()
        with plain_mode():
            for _, tensor in list(named_tensors(self._module)):
                if isinstance(tensor, Lazy):
                    become(tensor, self._after_closing(tensor))
            _empty_device(self._module, supply.route.device, supply.settings)
        self._module = self._choice.origin.guard = None

    def _take_stock(self) -> list[Weight]:
        """Brings the tally up to date, and gives the weights that are streamed."""
        if self._module is None:
            return []
        supply = self._choice.supply
        tensors = {id(tensor): tensor for _, tensor in named_tensors(self._module)}.values()
        found = [(tensor, weight_of(tensor, supply)) for tensor in tensors]
        weights = list(dict.fromkeys(weight for _, weight in found if weight is not None))
        supply.tally.resident_bytes = sum(
            tensor.numel() * tensor.itemsize
            for tensor, weight in found
            if weight is None and not torch.nn.parameter.is_lazy(tensor)
        )
        supply.tally.streamed_bytes = sum(weight.size_bytes for weight in weights)
        supply.tally.cached_bytes = sum(w.size_bytes for w in weights if w.stored.is_cached)
        return weights

    def _after_closing(self, tensor: Lazy) -> torch.Tensor:
        values, choice = tensor.recipe.now(), self._choice
        if values.source.root is None:
            return tensor.keep_data()
        is_as_loaded = (
            isinstance(values.source, Weight)
            and values.source.stored.origin is choice.origin
            and values.source.number == choice.numbers.get(id(tensor))
            and not values.steps
        )
        return torch.empty_like(tensor.recipe.twin) if is_as_loaded else values.copy_to_host()

    def __enter__(self) -> "WeightStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _empty_device(module: torch.nn.Module, device: torch.device, settings: Settings) -> None:
    def on_device() -> list[tuple[str, torch.Tensor]]:
        named = {id(t): (name, t) for name, t in named_tensors(module) if t.device == device}
        return [item for item in named.values() if not is_wrapper(item[1])]

    for group in find_reloadable(module, on_device(), settings, ProgressMeter()):
        replace_all(group.placeholders())
    if device.type != "cpu":
        rest = on_device()
        grads = [(name, t.grad) for name, t in rest if t.is_leaf and t.grad is not None]
        replace_all(to_host(grads + rest, OnDisk(), settings, ProgressMeter()))


def stream_weights(
    module: torch.nn.Module,
    f: FileLike,
    *,
    device: DeviceLike,
    device_budget: int | str | None = None,
    cache_budget: int | str = 0,
    dtype: torch.dtype | str | None = None,
    strict: bool = True,
    key: str | None = None,
    rename: Renaming = None,
    host_budget: int | str | None = None,
    verify: bool = True,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    variant: str | None = None,
) -> WeightStream:
    """Lets a module run on a device that cannot hold it, by reading weights as they are needed.

    The weights that fit are loaded, as by `load_into`. Each of the others stays in the file, and is
    on the device only around the operators that use it.

    Args:
        module, f, dtype, strict, key, rename: As for `load_into`.
        device: Where the module runs.
        device_budget: The device's memory for weights, in bytes or as text such as "6GiB".
            Activations come on top. By default it is what the device has free, less room for those.
        cache_budget: RAM in which to keep streamed weights, so that they are read only once.
        host_budget, verify, progress, storage_options, variant: As for `load`.

    Example:
        >>> def build():
        ...     return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
        >>> torch.save(build().state_dict(), "large.pt")
        >>> with tensorlift.deferred():
        ...     model = build()
        >>> _ = tensorlift.stream_weights(model, "large.pt", device="cpu", device_budget="4MiB")
        >>> model(torch.ones(512)).shape
        torch.Size([512])
    """
    require(private.make_wrapper, private.copy_operator, private.swap_tensor_impl)
    if device is None:
        raise TypeError("stream_weights needs a device")
    given = None if device_budget is None else parse_budget("device_budget", device_budget)
    cache_bytes = parse_budget("cache_budget", cache_budget)
    choices: list[Choice] = []

    def choose(saved: SavedState, wanted: Wanted, settings: Settings) -> Any:
        assert wanted.route is not None
        budget, cache = _free_bytes(wanted.route.device) if given is None else given, cache_bytes
        if wanted.route.is_cpu:  # There the two are the same memory.
            budget, cache = budget + cache, 0
        choices.append(Choice(module, saved, wanted, settings, budget, cache))
        return choices[0].stand_in

    keys = fill_module(
        module,
        f,
        device=device,
        dtype=dtype,
        strict=strict,
        key=key,
        rename=rename,
        host_budget=host_budget,
        verify=verify,
        progress=progress,
        storage_options=storage_options,
        variant=variant,
        choose_lazy=choose,
    )
    return WeightStream(module, choices[0], keys)


def _free_bytes(device: torch.device) -> int:
    """Less a quarter, or a GiB if that is more, for activations."""
    module = getattr(torch, device.type, None)
    if not hasattr(module, "mem_get_info"):
        raise ArgumentError(
            f"{device} cannot say how much memory it has free; give a device_budget"
        )
    assert module is not None
    unused = module.memory_reserved(device) - module.memory_allocated(device)
    free: int = module.mem_get_info(device)[0] + unused
    return max(0, free - max(free // 4, _LEAST_ACTIVATION_BYTES))
