"""A checkpoint as the state dict of one module: its entries, under the module's names."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .. import _native
from .._base.errors import ArgumentError
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._devices.routes import PrivateCopyRoute
from .._objects.build import build_safely
from .._objects.safe import AllowList
from .._transfer.loading import load_blocks
from .._transfer.placement import Placement

Renaming: TypeAlias = Mapping[str, str] | Callable[[str], str | None] | None

_METADATA = "_metadata"


class SavedState:
    def __init__(
        self, checkpoint: _native.Checkpoint, key: str | None, rename: Renaming, settings: Settings
    ) -> None:
        self.checkpoint, self.key, self.rename = checkpoint, key, rename
        self._settings = settings
        self._prefix = f"{key}." if key else ""
        if isinstance(rename, Mapping):  # Where two keys differ by a final dot, that one wins.
            self._prefixes = {old.rstrip("."): rename[old] for old in sorted(rename, key=len)}
        listed = [saved for saved in checkpoint.tensors() if saved.name.startswith(self._prefix)]
        if key and not listed:
            _native.Request.root(checkpoint, [key])  # Raises, with the keys that there are.
        outside = set(_native.outside_state_dicts(checkpoint))
        self.tensors: dict[str, _native.TensorInfo] = {}
        # Attributes of pickled modules and of tensors. They fill a tensor of the same name.
        self.spare: dict[str, _native.TensorInfo] = {}
        for saved in listed:
            name = self.renamed(saved.name)
            table = self.spare if saved.name in outside else self.tensors
            if name is not None and table.setdefault(name, saved) is not saved:
                raise ArgumentError(
                    f"{checkpoint.name}: both {_native.quote(table[name].name)} and "
                    f"{_native.quote(saved.name)} are renamed to {_native.quote(name)}"
                )

    def renamed(self, saved_name: str) -> str | None:
        """None for an entry that is to be skipped."""
        name = saved_name.removeprefix(self._prefix)
        if not isinstance(self.rename, Mapping):
            return name if self.rename is None else self.rename(name)
        old = name
        while old and old not in self._prefixes:
            old = old.rpartition(".")[0]
        if old not in self._prefixes:
            return name
        parts = self._prefixes[old].strip("."), name[len(old) :].lstrip(".")
        return ".".join(part for part in parts if part)

    @functools.cached_property
    def values(self) -> list[_native.ValueInfo]:
        """The entries that are not tensors."""
        return [
            value
            for value in self._all_values
            if value.name.startswith(self._prefix) and not _is_metadata(value)
        ]

    @functools.cached_property
    def metadata(self) -> dict[str, dict[str, Any]]:
        """What `state_dict()` noted of each module, such as its version, by the module's path."""
        paths = {"": ""} if self.key is None else {self.key: ""}
        for name, saved in self.tensors.items():
            old, new = saved.name, name
            while new:  # A module's path follows those of its tensors.
                old, new = old.rpartition(".")[0], new.rpartition(".")[0]
                paths[old] = new
        found = {}
        for value in filter(_is_metadata, self._all_values):
            start = value.name.removesuffix(_METADATA)
            if not (start.startswith(self._prefix) or self._prefix.startswith(start)):
                continue
            (notes,) = self.read([value.name])
            for path, note in notes.items() if isinstance(notes, dict) else ():
                old = f"{start}{path}".rstrip(".")
                is_unchanged = self.rename is None and old.startswith(self._prefix)
                known = paths.get(old, old.removeprefix(self._prefix) if is_unchanged else None)
                if known is not None and isinstance(note, dict):
                    # `assign=True` leaves this behind in a state dict, and it would untie weights.
                    found[known] = {
                        k: v for k, v in note.items() if k != "assign_to_params_buffers"
                    }
        return found

    def read(self, saved_names: list[str]) -> list[Any]:
        """Whole values, on the CPU, with their large tensors in temporary files."""
        checkpoint = self.checkpoint
        request = _native.request_values(checkpoint, saved_names)
        allowed = AllowList(checkpoint.name, request, can_be_trusted=False)
        placement = Placement(checkpoint, "cpu", cpu_route=PrivateCopyRoute())
        blocks = load_blocks(checkpoint.name, request, placement, self._settings, ProgressMeter())
        return build_safely(blocks, placement, allowed)

    @functools.cached_property
    def _all_values(self) -> list[_native.ValueInfo]:
        return _native.list_values(self.checkpoint)


def _is_metadata(value: _native.ValueInfo) -> bool:
    return value.name.rpartition(".")[2] == _METADATA and not value.holds_tensors


def saved_bytes(entry: _native.TensorInfo) -> int:
    """Zero unless it is dense."""
    if entry.dtype is None or entry.shape is None:
        return 0
    return math.prod(entry.shape) * entry.dtype.size_bytes
