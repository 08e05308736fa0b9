"""tensorlift.load_into."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import _IncompatibleKeys

from . import _devices, _filling, _native, _origins
from ._blocks import DTYPES, HOST
from ._devices import DeviceLike
from ._errors import ArgumentError, UnsupportedError, releasing_on_error, some_of, warn
from ._offload import is_offloaded
from ._parking import Pairs, Ram, park, unpark
from ._placement import Placement
from ._progress import Meter, Progress, metering
from ._settings import Settings, make_settings
from ._sources import FileLike, Opened, StorageOptions
from ._swap import (
    check_movable,
    flatten_rnns,
    is_plain,
    is_wrapper,
    plain_mode,
    replace_all,
    uninterrupted,
)
from ._targets import Route, Target, device_failure, target_for
from ._team import Team, is_dtensor
from ._torch_reader import TorchReader
from ._units import tensor_subject
from ._views import check_dtype
from ._walk import named_tensors

Renaming = Mapping[str, str] | Callable[[str], str | None] | None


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
) -> _IncompatibleKeys:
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
    """
    check_movable(module)
    team = Team(module)

    def run() -> _IncompatibleKeys:
        with team.agreeing():
            if is_offloaded(module):
                raise ArgumentError("the module is offloaded; restore it before loading into it")
            settings = make_settings(host_budget, verify, dtype)
            new_dtype = None if settings.cast is None else DTYPES[settings.cast]
            settings = dataclasses.replace(settings, cast=None)
            opened = Opened(f, settings.verify, storage_options)
            checkpoint = opened.checkpoint
            target = None if device is None else _target(checkpoint, device)
            match = _Match(checkpoint, module, key, rename)
            match.check(strict)
            home = HOST
            if team.device_type is not None:
                team.materialize(
                    module, match.tensors, target.device if target else None, new_dtype
                )
                home = _target(checkpoint, team.device_type)
            pairs, destinations = _prepare(
                checkpoint, module, match, target, home, new_dtype, settings
            )
        with metering(progress, checkpoint.name) as meter:
            if team.device_type is not None:
                team.fill(checkpoint, destinations, settings, meter)
            else:
                meter.expect(match.size_bytes)
                _filling.fill(checkpoint, destinations, settings, meter)
            with team.agreeing():
                meter.finish()
        for _, tensor in destinations:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        with uninterrupted():
            replace_all(pairs)
            origins = {
                id(tensor): _origins.Origin(checkpoint, name) if opened.is_file else None
                for name, tensor in match.tensors
            }
            _origins.record(module, origins)
            flatten_rnns(module)
        opened.finish()
        if empty := [name for name, tensor in named_tensors(module) if tensor.is_meta]:
            warn(f"{checkpoint.name}: still on the meta device, without data: {_some(empty)}")
        return _IncompatibleKeys(match.missing, match.unexpected)

    with releasing_on_error(), plain_mode():
        return run()


def _target(checkpoint: _native.Checkpoint, device: DeviceLike) -> Target:
    spelled = _devices.spell(device)
    target = Placement(checkpoint, spelled).target(spelled)
    if target.route is Route.META:
        raise ArgumentError("the meta device cannot hold the data")
    return target


def _renamed(name: str, rename: Renaming) -> str | None:
    if rename is None or callable(rename):
        return name if rename is None else rename(name)
    matches = [old for old in rename if f"{name}.".startswith(old.rstrip(".") + ".") or not old]
    if not matches:
        return name
    old = max(matches, key=len)
    parts = (rename[old].strip("."), name[len(old) :].lstrip("."))
    return ".".join(part for part in parts if part)


def _wrong_shape(subject: str, shape: Any, tensor: torch.Tensor) -> str:
    return f"{subject} has shape {list(shape)}, but the module's has {list(tensor.shape)}"


def _some(names: list[str]) -> str:
    return some_of([_native.quote(name) for name in names])


class _Match:
    """Pairs the file's tensors with the module's."""

    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        module: torch.nn.Module,
        key: str | None,
        rename: Renaming,
    ) -> None:
        self._name = checkpoint.name
        slots = module.state_dict(keep_vars=True)
        _refuse_hooked(slots, module)
        self._wrong: list[str] = []
        self._seen: set[str] = set()
        self.unexpected: list[str] = []
        self.size_bytes = 0
        filled: dict[int, tuple[str, torch.Tensor]] = {}
        prefix = f"{key}." if key else ""
        listed = [row for row in checkpoint.tensors() if row[0].startswith(prefix)]
        if key and not listed:
            _native.Request.root(checkpoint, [key])  # Raises, with the keys that there are.
        for full_name, dtype, shape, storage in listed:
            name = _renamed(full_name.removeprefix(prefix), rename)
            if name is None:
                continue
            if name not in slots:
                self.unexpected.append(name)
                continue
            self._check_one(name, slots[name], shape, storage)
            if id(slots[name]) not in filled and dtype is not None:
                self.size_bytes += slots[name].numel() * _native.DTYPES[dtype][1]
            filled[id(slots[name])] = full_name, slots[name]  # Of tied names, the last wins.
        self.tensors = list(filled.values())
        absent = {name: tensor for name, tensor in slots.items() if id(tensor) not in filled}
        # Files from before torch 0.4.1, such as torchvision's ResNets, lack these counters.
        self.counters = [
            owner.num_batches_tracked
            for owner in module.modules()
            if isinstance(owner, _NormBase) and owner.num_batches_tracked is not None
        ]
        if any(id(counter) in filled for counter in self.counters):
            self.counters = []
        excused = set(map(id, self.counters))
        self.missing = [name for name, tensor in absent.items() if id(tensor) not in excused]

    def _check_one(self, name: str, tensor: torch.Tensor, shape: Any, storage: int | None) -> None:
        subject = tensor_subject(name)
        if name in self._seen:
            self._wrong.append(f"two of the file's tensors are renamed to {subject}")
        elif shape is not None and storage is None:
            self._wrong.append(f"{subject} was saved on the meta device, without data")
        elif shape is not None and shape != tensor.shape and (shape, tensor.shape) != ((1,), ()):
            self._wrong.append(_wrong_shape(subject, shape, tensor))
        self._seen.add(name)

    def check(self, strict: bool) -> None:
        problems = self._wrong[:8]
        for kind, names in (("missing", self.missing), ("unexpected", self.unexpected)):
            if strict and names:
                problems.append(f"{kind} keys: {_some(names)}")
        if problems:
            raise ArgumentError(f"{self._name} does not fit the module: {'; '.join(problems)}")


