"""tensorlift.load_into."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Protocol

import torch

from .. import _native
from .._base.errors import ArgumentError, releasing_on_error, tensor_label, warn
from .._base.interpreter import uninterrupted
from .._base.progress import Progress, ProgressMeter, track_progress
from .._base.settings import Settings, make_settings
from .._checkpoint.fill import fill_tensors
from .._checkpoint.torch_reader import TorchReader
from .._compat import private
from .._compat.queries import is_dtensor
from .._devices.dtypes import TORCH_DTYPES
from .._devices.failures import device_failure
from .._devices.names import DeviceLike, spell_device
from .._devices.route import Route
from .._devices.routes import HOST, route_for
from .._io.sources import FileLike, OpenedCheckpoint, StorageOptions
from .._transfer.host_memory import InRam
from .._transfer.moves import to_device, to_host
from .._transfer.placement import Placement
from .._transfer.tensors import NamedTensors, Replacements, is_plain
from . import origins
from .dtensor import MeshRanks
from .matching import Match, Renaming, some_names, wrong_shape
from .offload import is_offloaded
from .swap import check_movable, flatten_rnns, plain_mode, replace_all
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
) -> IncompatibleKeys:
    """Streams a checkpoint into a module's parameters and buffers, which keep their identity.

    Names and shapes are checked before anything is written. Returns the missing and unexpected
    keys, as `load_state_dict` does. If the module has DTensors, every rank of their meshes must
    call this, and each reads only its share.

    Args:
        module: Its tensors may be real, or on the meta device: see `deferred`.
        f: What `load` takes. It is read in safe mode.
        device: Where the whole module goes. By default, tensors stay where they are, and those on
            the meta device go to the CPU.
        dtype: What the floating tensors that are loaded become. By default they keep their dtype.
        strict: Whether missing and unexpected keys are errors.
        key: The name under which the file holds the state dict, such as "model_state_dict".
        rename: From the file's names to the module's: a dict of names or dotted prefixes, or a
            function, which returns None to skip a tensor.
        host_budget, verify, progress, storage_options: As for `load`.

    Example:
        >>> torch.save({"net": torch.nn.Linear(2, 3).state_dict(), "epoch": 3}, "train.pt")
        >>> with tensorlift.deferred():
        ...     model = torch.nn.Linear(2, 3)
        >>> tensorlift.load_into(model, "train.pt", key="net", device="cpu")  # or "cuda", "dml"
        <All keys matched successfully>
    """
    check_movable(module)
    result_type = private.incompatible_keys.get()
    ranks = MeshRanks(module)

    def run() -> IncompatibleKeys:
        with ranks.failing_together():
            if is_offloaded(module):
                raise ArgumentError("the module is offloaded; restore it before loading into it")
            settings = make_settings(host_budget, verify, dtype)
            new_dtype = None if settings.cast is None else TORCH_DTYPES[settings.cast]
            settings = dataclasses.replace(settings, cast=None)
            opened = OpenedCheckpoint(f, settings.verify, storage_options)
            checkpoint = opened.checkpoint
            route = None if device is None else _route_to(checkpoint, device)
            match = Match(checkpoint, module, key, rename)
            match.check(strict)
            home: Route = HOST
            if ranks.device_type is not None:
                ranks.materialize(module, match.tensors, route.device if route else None, new_dtype)
                home = _route_to(checkpoint, ranks.device_type)
            pairs, destinations = _prepare(
                checkpoint, module, match, route, home, new_dtype, settings
            )
        with track_progress(progress, checkpoint.name) as meter:
            if ranks.device_type is not None:
                ranks.fill(checkpoint, destinations, settings, meter)
            else:
                meter.expect(match.size_bytes)
                fill_tensors(checkpoint, destinations, settings, meter)
            with ranks.failing_together():
                meter.finish()
        for _, tensor in destinations:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        with uninterrupted():
            replace_all(pairs)
            read_from = {
                id(tensor): origins.Origin(checkpoint, name) if opened.is_file else None
                for name, tensor in match.tensors
            }
            origins.record(module, read_from)
            flatten_rnns(module)
        opened.finish()
        if empty := [name for name, tensor in named_tensors(module) if tensor.is_meta]:
            warn(f"{checkpoint.name}: still on the meta device, without data: {some_names(empty)}")
        result: IncompatibleKeys = result_type(match.missing, match.unexpected)
        return result

    with releasing_on_error(), plain_mode():
        return run()


def _route_to(checkpoint: _native.Checkpoint, device: DeviceLike) -> Route:
    spelled = spell_device(device)
    route = Placement(checkpoint, spelled).route(spelled)
    if not route.has_data:
        raise ArgumentError("the meta device cannot hold the data")
    return route


def _prepare(
    checkpoint: _native.Checkpoint,
    module: torch.nn.Module,
    match: Match,
    route: Route | None,
    home_of_meta: Route,
    dtype: torch.dtype | None,
    settings: Settings,
) -> tuple[Replacements, NamedTensors]:
    """The new data of the tensors that cannot be filled where they are, and all that is to be."""
    plans = []
    for name, tensor in match.tensors:
        home = route or (home_of_meta if tensor.is_meta else route_for(tensor.device))
        wanted = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        label = f"{checkpoint.name}: {tensor_label(name)}"
        home.check_dtype(wanted, functools.partial(str, label))
        plans.append((name, tensor, home, wanted, label))

    pairs: Replacements = []
    destinations = []
    for name, tensor, home, wanted, label in plans:
        if is_dtensor(tensor):
            destinations.append((name, tensor))
        elif not is_plain(tensor):
            (value,) = TorchReader(checkpoint, "cpu", settings).read([name], ProgressMeter())
            if value.shape != tensor.shape:
                raise ArgumentError(wrong_shape(label, value.shape, tensor))
            pairs.append(
                (
                    tensor,
                    to_device([(name, value.to(wanted))], home, None, settings, ProgressMeter())[0][
                        1
                    ],
                )
            )
        elif (tensor.device, tensor.dtype) == (home.device, wanted):
            destinations.append((name, tensor))
        else:
            pairs.append((tensor, _allocate(tensor, home, wanted, label)))
            destinations.append((name, pairs[-1][1]))
    for counter in match.counters:
        if counter.is_meta:
            zero = torch.zeros((), dtype=counter.dtype, device="cpu")
            pairs.append((counter, zero.to((route or home_of_meta).device)))
    if route is not None:
        pairs += _move_the_rest(module, match, route, settings)
    return pairs, destinations


def _allocate(like: torch.Tensor, route: Route, dtype: torch.dtype, label: str) -> torch.Tensor:
    """Keeps an order such as channels-last, where the device can."""
    try:
        if like.is_contiguous() or not route.has_storage:
            return torch.empty(like.shape, dtype=dtype, device=route.device)
        model = torch.empty_strided(like.shape, like.stride(), device="meta")
        strides = torch.empty_like(model).stride()

        return torch.empty_strided(like.shape, strides, dtype=dtype, device=route.device)
    except (RuntimeError, MemoryError) as error:
        raise device_failure(label, route.device, error) from error


def _move_the_rest(
    module: torch.nn.Module, match: Match, route: Route, settings: Settings
) -> Replacements:
    loaded = {id(tensor) for _, tensor in match.tensors}
    rest = {
        id(tensor): (name, tensor)
        for name, tensor in named_tensors(module)
        if id(tensor) not in loaded and not tensor.is_meta and tensor.device != route.device
    }
    elsewhere = [item for item in rest.values() if not item[1].is_cpu]
    on_host = {
        id(tensor): copy for tensor, copy in to_host(elsewhere, InRam(), settings, ProgressMeter())
    }
    staged = {key: on_host.get(key, tensor) for key, (_, tensor) in rest.items()}
    named = [(rest[key][0], tensor) for key, tensor in staged.items()]
    moved = {
        id(tensor): data
        for tensor, data in to_device(named, route, None, settings, ProgressMeter())
    }
    return [(rest[key][1], moved[id(tensor)]) for key, tensor in staged.items()]
