"""The ranks that fill one model of DTensors together."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from .. import _native
from .._base.errors import ArgumentError, Error, UnsupportedError, tensor_label
from .._base.progress import ProgressMeter
from .._base.settings import Settings
from .._checkpoint.fill import fill_tensors
from .._checkpoint.ranks.exchange import gather
from .._checkpoint.ranks.parts import own_part
from .._compat import private
from .._compat.queries import is_dtensor
from .._io.slicing import narrow, slices_of
from .._transfer.tensors import NamedTensors, Replacements

_WHOLE_BYTES = 256 << 10  # Up to this size, a tensor is never worth sharing out in pieces.


class MeshRanks:
    """The process groups of a module's device meshes. Without DTensors, there are none."""

    def __init__(self, module: torch.nn.Module) -> None:
        tensors: list[Any] = [*module.parameters(), *module.buffers()]
        meshes = {id(each.device_mesh): each.device_mesh for each in tensors if is_dtensor(each)}
        self._device_types = {mesh.device_type for mesh in meshes.values()}
        groups = [
            mesh.get_group(axis)
            for mesh in meshes.values()
            if mesh.get_coordinate() is not None
            for axis in range(mesh.ndim)
        ]
        ranks_of = torch.distributed.get_process_group_ranks if groups else None
        self._groups = list({tuple(ranks_of(each)): each for each in groups if ranks_of}.items())

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails on any rank, it raises on all. It must hold no collective call."""
        try:
            yield
        except BaseException as error:
            if self._groups:
                is_ours = isinstance(error, Error) and type(error).__module__ == Error.__module__
                kind = type(error) if is_ours else Error
                text = str(error) if is_ours else f"{type(error).__name__}: {error}"
                self._spread(kind(f"rank {torch.distributed.get_rank()} failed: {text}"))
            raise
        if failure := self._spread(None):
            raise failure

    def _spread(self, failure: BaseException | None) -> BaseException | None:
        for ranks, group in self._groups:
            failure = next(filter(None, gather(failure, ranks, group)), None)
        return failure

    def check_device(self, device: torch.device) -> None:
        if self._device_types and {device.type} != self._device_types:
            raise ArgumentError(f"the module's DTensors belong on their mesh, not on {device}")

    def allocate(self, like: Any, dtype: torch.dtype) -> torch.Tensor:
        """A DTensor of that dtype on its mesh's device: `like` itself, if it is one."""
        is_ready = not like.is_meta and like.dtype == dtype
        return (
            like
            if is_ready
            else torch.empty_like(like, dtype=dtype, device=like.device_mesh.device_type)
        )

    def adopt(self, module: torch.nn.Module, pairs: Replacements) -> None:
        """Through `_apply`, because FSDP has its own references to the shards to keep up."""
        new = {id(tensor): data for tensor, data in pairs}
        if new:
            private.apply.of(module)(lambda tensor: new.get(id(tensor), tensor))

    @property
    def device_type(self) -> str | None:
        return min(self._device_types, default=None)

    def fill(
        self,
        checkpoint: _native.Checkpoint,
        named: NamedTensors,
        settings: Settings,
        meter: ProgressMeter,
    ) -> None:
        """Each rank reads its shards, and its share of the tensors that several ranks hold."""
        if self.device_type is None:
            return fill_tensors(checkpoint, named, settings, meter)
        with self.failing_together():
            shards = {shard.key: shard for shard in self._shards(checkpoint, named)}
        sends = [self._share_out(shards, ranks, group) for ranks, group in self._groups]
        with self.failing_together():
            meter.expect(sum(shard.size_bytes for shard in shards.values()))
            plain = [shard for shard in shards.values() if shard.view]
            sliced = checkpoint.slices([shard.view for shard in plain if shard.view])
            # Pieces of one tensor are told apart by the names that the core gives them.
            names = sliced.tensor_names()
            tensors = [shard.tensor for shard in plain]
            fill_tensors(sliced, list(zip(names, tensors, strict=True)), settings, meter)
            special = [(shard.name, shard.tensor) for shard in shards.values() if not shard.view]
            fill_tensors(checkpoint, special, settings, meter)
        for (_, group), shared in reversed(list(zip(self._groups, sends, strict=True))):
            for tensor, reader in shared:  # As bytes, because gloo lacks several dtypes.
                torch.distributed.broadcast(tensor.view(-1).view(torch.uint8), reader, group)

    def _shards(self, checkpoint: _native.Checkpoint, named: NamedTensors) -> Iterator["_Shard"]:
        views = slices_of(checkpoint, [name for name, _ in named])
        for (name, tensor), view in zip(named, views, strict=True):
            if not is_dtensor(tensor):
                yield _Shard(checkpoint.name, name, tensor.detach(), view)
                continue
            sharded: Any = tensor
            label = f"{checkpoint.name}: {tensor_label(name)}"
            if view is None:
                raise UnsupportedError(f"{label} is not a plain dense tensor, as a DTensor needs")
            if sharded.device_mesh.get_coordinate() is not None:
                own = narrow(view, own_part(sharded, label))[0]
                yield _Shard(checkpoint.name, name, private.local_tensor.of(sharded).detach(), own)

    def _share_out(
        self, shards: dict[Hashable, "_Shard"], ranks: Sequence[int], group: Any
    ) -> list[tuple[torch.Tensor, int]]:
        """Gives each shard that the whole group wants to one rank, and drops it from the others."""
        offered = [
            key
            for key, shard in shards.items()
            if shard.tensor.device.type in self._device_types
            and shard.tensor.is_contiguous()
            and shard.size_bytes
        ]
        offers = gather(offered, ranks, group)
        common = set(offers[0]).intersection(*offers[1:])
        wanted = [shards.pop(key) for key in offers[0] if key in common]
        fair_bytes = max(sum(shard.size_bytes for shard in wanted) // len(ranks), _WHOLE_BYTES)
        pieces = [
            piece
            for shard in wanted
            for piece in (shard.split(len(ranks)) if shard.size_bytes > fair_bytes else [shard])
        ]
        loads = dict.fromkeys(ranks, 0)
        shared = []
        for piece in sorted(pieces, key=lambda piece: -piece.size_bytes):
            reader = min(loads, key=loads.__getitem__)
            loads[reader] += piece.size_bytes
            shared.append((piece.tensor, reader))
            if reader == torch.distributed.get_rank():
                shards[piece.key] = piece
        return shared


@dataclasses.dataclass(frozen=True, eq=False)
class _Shard:
    """A tensor of this rank's, and where in the file its values are."""

    file: str
    name: str
    tensor: torch.Tensor
    view: _native.Slice | None  # None unless the file's tensor is plain.

    @property
    def size_bytes(self) -> int:
        return self.tensor.numel() * self.tensor.element_size()

    @property
    def key(self) -> Hashable:
        """Equal on ranks that want the same bytes."""
        view = self.view and (self.view.offset, self.view.shape, self.view.strides)
        return self.file, self.name, view, str(self.tensor.dtype)

    def split(self, count: int) -> list["_Shard"]:
        if self.view is None:
            return [self]
        step = -(-len(self.tensor) // count)
        cuts = [slice(start, start + step) for start in range(0, len(self.tensor), step)]
        return [
            _Shard(self.file, self.name, self.tensor[cut], narrow(self.view, cut)[0])
            for cut in cuts
        ]