def _refuse_hooked(slots: dict[str, Any], module: torch.nn.Module) -> None:
    """A state dict entry that is computed, not held, can only be set by the module's own code."""
    held = {id(tensor) for _, tensor in named_tensors(module)}
    for name, value in slots.items():
        is_opaque = isinstance(value, torch.Tensor) and is_wrapper(value) and not is_dtensor(value)
        if id(value) not in held or is_opaque or torch.nn.parameter.is_lazy(value):
            raise UnsupportedError(
                f"{_native.quote(name)} is not an ordinary parameter or buffer; "
                "use module.load_state_dict(tensorlift.load(f, mmap=True))"
            )


def _prepare(
    checkpoint: _native.Checkpoint,
    module: torch.nn.Module,
    match: _Match,
    target: Target | None,
    home_of_meta: Target,
    dtype: torch.dtype | None,
    settings: Settings,
) -> tuple[Pairs, _filling.Named]:
    """The new data of the tensors that cannot be filled where they are, and all that is to be."""
    plans = []
    for name, tensor in match.tensors:
        home = target or (home_of_meta if tensor.is_meta else target_for(tensor.device))
        wanted = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        subject = f"{checkpoint.name}: {tensor_subject(name)}"
        check_dtype(wanted, home, functools.partial(str, subject))
        plans.append((name, tensor, home, wanted, subject))

    pairs: Pairs = []
    destinations = []
    for name, tensor, home, wanted, subject in plans:
        if is_dtensor(tensor):
            destinations.append((name, tensor))
        elif not is_plain(tensor):
            (value,) = TorchReader(checkpoint, "cpu", settings).read([name], Meter())
            if value.shape != tensor.shape:
                raise ArgumentError(_wrong_shape(subject, value.shape, tensor))
            pairs.append(
                (tensor, unpark([(name, value.to(wanted))], home, None, settings, Meter())[0][1])
            )
        elif (tensor.device, tensor.dtype) == (home.device, wanted):
            destinations.append((name, tensor))
        else:
            pairs.append((tensor, _allocate(tensor, home, wanted, subject)))
            destinations.append((name, pairs[-1][1]))
    for counter in match.counters:
        if counter.is_meta:
            zero = torch.zeros((), dtype=counter.dtype, device="cpu")
            pairs.append((counter, zero.to((target or home_of_meta).device)))
    if target is not None:
        pairs += _move_the_rest(module, match, target, settings)
    return pairs, destinations


def _allocate(like: torch.Tensor, target: Target, dtype: torch.dtype, subject: str) -> torch.Tensor:
    """Keeps an order such as channels-last, where the device can."""
    try:
        if like.is_contiguous() or not target.has_storage:
            return torch.empty(like.shape, dtype=dtype, device=target.device)
        model = torch.empty_strided(like.shape, like.stride(), device="meta")
        strides = torch.empty_like(model).stride()

        return torch.empty_strided(like.shape, strides, dtype=dtype, device=target.device)
    except (RuntimeError, MemoryError) as error:
        raise device_failure(subject, target.device, error) from error


def _move_the_rest(
    module: torch.nn.Module, match: _Match, target: Target, settings: Settings
) -> Pairs:
    loaded = {id(tensor) for _, tensor in match.tensors}
    rest = {
        id(tensor): (name, tensor)
        for name, tensor in named_tensors(module)
        if id(tensor) not in loaded and not tensor.is_meta and tensor.device != target.device
    }
    elsewhere = [item for item in rest.values() if not item[1].is_cpu]
    on_host = {id(tensor): copy for tensor, copy in park(elsewhere, Ram(), settings, Meter())}
    staged = {key: on_host.get(key, tensor) for key, (_, tensor) in rest.items()}
    named = [(rest[key][0], tensor) for key, tensor in staged.items()]
    moved = {id(tensor): data for tensor, data in unpark(named, target, None, settings, Meter())}
    return [(rest[key][1], moved[id(tensor)]) for key, tensor in staged.items()]
