"""tensorlift.offload, restore and on_device."""

import contextlib
import dataclasses
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import torch

from .._base.errors import ArgumentError, Error, releasing_on_error
from .._base.interpreter import uninterrupted
from .._base.progress import Progress, track_progress
from .._base.settings import Settings, make_settings
from .._devices import streams
from .._devices.routes import route_for
from .._transfer.host_memory import HostMemory, InPinnedRam, InRam, OnDisk
from .._transfer.moves import to_device, to_host
from .._transfer.tensors import Replacements
from .source_offload import Reloadable, find_reloadable, reload
from .swap import check_movable, flatten_rnns, plain_mode, replace_all
from .walk import named_tensors


@dataclasses.dataclass
class _Offloaded:
    """Must not refer to its module, or the module would never be freed."""

    arguments: dict[str, Any]
    homes: dict[str, torch.device]  # By name, which outlasts a tensor that the caller replaces.
    disk: OnDisk | None
    dropped: list[Reloadable]
    holders: dict[str, torch.Tensor]  # The dropped tensors, by each of their names in the module.
    guards: list[Any] = dataclasses.field(default_factory=list)
    pending: Future[Replacements] | None = None
    lock: Any = dataclasses.field(default_factory=threading.RLock)


_offloaded: weakref.WeakKeyDictionary[torch.nn.Module, _Offloaded] = weakref.WeakKeyDictionary()
_pinned: weakref.WeakKeyDictionary[torch.nn.Module, InPinnedRam] = weakref.WeakKeyDictionary()
_LOST: Future[Replacements] = Future()  # Stands for a restore whose thread a fork has left behind.


def _forget_other_threads() -> None:
    for state in list(_offloaded.values()):
        state.lock = threading.RLock()
        if state.pending is not None:
            state.pending = _LOST


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_other_threads)


def is_offloaded(module: torch.nn.Module) -> bool:
    return module in _offloaded


def offload(
    module: torch.nn.Module,
    to: Literal["cpu", "disk", "source"] = "cpu",
    *,
    pin: bool = False,
    host_budget: int | str | None = None,
    progress: Progress = None,
) -> None:
    """Moves all of a module's tensors off their devices, until `restore`.

    The tensors keep their identity, so ties and optimizers survive. After a failure the module is
    as it was.

    Args:
        to: "cpu" for RAM. "disk" for a temporary file. "source" drops the weights that still equal
            those in the file that `load_into` read, and sends the others to disk.
        pin: With "cpu": keeps the RAM for the next offload, pinned if the module is on CUDA.
        host_budget, progress: As for `load`.

    An optimizer's own state is not the module's, and stays where it is.

    Example:
        >>> model = torch.nn.Linear(2, 2)  # On any device.
        >>> weight = model.weight
        >>> tensorlift.offload(model, to="disk")
        >>> tensorlift.restore(model)
        >>> model.weight is weight
        True
    """
    check_movable(module)
    if to not in ("cpu", "disk", "source"):
        raise ArgumentError(f'to is "cpu", "disk" or "source", not {to!r}')
    if pin and to != "cpu":
        raise ArgumentError('pin=True goes with to="cpu"')
    if module in _offloaded and _offloaded[module].pending is not None:
        restore(module)
    if module in _offloaded:
        raise ArgumentError("the module is already offloaded")
    settings = make_settings(host_budget, True)

    def run() -> set[torch.device]:
        named = [
            (name, tensor)
            for name, tensor in _all_tensors(module)
            if not tensor.is_meta and not (to == "cpu" and tensor.is_cpu)
        ]
        homes = {name: tensor.device for name, tensor in named}
        disk = None if to == "cpu" else OnDisk()
        memory: HostMemory = disk or (_pinned.setdefault(module, InPinnedRam()) if pin else InRam())
        with track_progress(progress, "offload") as meter:
            meter.expect(_size_bytes(named))
            dropped = find_reloadable(module, named, settings, meter) if to == "source" else []
            pairs = [pair for group in dropped for pair in group.placeholders()]
            gone = {id(tensor) for tensor, _ in pairs}
            pairs += to_host(
                [item for item in named if id(item[1]) not in gone], memory, settings, meter
            )
            meter.finish()
        holders = {name: tensor for name, tensor in named_tensors(module) if id(tensor) in gone}
        with uninterrupted():
            replace_all(pairs)
            arguments = {"to": to, "pin": pin, "host_budget": host_budget}
            state = _offloaded[module] = _Offloaded(arguments, homes, disk, dropped, holders)
            if gone:
                _guard(module, state)
            if not pin:
                _pinned.pop(module, None)
        return set(homes.values())

    with releasing_on_error(), plain_mode():
        devices = run()
    # Allocators keep what is freed, for this process alone.
    for kind in {device.type for device in devices}:
        if empty_cache := getattr(getattr(torch, kind, None), "empty_cache", None):
            empty_cache()


