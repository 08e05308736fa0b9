"""tensorlift.safe_open: safetensors' interface, for every format."""

import dataclasses
import functools
import itertools
import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from .. import _native
from .._base.background import Background
from .._base.errors import ArgumentError, UnsupportedError, release_frames, tensor_label
from .._base.interpreter import require_torch
from .._base.progress import ProgressMeter
from .._base.settings import Settings, make_settings
from .._io.sources import FileLike, OpenedCheckpoint, StorageOptions
from .dlpack_reader import DlpackReader
from .prefetch import Plan, PrefetchLoader, checked_plan
from .reader import Reader


class TensorMeta(NamedTuple):
    """A tensor's entry in a safetensors header."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class Slice:
    """What `get_slice` returns. Indexing it reads about the bytes that are picked."""

    def __init__(
        self, file: "safe_open", name: str, dtype: _native.DType, shape: tuple[int, ...]
    ) -> None:
        self._file, self._name, self._dtype, self._shape = file, name, dtype, shape

    def get_shape(self) -> list[int]:
        """The shape of the whole tensor. As in safetensors, it counts float4 values, not pairs."""
        return _native.header_shape(self._dtype, self._shape)

    def get_dtype(self) -> str:
        """The saved dtype's code in safetensors, or its torch name if it has none."""
        return self._dtype.safetensors_code or self._dtype.name

    def __getitem__(self, index: Any) -> Any:
        return self._file._read(self._file._open_reader().read_part, self._name, index)


