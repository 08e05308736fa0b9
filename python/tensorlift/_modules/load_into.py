"""tensorlift.load_into."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import torch

from .. import _native
from .._base.errors import ArgumentError, UnsupportedError, releasing_on_error, warn
from .._base.progress import Progress, track_progress
from .._base.settings import Settings, make_settings
from .._compat import private
from .._devices.dtypes import TORCH_DTYPES
from .._devices.names import DeviceLike, resolve_device, spell_device
from .._devices.route import Route
from .._devices.routes import HOST
from .._io.sources import FileLike, OpenedCheckpoint, StorageOptions
from .._transfer.placement import Placement
from . import origins
from .device_map import DeviceMap
from .driving import drive
from .dtensor import MeshRanks
from .filler import Filler, StandIn, Wanted
from .matching import has_loading_code, queue_matches
from .mismatch import some_names
from .offload import holding
from .saved_state import Renaming, SavedState
from .swap import check_movable, flatten_rnns, plain_mode
from .unfilled import guard_unfilled
from .walk import named_tensors


class IncompatibleKeys(Protocol):
    """The named tuple that `load_state_dict` returns."""

    @property
    def missing_keys(self) -> list[str]: ...

    @property
    def unexpected_keys(self) -> list[str]: ...

    def __iter__(self) -> Iterator[list[str]]: ...


def load_into(
    module: torch.nn.Module,
    f: FileLike,
    *,
    device: DeviceLike | None = None,
    dtype: torch.dtype | str | None = None,
    strict: bool = True,
    key: str | None = None,
    rename: Renaming = None,
    host_budget: int | str | None = None,
    verify: bool = True,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    variant: str | None = None,
    device_map: Mapping[str, DeviceLike] | None = None,
) -> IncompatibleKeys:
    """Streams a checkpoint into a module's parameters and buffers, which keep their identity.

    The result is that of `module.load_state_dict`, whose hooks run too. Returns the missing and
    unexpected keys, as that does. If the module has DTensors, every rank of their meshes must call
    this, and each reads only its share.

    Args:
        module: Its tensors may be real, or on the meta device: see `deferred`.
        f: What `load` takes. It is read in safe mode.
        device: Where the whole module goes. By default, tensors stay where they are, and those on
            the meta device go to the CPU.
        dtype: What the floating tensors that are loaded become, but for counts and scales. By
            default they keep their dtype.
        strict: Whether missing and unexpected keys are errors.
        key: The name under which the file holds the state dict, such as "model_state_dict".
        rename: From the file's names to the module's: a dict of names or dotted prefixes, or a
            function, which returns None to skip a tensor.
        host_budget, verify, progress, storage_options, variant: As for `load`.
        device_map: From the module's names or dotted prefixes to devices. The longest match wins,
            and what none matches follows `device`.

    Example:
        >>> torch.save({"net": torch.nn.Linear(2, 3).state_dict(), "epoch": 3}, "train.pt")
        >>> with tensorlift.deferred():
        ...     model = torch.nn.Linear(2, 3)
        >>> tensorlift.load_into(model, "train.pt", key="net", device="cpu")  # or "cuda", "dml"
        <All keys matched successfully>
    """
    return fill_module(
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
        device_map=device_map,
    )


def fill_module(
    module: torch.nn.Module,
    f: FileLike,
    *,
    device: DeviceLike | None,
    dtype: torch.dtype | str | None,
    strict: bool,
    key: str | None,
    rename: Renaming,
    host_budget: int | str | None,
    verify: bool,
    progress: Progress,
    storage_options: StorageOptions,
    variant: str | None,
    device_map: Mapping[str, DeviceLike] | None = None,
    choose_lazy: Callable[[SavedState, Wanted, Settings], StandIn] | None = None,
) -> IncompatibleKeys:
    """`load_into`, which can leave some of the weights in the file."""
    check_movable(module)
    result_type = private.incompatible_keys.get()
    ranks = MeshRanks(module)

    def run() -> IncompatibleKeys:
        with contextlib.ExitStack() as stack:
            with ranks.failing_together():
                stack.enter_context(holding(module))
                _refuse_accelerate_offload(module)
                settings = make_settings(host_budget, verify, dtype)
                opened = OpenedCheckpoint(f, settings.verify, storage_options, variant)
                checkpoint = opened.checkpoint
                by_name = _device_map(module, checkpoint, ranks, device_map)
                wanted = _wanted(checkpoint, ranks, device, by_name, settings)
                settings = dataclasses.replace(settings, cast=None)
                saved = SavedState(checkpoint, key, rename, settings)
                if choose_lazy is not None:
                    _refuse_to_stream(ranks)
                    stand_in = choose_lazy(saved, wanted, settings)
                    wanted = dataclasses.replace(wanted, stand_in=stand_in)
                meter = stack.enter_context(track_progress(progress, checkpoint.name))
                filler = Filler(module, saved, ranks, wanted, settings, meter)
                is_driven = has_loading_code(module)
                if not is_driven:
                    keys = queue_matches(module, saved, filler, strict)
            stack.callback(_record_origins, module, filler, opened)
            if is_driven:
                keys = drive(module, saved, filler, strict, settings)
            filler.flush(is_last=True)
        with plain_mode():
            flatten_rnns(module)
        opened.finish()
        guard_unfilled(module)
        if empty := [name for name, tensor in named_tensors(module) if tensor.is_meta]:
            warn(f"{checkpoint.name}: still on the meta device, without data: {some_names(empty)}")
        result: IncompatibleKeys = result_type(*keys)
        return result

    with releasing_on_error():
        return run()


def _refuse_to_stream(ranks: MeshRanks) -> None:
    if ranks.device_type is not None:
        raise UnsupportedError("a module with DTensors cannot be streamed")


def _refuse_accelerate_offload(module: torch.nn.Module) -> None:
    for path, owner in module.named_modules():
        hook = vars(owner).get("_hf_hook")
        if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])):
            raise UnsupportedError(
                f"accelerate has offloaded {_native.quote(path) if path else 'the module'}, and "
                "would go on using its old weights; load first, and offload afterwards"
            )


def _wanted(
    checkpoint: _native.Checkpoint,
    ranks: MeshRanks,
    device: DeviceLike | None,
    by_name: DeviceMap | None,
    settings: Settings,
) -> Wanted:
    route = None if device is None else _route_to(checkpoint, device)
    if route is not None:
        ranks.check_device(route.device)
    of_meta = HOST if ranks.device_type is None else _route_to(checkpoint, ranks.device_type)
    return Wanted(
        route, by_name, of_meta, None if settings.cast is None else TORCH_DTYPES[settings.cast]
    )


def _device_map(
    module: torch.nn.Module, checkpoint: _native.Checkpoint, ranks: MeshRanks, given: object
) -> DeviceMap | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"device_map is a dict from names to devices, not {given!r}")
    if ranks.device_type is not None:
        raise ArgumentError("the module's DTensors belong on their mesh, so it takes no device_map")
    return DeviceMap(module, {key: _route_to(checkpoint, given[key]) for key in given})


def _route_to(checkpoint: _native.Checkpoint, device: DeviceLike) -> Route:
    spelled = spell_device(device)
    resolve_device(spelled)  # The placement's error would advise a map_location.
    route = Placement(checkpoint, spelled).route(spelled)
    if not route.has_data:
        raise ArgumentError("the meta device cannot hold the data")
    return route


def _record_origins(module: torch.nn.Module, filler: Filler, opened: OpenedCheckpoint) -> None:
    """A stream cannot be read again, and nor can what a hook computed."""
    reopen = opened.way_back()
    origins.record(
        module,
        {
            key: origins.Origin(reopen, name) if name and reopen else None
            for key, (_, name) in filler.filled.items()
        },
    )
