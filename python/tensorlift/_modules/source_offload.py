"""Offloading to "source": drops the weights that their checkpoint can give back."""

import dataclasses

import torch

from .. import _native
from .._base.errors import ArgumentError, CorruptError, tensor_label
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._checkpoint.fill import fill_tensors, find_unchanged
from .._devices.failures import TRANSFER_ERRORS, device_failure
from .._io.sources import Reopen
from .._transfer.storage_groups import group_by_storage
from .._transfer.tensors import NamedTensors, Replacements, is_plain
from . import origins


@dataclasses.dataclass
class Reloadable:
    """The tensors that one checkpoint holds exactly."""

    checkpoint: _native.Checkpoint  # A snapshot, which guards its files and checks their bytes.
    named: list[tuple[str, torch.Tensor]]  # By their names in the file.
    homes: list[torch.device]

    def passed_on(self, successors: dict[int, dict[int, torch.Tensor]]) -> "Reloadable":
        """With other tensors in place of those whose ids are keys of `successors`."""
        named, homes = [], []
        for (name, old), home in zip(self.named, self.homes, strict=True):
            tensors = successors[id(old)].values() if id(old) in successors else [old]
            named += [(name, tensor) for tensor in tensors]
            homes += [home] * len(tensors)
        return dataclasses.replace(self, named=named, homes=homes)

    def placeholders(self) -> Replacements:
        return [(tensor, _empty_like(tensor, torch.device("meta"))) for _, tensor in self.named]


def _empty_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def find_reloadable(
    module: torch.nn.Module, named: NamedTensors, settings: Settings, meter: ProgressMeter
) -> list[Reloadable]:
    """Finds the tensors that can go, by comparing bytes: `.data` changes them without a trace."""
    known = origins.look_up(module)
    if not known:
        raise ArgumentError('to="source" needs a module that tensorlift.load_into has filled')
    candidates: dict[Reopen, list[tuple[str, torch.Tensor]]] = {}
    for group in group_by_storage(item for item in named if is_plain(item[1])):
        tensor = group.tensors[0]
        origin = known.get(id(tensor))
        # One that shares its memory, or has a gradient, must stay with its companions.
        if (
            origin is not None
            and len(group.tensors) == 1
            and tensor.is_leaf
            and tensor.grad is None
        ):
            candidates.setdefault(origin.reopen, []).append((origin.name, tensor))

    groups = (_matching(*item, _verifying(settings), meter) for item in candidates.items())
    return [group for group in groups if group is not None]


def _matching(
    reopen: Reopen, named: NamedTensors, settings: Settings, meter: ProgressMeter
) -> Reloadable | None:
    if (checkpoint := reopen()) is None:
        return None
    try:
        present = {saved.name for saved in checkpoint.tensors()}  # It may be another file by now.
        names = list(dict.fromkeys(name for name, _ in named if name in present))
        snapshot = checkpoint.snapshot(names, settings.host_budget)
        shapes = {saved.name: saved.shape for saved in snapshot.tensors()}
        members = [(name, tensor) for name, tensor in named if shapes.get(name) == tensor.shape]
        same = set(map(id, find_unchanged(snapshot, members, settings, meter)))
    except CorruptError:  # The file has changed since the load.
        return None
    kept = [(name, tensor) for name, tensor in members if id(tensor) in same]
    return Reloadable(snapshot, kept, [tensor.device for _, tensor in kept]) if kept else None


def _verifying(settings: Settings) -> Settings:
    """Only its checksums tell a snapshot that its file has changed."""
    return dataclasses.replace(settings, verify=True)


def reload(group: Reloadable, settings: Settings, meter: ProgressMeter) -> Replacements:
    pairs, destinations = [], []
    for (name, tensor), home in zip(group.named, group.homes, strict=True):
        try:
            data = _empty_like(tensor, home)
        except TRANSFER_ERRORS as error:
            label = f"{group.checkpoint.name}: {tensor_label(name)}"
            raise device_failure(label, home, error) from error
        pairs.append((tensor, data))
        destinations.append((name, data))
    fill_tensors(group.checkpoint, destinations, _verifying(settings), meter)
    return pairs