def restore(
    module: torch.nn.Module,
    *,
    background: bool = False,
    host_budget: int | str | None = None,
    progress: Progress = None,
) -> None:
    """Moves an offloaded module back to its devices. Does nothing to any other.

    After a failure the module is still offloaded, and the call can be repeated.

    Args:
        background: Returns at once. Calling the module, or `restore` again, waits for the end, and
            raises any failure. Leave the module's tensors alone until then.
        host_budget, progress: As for `load`. The budget is by default that of the offload.

    Example:
        >>> model = torch.nn.Linear(2, 3)
        >>> tensorlift.offload(model, to="disk")
        >>> tensorlift.restore(model, background=True)
        >>> model(torch.ones(2)).shape  # Waits for the weights.
        torch.Size([3])
    """
    state = _offloaded.get(module)
    if state is None:
        if any(module in whole.modules() for whole in list(_offloaded)):
            raise ArgumentError("this is part of a module that was offloaded; restore that one")
        return
    with releasing_on_error(), state.lock:
        if module not in _offloaded:  # Another thread was first.
            return
        if state.pending is _LOST:
            state.pending = None
        if state.pending is None:
            settings = make_settings(host_budget or state.arguments["host_budget"], True)
            fetch = _fetcher(module, state, settings, progress)
            if not background:
                _commit(module, state, fetch())
                return
            pool = ThreadPoolExecutor(1, "tensorlift-restore")
            state.pending = pool.submit(
                _after, streams.carry_over(set(state.homes.values())), fetch
            )
            pool.shutdown(wait=False)
            _guard(module, state)
        elif not background:
            state.pending.exception()  # Ctrl-C ends this wait, not the work.
            pending, state.pending = state.pending, None
            if not state.dropped:
                _unguard(state)
            _commit(module, state, pending.result())


@contextlib.contextmanager
def on_device(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Restores an offloaded module for the block, then offloads it again in the same way.

    A module that is not offloaded is left as it is.

    Example:
        >>> model = torch.nn.Linear(2, 3)
        >>> tensorlift.offload(model, to="disk")
        >>> with tensorlift.on_device(model):
        ...     model(torch.ones(2)).shape
        torch.Size([3])
    """
    arguments = _offloaded[module].arguments if module in _offloaded else None
    restore(module)
    try:
        yield module
    finally:
        if arguments is not None and module not in _offloaded:
            offload(module, **arguments)


def _all_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Each once, with its gradient."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named_tensors(module):
        found.setdefault(id(tensor), (name, tensor))
        if tensor.is_leaf and tensor.grad is not None:
            found.setdefault(id(tensor.grad), (f"{name}.grad", tensor.grad))
    return list(found.values())


def _size_bytes(named: list[tuple[str, torch.Tensor]]) -> int:
    return sum(t.numel() * t.element_size() for _, t in named if t.layout == torch.strided)


def _fetcher(
    module: torch.nn.Module, state: _Offloaded, settings: Settings, progress: Progress
) -> Callable[[], Replacements]:
    """The slow part of a restore, which changes nothing, and which any thread can run."""
    by_home: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
    for name, tensor in _all_tensors(module):
        home = state.homes.get(name) or state.homes.get(name.removesuffix(".grad"))
        if home is not None and tensor.is_cpu:
            by_home.setdefault(home, []).append((name, tensor))
    # `.half()` and its like replace a buffer with another, which is as much in need of the data.
    successors: dict[int, dict[int, torch.Tensor]] = {}
    for name, tensor in named_tensors(module) if state.holders else ():
        old = state.holders.get(name)
        if old is not None and tensor.is_meta and tensor.shape == old.shape:
            successors.setdefault(id(old), {})[id(tensor)] = tensor
    disk, dropped = state.disk, [group.passed_on(successors) for group in state.dropped]

    def fetch() -> Replacements:
        with plain_mode(), track_progress(progress, "restore") as meter:
            meter.expect(
                sum(map(_size_bytes, [*by_home.values(), *(group.named for group in dropped)]))
            )
            pairs = [pair for group in dropped for pair in reload(group, settings, meter)]
            for home, named in by_home.items():
                pairs += to_device(named, route_for(home), disk, settings, meter)
            meter.finish()
            return pairs

    return fetch


def _after(prepare: Callable[[], None], fetch: Callable[[], Replacements]) -> Replacements:
    prepare()
    return fetch()


def _commit(module: torch.nn.Module, state: _Offloaded, pairs: Replacements) -> None:
    with plain_mode(), uninterrupted():
        replace_all(pairs)
        _unguard(state)
        del _offloaded[module]
        flatten_rnns(module)


def _guard(module: torch.nn.Module, state: _Offloaded) -> None:
    """Some operators take meta weights with real inputs, and return garbage."""
    root = weakref.ref(module)

    def check(*_arguments: Any) -> None:
        owner = root()
        current = None if owner is None else _offloaded.get(owner)
        if owner is None or current is None or current.pending is None:
            raise Error(
                'the module is offloaded to "source", so it has no weights; call '
                "tensorlift.restore(module), or use `with tensorlift.on_device(module):`"
            )
        restore(owner)

    if not state.guards:
        for child in module.modules():
            state.guards.append(child.register_forward_pre_hook(check, prepend=True))
            state.guards.append(child.register_state_dict_pre_hook(check))


def _unguard(state: _Offloaded) -> None:
    while state.guards:
        state.guards.pop().remove()
