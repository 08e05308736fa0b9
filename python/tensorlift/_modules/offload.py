"""tensorlift.offload, restore and on_device."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from .._base.errors import ArgumentError, releasing_on_error
from .._base.progress import Progress, track_progress
from .._base.settings import make_settings
from .._transfer.host_memory import HostMemory, InPinnedRam, InRam, OnDisk
from .._transfer.moves import to_host
from .._transfer.tensors import is_plain
from . import claims, offloaded
from .claims import Use
from .guards import require_guards
from .offloaded import count_writes, held_among, offload_of
from .source_offload import find_reloadable
from .swap import check_movable, plain_mode, replace_all
from .walk import named_tensors


class _Return(NamedTuple):
    """An offload that `on_device` has undone, and is to repeat when no block needs the module."""

    module: torch.nn.Module
    use: Use
    arguments: dict[str, Any]


_returns: dict[int, _Return] = {}  # By the module's id. Changed under a claim of that module.
_pinned: weakref.WeakKeyDictionary[torch.nn.Module, InPinnedRam] = weakref.WeakKeyDictionary()


def is_offloaded(module: torch.nn.Module) -> bool:
    return offload_of(module) is not None


def holding(module: torch.nn.Module) -> claims.Claim:
    """Keeps other threads from offloading or restoring any of the module in a `with` block.

    It waits for restores in the background, and raises if any of the module is then offloaded.
    """
    offloaded.finish_pending(module)
    use = Use.of(module)

    def check() -> None:
        if is_offloaded(module):
            raise ArgumentError("the module is offloaded; restore it first")
        if offloaded.is_in_an_offload(module):
            raise ArgumentError(
                "this is part of a module that is offloaded; restore that one first"
            )
        if any(map(offloaded.is_in_an_offload, module.modules())):
            raise ArgumentError("a part of the module is offloaded; restore that part first")
        if held_among(use.members.values()):
            raise ArgumentError(
                "the module shares a tensor with one that is offloaded; restore that one first"
            )

    return claims.claimed(use, check=check)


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
    as it was. It waits for other threads' calls on the module, and for their `on_device` blocks.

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
    arguments = {"to": to, "pin": pin, "host_budget": host_budget}
    offloaded.finish_pending(module)
    use = Use.of(module)

    def is_in_use() -> bool:
        return not all(block.is_mine() for block in claims.blocks_over(use))

    # Two threads that are both in blocks could wait for each other. Nor is there any point in
    # waiting for a block that ends by offloading the module.
    def is_ready() -> bool:
        return not is_in_use() or claims.is_in_a_block() or id(module) in _returns

    with releasing_on_error(), claims.claimed(use, is_ready):
        if is_offloaded(module):
            raise ArgumentError("the module is already offloaded")
        if is_in_use():
            raise ArgumentError("another thread is using the module in an on_device block")
        _offload(module, use, arguments, progress)


def _offload(
    module: torch.nn.Module, use: Use, arguments: dict[str, Any], progress: Progress
) -> None:
    offloaded.refuse_reentry(use)
    to, pin = arguments["to"], arguments["pin"]
    settings = make_settings(arguments["host_budget"], True)
    if to == "source":
        require_guards()

    def run() -> set[torch.device]:
        held = held_among(use.members.values())
        free = [item for item in named_tensors(module) if id(item[1]) not in held]
        named = [
            (name, tensor)
            for name, tensor in offloaded.with_gradients(free)
            if not tensor.is_meta and not (tensor.is_cpu and (to == "cpu" or _is_shared(tensor)))
        ]
        homes = {name: tensor.device for name, tensor in named}
        disk = None if to == "cpu" else OnDisk()
        memory: HostMemory = disk or (_pinned.setdefault(module, InPinnedRam()) if pin else InRam())
        with track_progress(progress, "offload") as meter:
            meter.expect(offloaded.size_bytes(named))
            dropped = find_reloadable(module, named, settings, meter) if to == "source" else []
            pairs = [pair for group in dropped for pair in group.placeholders()]
            gone = {id(tensor) for tensor, _ in pairs}
            pairs += to_host(
                [item for item in named if id(item[1]) not in gone], memory, settings, meter
            )
            meter.finish()
        holders = {name: tensor for name, tensor in free if id(tensor) in gone}
        state = offloaded.Offload(weakref.ref(module), arguments, homes, disk, dropped, holders)
        moved = {id(tensor) for _, tensor in named}
        with claims.in_one_step():
            replace_all(pairs)
            state.versions = {name: count_writes(tensor) for name, tensor in holders.items()}
            offloaded.add(state, module, (tensor for _, tensor in free if id(tensor) in moved))
            if not pin:
                _pinned.pop(module, None)
        return set(homes.values())

    with plain_mode():
        devices = run()
    # Allocators keep what is freed, for this process alone.
    for kind in {device.type for device in devices}:
        if empty_cache := getattr(getattr(torch, kind, None), "empty_cache", None):
            empty_cache()


def _is_shared(tensor: torch.Tensor) -> bool:
    """Whether other processes may be using its memory, as after `share_memory()`."""
    return is_plain(tensor) and bool(tensor.is_shared())


def restore(
    module: torch.nn.Module,
    *,
    background: bool = False,
    host_budget: int | str | None = None,
    progress: Progress = None,
) -> None:
    """Moves an offloaded module back to its devices. Does nothing to one that has all its tensors.

    After a failure the module is still offloaded, and the call can be repeated. Any thread may call
    it, and so may a forward pre-hook.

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
    _finish_others(module)
    use = Use.of(module)
    with releasing_on_error(), claims.claimed(use):
        state = _own_offload(module)
        if state is None or not background:
            offloaded.bring_back(module, use, host_budget, progress)
        elif state.pending is None or state.pending.is_lost():
            offloaded.refuse_reentry(use)
            settings = make_settings(host_budget or state.arguments["host_budget"], True)
            offloaded.start_restore(state, settings, progress)
        if not any(block.is_mine() for block in claims.blocks_over(use)):
            # The caller counts on the weights, so the end of another thread's block leaves them.
            _returns.pop(id(module), None)