class safe_open:
    """Opens a checkpoint of any format, and reads its tensors by name, in safe mode.

    Threads may share it. Each tensor owns its memory, and outlives the file.

    Args:
        f: What `tensorlift.load` takes. A file object must stay open.
        framework: "pt" or "torch"; or, without torch, "np" or "numpy", or "dlpack" for arrays
            that the `from_dlpack` of JAX, CuPy and others takes.
        device: Where tensors go.
        dtype, host_budget, verify, storage_options, variant, packed: As for `tensorlift.load`.
        filename: safetensors' name for `f`.
        backend: Accepted from callers of safetensors, and has no effect.

    Example:
        >>> torch.save({"w": torch.eye(2), "b": torch.zeros(2)}, "model.pt")
        >>> with tensorlift.safe_open("model.pt", device="cpu") as file:  # or "cuda", "dml"
        ...     file.keys()
        ...     file.get_tensor("b")
        ...     file.get_slice("w")[1]
        ...     [name for name, tensor in file.tensors()]
        ['b', 'w']
        tensor([0., 0.])
        tensor([0., 1.])
        ['w', 'b']
    """

    def __init__(
        self,
        f: FileLike | None = None,
        framework: str = "pt",
        device: Any = "cpu",
        *,
        dtype: Any = None,
        host_budget: int | str | None = None,
        verify: bool = True,
        storage_options: StorageOptions = None,
        variant: str | None = None,
        packed: bool = False,
        filename: FileLike | None = None,
        backend: str | None = None,
    ) -> None:
        settings = dataclasses.replace(make_settings(host_budget, verify, dtype), unshared=True)
        source: Any = filename if f is None else f
        opened = OpenedCheckpoint(source, settings.verify, storage_options, variant, packed)
        checkpoint = opened.checkpoint
        self._name = checkpoint.name
        self._batch_bytes = settings.host_budget // 4
        self._names = checkpoint.tensor_names()
        self._checkpoint: _native.Checkpoint | None = checkpoint
        self._framework, self._settings = framework, settings
        self._reader: Reader | None = self._reader_for(checkpoint, device)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the file, once the reads in progress are over."""
        self._reader = self._checkpoint = None

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        """The names in the file's order."""
        self._open_reader()
        return list(self._names)

    def metadata(self) -> dict[str, Any] | None:
        """A safetensors file's text, or a GGUF file's keys and values; or else None."""
        checkpoint = self._open_checkpoint()
        if (notes := checkpoint.metadata()) is None:
            return None
        return notes | {key: json.loads(notes[key]) for key in checkpoint.json_metadata()}

    def get_stored_type(self, name: str) -> str | None:
        """The tensor's type in a GGUF file, such as "Q4_K". None for another format."""
        self.get_slice(name)
        return self._tensors[name].stored_type

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor onto the device."""
        if not isinstance(name, str):
            raise _not_a_name(name)
        return self._read(self._open_reader().read_one, name)

    def get_tensors(self) -> dict[str, Any]:
        """Reads all the tensors, by name."""
        return dict(self.tensors())

    def get_slice(self, name: str) -> Slice:
        """Reads nothing until the result is indexed. No checksum covers part of a tensor."""
        if not isinstance(name, str):
            raise _not_a_name(name)
        self._open_reader()
        if name not in self._tensors:
            raise ArgumentError(f"{self._name}: no tensor is named {_native.quote(name)}")
        tensor = self._tensors[name]
        if tensor.dtype is None or tensor.shape is None:
            raise UnsupportedError(f"{self._name}: {tensor_label(name)} is not dense")
        return Slice(self, name, tensor.dtype, tensor.shape)

    def get_tensor_meta(self, name: str) -> TensorMeta:
        """Reads no data. Another format's offsets are those of its tensors, laid end to end."""
        whole = self.get_slice(name)
        return TensorMeta(whole.get_dtype(), whole.get_shape(), self._offsets[name])

    def prefetch(
        self, plan: Plan | None = None, *, device: Any = None, threads: int = 8
    ) -> PrefetchLoader:
        """Starts reading tensors in the background. The result hands each out once.

        Args:
            plan: From the names to load to a slice of the first axis, or None for the whole
                tensor. By default it loads all.
            device: Where they go, if not to the file's device.
            threads: Accepted from callers of safetensors, and has no effect.
        """
        reader, checkpoint = self._open_reader(), self._open_checkpoint()
        try:
            rows = checked_plan(self._name, plan, self._tensors)
        except ArgumentError as error:
            raise self._as_error(error) from None
        if device is not None:
            reader = self._reader_for(checkpoint, device)
        return PrefetchLoader(self._name, reader, rows, list(self._batches(rows)), self._as_error)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yields `(name, tensor)` in the file's order, and reads one batch ahead."""
        batches = list(self._batches(self._tensors))
        read = self._open_reader().for_another_thread()
        if read is None or len(batches) < 2:
            for batch in batches:
                yield from _hand_over(
                    batch, self._read(self._open_reader().read, batch, ProgressMeter())
                )
            return
        abandoned = threading.Event()

        def check(_done_bytes: int, _total_bytes: int) -> None:
            if abandoned.is_set():
                raise CancelledError

        def start(batch: list[str]) -> Background[list[Any]]:
            work = functools.partial(self._read, read, batch, ProgressMeter(check))
            return Background("tensorlift-read-ahead", work)

        ahead = start(batches[0])
        try:
            for batch, following in zip(batches, [*batches[1:], None], strict=True):
                self._open_reader()
                values = ahead.take()
                if following is not None:
                    ahead = start(following)
                yield from _hand_over(batch, values)
        finally:
            abandoned.set()
            ahead.wait()

    @functools.cached_property
    def _tensors(self) -> dict[str, _native.TensorInfo]:
        return {tensor.name: tensor for tensor in self._open_checkpoint().tensors()}

    @functools.cached_property
    def _offsets(self) -> dict[str, tuple[int, int]]:
        """safetensors allows no gaps."""
        ends = itertools.accumulate((_size_of(t) or 0 for t in self._tensors.values()), initial=0)
        return dict(zip(self._tensors, itertools.pairwise(ends), strict=True))

    def _open_checkpoint(self) -> _native.Checkpoint:
        checkpoint = self._checkpoint
        if checkpoint is None:
            raise self._closed()
        return checkpoint

    def _closed(self) -> Exception:
        return self._as_error(ArgumentError(f"{self._name}: the file is closed"))

    @staticmethod
    def _as_error(error: Exception) -> Exception:
        return error

    def _reader_for(self, checkpoint: _native.Checkpoint, device: Any) -> Reader:
        framework, settings = self._framework, self._settings
        device = "cpu" if device is None else device
        if framework in ("pt", "torch", "pytorch"):
            return self._torch_reader(checkpoint, device, settings)
        if framework == "dlpack":
            return DlpackReader(checkpoint, device, settings)
        if framework not in ("np", "numpy"):
            raise ArgumentError(f'framework is "pt", "numpy" or "dlpack", not {framework!r}')
        if str(device) not in ("cpu", "cpu:0"):
            raise ArgumentError(f"NumPy arrays can only be on the CPU, not on {device}")
        from .numpy_reader import NumpyReader

        return NumpyReader(checkpoint, settings)

    def _torch_reader(
        self, checkpoint: _native.Checkpoint, device: Any, settings: Settings
    ) -> Reader:
        require_torch('framework="pt"')
        from .torch_reader import TorchReader

        return TorchReader(checkpoint, device, settings)

    def _read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return read(*arguments)
        except BaseException as error:  # `releasing_on_error` would take a third of a small read.
            release_frames(error)
            raise

    def _open_reader(self) -> Reader:
        reader = self._reader
        if reader is None:
            raise self._closed()
        return reader

    def _batches(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Small tensors are read together, but never two of one storage: they could be one."""
        batch: list[str] = []
        storages: set[object] = set()
        batch_bytes = 0
        for name in names:
            size_bytes, storage = _size_of(self._tensors[name]), self._tensors[name].storage
            size_bytes = self._batch_bytes if size_bytes is None else size_bytes
            if batch and (batch_bytes + size_bytes > self._batch_bytes or storage in storages):
                yield batch
                batch, storages, batch_bytes = [], set(), 0
            batch.append(name)
            storages.add(storage)
            batch_bytes += size_bytes
        if batch:
            yield batch


def _size_of(tensor: _native.TensorInfo) -> int | None:
    if tensor.dtype is None or tensor.shape is None:
        return None
    return math.prod(tensor.shape) * tensor.dtype.size_bytes


def _not_a_name(value: object) -> TypeError:
    return TypeError(f"a tensor's name is text, not {type(value).__name__}; `keys()` lists them")


def _hand_over(names: list[str], values: list[Any]) -> Iterator[tuple[str, Any]]:
    """Lets go of each value as it is yielded, so that the caller alone decides when it is freed."""
    values.reverse()
    for name in names:
        yield name, values.pop()
