"""Seeds, generators and their state. A device that has no generator of its own uses the CPU's."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import state
from ..device_names import meant
from ..edits import Edits
from .answers import Answer, install_answers, own, replace_class, shown_as_cuda

_FACTORIES = ("rand", "randn", "randint", "randperm", "normal")
_CUDA_STATE_BYTES = 16  # A seed and an offset.


def _has_generator(device: torch.device) -> bool:
    return all(own(device, name) for name in ("get_rng_state", "set_rng_state", "manual_seed"))


def _manual_seed(device: torch.device, /, seed: int) -> None:
    if _has_generator(device):
        own(device, "manual_seed")(seed)
    elif device.type != "cpu":  # Without a GPU, torch's own does nothing.
        torch.default_generator.manual_seed(int(seed))


def _seed(device: torch.device) -> None:
    _manual_seed(device, torch.Generator().seed())


def _initial_seed(device: torch.device, /, *_: Any, **__: Any) -> int:
    return int((own(device, "initial_seed") or torch.initial_seed)())


def _get_state(device: torch.device, /, *_: Any, **__: Any) -> Any:
    return own(device, "get_rng_state")() if _has_generator(device) else torch.get_rng_state()


def _set_state(device: torch.device, /, new_state: torch.Tensor, *_: Any, **__: Any) -> None:
    """A state from a real CUDA GPU cannot be continued elsewhere, so it only gives a seed."""
    new_state = new_state.cpu()
    if new_state.numel() == _CUDA_STATE_BYTES != _get_state(device).numel():
        _manual_seed(device, sum(new_state.clone().view(torch.int64).tolist()) % (1 << 64))
    else:
        (own(device, "set_rng_state") if _has_generator(device) else torch.set_rng_state)(new_state)


def _get_states(device: torch.device) -> list[torch.Tensor]:
    return [] if device.type == "cpu" else [_get_state(device)]


def _set_states(device: torch.device, /, new_states: Iterable[torch.Tensor]) -> None:
    for first in list(new_states)[: len(_get_states(device))]:
        _set_state(device, first)


ANSWERS: dict[str, Answer] = {
    "manual_seed": _manual_seed,
    "manual_seed_all": _manual_seed,
    "seed": _seed,
    "seed_all": _seed,
    "initial_seed": _initial_seed,
    "get_rng_state": _get_state,
    "set_rng_state": _set_state,
    "get_rng_state_all": _get_states,
    "set_rng_state_all": _set_states,
}


def _borrows_generator(spec: Any) -> bool:
    chosen = state.options.device
    if chosen is None or chosen.type in ("cpu", "cuda") or _has_generator(chosen):
        return False
    return spec is not None and torch.device(meant(spec)).type == chosen.type


def _new_generator(original: type, /, device: Any = "cpu") -> Any:
    return original("cpu" if _borrows_generator(device) else meant(device))


def _draw(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A back end need not take the CPU's generator, so the CPU draws for it."""
    generator, device = kwargs.get("generator"), kwargs.get("device")
    if generator is None or "out" in kwargs or not _borrows_generator(device):
        return original(*args, **kwargs)
    is_trained = kwargs.pop("requires_grad", False)
    return original(*args, **{**kwargs, "device": "cpu"}).to(device).requires_grad_(is_trained)


def _fork(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    chosen, kind = shown_as_cuda(), kwargs.get("device_type")
    if chosen is None or len(args) > 2 or kind not in (None, "cuda", chosen.type):
        return original(*args, **kwargs)
    rest = functools.partial(original, enabled=args[1] if args[1:] else kwargs.get("enabled", True))
    if _has_generator(chosen):
        return rest([chosen.index or 0], device_type=chosen.type)
    return rest([], device_type="cuda")


def install(edits: Edits) -> None:
    install_answers(edits, (torch.cuda, torch.cuda.random), ANSWERS)
    replace_class(edits, torch, "Generator", _new_generator)
    for name in _FACTORIES:
        edits.wrap(torch, name, _draw)
    edits.wrap(torch.random, "fork_rng", _fork)