def _finish_others(module: torch.nn.Module) -> None:
    own = offload_of(module)
    offloaded.refuse_own_thread(own)
    offloaded.finish_pending(module, but=own)


def _own_offload(module: torch.nn.Module) -> offloaded.Offload | None:
    state = offload_of(module)
    if state is None and offloaded.is_in_an_offload(module):
        raise ArgumentError("this is part of a module that was offloaded; restore that one")
    return state


@contextlib.contextmanager
def on_device(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Restores an offloaded module for the block, then offloads it again in the same way.

    A module that is not offloaded is left as it is. Blocks may nest, and overlap in several
    threads: the last to end offloads the module.

    Example:
        >>> model = torch.nn.Linear(2, 3)
        >>> tensorlift.offload(model, to="disk")
        >>> with tensorlift.on_device(model):
        ...     model(torch.ones(2)).shape
        torch.Size([3])
    """
    _finish_others(module)
    use = Use.of(module)
    try:
        with releasing_on_error(), claims.claimed(use):
            state = _own_offload(module)
            claims.open_block(use)
            offloaded.bring_back(module, use, None, None)
            if state is not None:
                _returns[id(module)] = _Return(module, Use(use.members), state.arguments)
        yield module
    finally:
        claims.close_block(use)
        with contextlib.ExitStack() as stack:  # All of them, although one may fail.
            for each in _returns.copy().values():
                if each.use.overlaps(use):
                    stack.callback(_offload_again, each)


def _offload_again(due: _Return) -> None:
    module = due.module
    if claims.blocks_over(due.use):  # The end of that block will see to it.
        return
    use = Use.of(module)
    with releasing_on_error(), claims.claimed(use):
        if _returns.get(id(module)) is due and not claims.blocks_over(due.use):
            del _returns[id(module)]
            if not is_offloaded(module):
                _offload(module, use, due.arguments, None)
