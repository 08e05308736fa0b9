"""Offloading to "source": drops the weights that their checkpoint can give back."""

import dataclasses

import torch

from . import _filling, _native, _origins, _units
from ._errors import ArgumentError, CorruptError
from ._parking import Named, Pairs
from ._progress import Meter
from ._settings import Settings
from ._swap import is_plain
from ._targets import device_failure


@dataclasses.dataclass
class Dropped:
    """The tensors that one checkpoint holds exactly."""

    checkpoint: _native.Checkpoint
    guards: list[_native.Memory]  # Keep its bytes from being lost to a rewrite.
    named: list[tuple[str, torch.Tensor]]  # By their names in the file.
    homes: list[torch.device]

    def passed_on(self, successors: dict[int, dict[int, torch.Tensor]]) -> "Dropped":
        """With other tensors in place of those whose ids are keys of `successors`."""
        named, homes = [], []
        for (name, old), home in zip(self.named, self.homes, strict=True):
            tensors = successors[id(old)].values() if id(old) in successors else [old]
            named += [(name, tensor) for tensor in tensors]
            homes += [home] * len(tensors)
        return dataclasses.replace(self, named=named, homes=homes)

    def placeholders(self) -> Pairs:
        return [(tensor, _empty_like(tensor, torch.device("meta"))) for _, tensor in self.named]


def _empty_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def drop(module: torch.nn.Module, named: Named, settings: Settings, meter: Meter) -> list[Dropped]:
    """Finds the tensors that can go, by comparing bytes: `.data` changes them without a trace."""
    origins = _origins.look_up(module)
    if not origins:
        raise ArgumentError('to="source" needs a module that tensorlift.load_into has filled')
    candidates: dict[_native.Checkpoint, list[tuple[str, torch.Tensor]]] = {}
    for unit in _units.group(item for item in named if is_plain(item[1])):
        tensor = unit.members[0]
        origin = origins.get(id(tensor))
        # One that shares its memory, or has a gradient, must stay with its companions.
        if origin is not None and len(unit.members) == 1 and tensor.is_leaf and tensor.grad is None:
            candidates.setdefault(origin.checkpoint, []).append((origin.name, tensor))

    dropped = []
    for checkpoint, members in candidates.items():
        shapes = {name: shape for name, _, shape, _ in checkpoint.tensors()}
        members = [(name, tensor) for name, tensor in members if shapes[name] == tensor.shape]
        guards = checkpoint.preserve()
        if guards is None:
            continue
        try:
            same = set(map(id, _filling.unchanged(checkpoint, members, settings, meter)))
        except CorruptError:  # The file has changed since the load.
            continue
        kept = [(name, tensor) for name, tensor in members if id(tensor) in same]
        if kept:
            dropped.append(Dropped(checkpoint, guards, kept, [tensor.device for _, tensor in kept]))
    return dropped


def reload(dropped: Dropped, settings: Settings, meter: Meter) -> Pairs:
    pairs, destinations = [], []
    for (name, tensor), home in zip(dropped.named, dropped.homes, strict=True):
        try:
            data = _empty_like(tensor, home)
        except (RuntimeError, MemoryError) as error:
            subject = f"{dropped.checkpoint.name}: {_units.tensor_subject(name)}"
            raise device_failure(subject, home, error) from error
        pairs.append((tensor, data))
        destinations.append((name, data))
    _filling.fill(dropped.checkpoint, destinations, settings, meter)
    return pairs
