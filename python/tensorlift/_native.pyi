from collections.abc import Callable, Mapping, Sequence
import os
import pathlib
from typing import Any, overload


VERSION: str = '0.1.0'

DEFAULT_HOST_BUDGET: int = 67108864

def empty_cache() -> None: ...

def stop_idle_threads() -> None: ...

def with_warm_heap(size_bytes: int, work: Callable[[], Any]) -> Any: ...

def parse_size(text: str) -> int: ...

def check_host_budget(size_bytes: int) -> None: ...

def anonymous_resident_bytes() -> int: ...

def printable(text: str) -> str: ...

def quote(text: str) -> str: ...

class DType:
    """There is one object for each dtype."""

    @property
    def name(self) -> str:
        """torch's."""

    @property
    def size_bytes(self) -> int: ...

    @property
    def storage_class(self) -> str:
        """Empty if torch saves it untyped."""

    @property
    def safetensors_code(self) -> str:
        """Empty if it has none."""

    @property
    def is_cast_source(self) -> bool: ...

    @property
    def is_cast_target(self) -> bool: ...

    @property
    def is_quantized(self) -> bool: ...

def dtypes() -> dict[str, DType]: ...

def cast_target(name: str) -> DType:
    """Raises unless loads can cast to that dtype."""

class TensorInfo:
    """A field is None where it does not apply."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> DType | None: ...

    @property
    def shape(self) -> tuple[int, ...] | None: ...

    @property
    def storage(self) -> int | None:
        """Equal for tensors that share one."""

class Slice:
    """A view of the storage of the tensor `name`, in elements."""

    def __init__(self, name: str, offset: int, shape: Sequence[int], strides: Sequence[int]) -> None: ...

    @property
    def name(self) -> str: ...

    @property
    def offset(self) -> int: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...

class Checkpoint:
    @property
    def name(self) -> str: ...

    @property
    def format(self) -> str: ...

    @property
    def end_offset(self) -> int: ...

    @property
    def has_pickle(self) -> bool: ...

    def source_names(self) -> list[str]: ...

    def locations(self) -> list[str]: ...

    def metadata(self) -> dict[str, str]: ...

    def tensors(self) -> list[TensorInfo]: ...

    def tensor_names(self) -> list[str]: ...

    def slices(self, slices: Sequence[Slice]) -> Checkpoint: ...

    def preserve(self) -> list[Memory] | None: ...

    def read_pickle(self) -> bytes: ...

    def read_script_records(self, verify: bool) -> dict[str, bytes]: ...

class MapLocation:
    @overload
    def __init__(self) -> None: ...

    @overload
    def __init__(self, rules: str) -> None: ...

    def add_rule(self, saved: str, device: str) -> None: ...

    def resolve(self, saved: str) -> str: ...

    def misses_all(self, checkpoint: Checkpoint) -> bool: ...

def absent_device_advice(checkpoint: Checkpoint, present: Sequence[str]) -> str: ...

class Memory:
    pass

class Device:
    pass

class Copy:
    """Between a slot and the buffer of a handle. All in bytes."""

    def __init__(self, handle: int, buffer_offset: int, slot_offset: int, size_bytes: int) -> None: ...

    @property
    def handle(self) -> int: ...

    @property
    def buffer_offset(self) -> int: ...

    @property
    def slot_offset(self) -> int: ...

    @property
    def size_bytes(self) -> int: ...

def cpu_device() -> Device: ...

def cuda_device(index: int, stream: int) -> Device: ...

def pin_for_cuda(index: int, address: int, size_bytes: int) -> Callable[[], None]: ...

def stream_device(type: str, copier: object) -> Device: ...

def callback_device(copy: Callable[[Memory, list[Copy]], None]) -> Device: ...

class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    @property
    def device(self) -> str: ...

    def dlpack_device(self) -> tuple[int, int]: ...

    def export(self, is_versioned: bool) -> object: ...

def load_arrays(checkpoint: Checkpoint, device: str, cast: DType | None, host_budget: int, verify: bool, progress: Callable[[int], object]) -> list[Array]: ...

def open_device(name: str) -> Device: ...

class ArraySpec:
    """A contiguous tensor."""

    def __init__(self, name: str, dtype: DType, shape: Sequence[int]) -> None: ...

class HostArray:
    """With a `file_offset`, it is read from the file."""

    def __init__(self, spec: ArraySpec, address: int, file_offset: int | None) -> None: ...

class CopyOut:
    """`owner` is kept alive, for the handle's sake."""

    def __init__(self, label: str, device: Device, handle: int, size_bytes: int, destination: int, owner: object) -> None: ...

class OutputFile:
    def write_zip(self, pickle: bytes, copies: list[CopyOut], host_budget: int, progress: Callable[[int], object]) -> None: ...

    def write_safetensors(self, arrays: Sequence[ArraySpec], metadata: Mapping[str, str], copies: list[CopyOut], host_budget: int, progress: Callable[[int], object]) -> None: ...

def replace_file(path: str | os.PathLike) -> OutputFile: ...

def write_descriptor(descriptor: int, name: str) -> OutputFile: ...

def copy_out(copies: list[CopyOut], file: OutputFile | None, host_budget: int, progress: Callable[[int], object]) -> None: ...

def open_arrays(arrays: Sequence[HostArray], descriptor: int | None, name: str) -> Checkpoint: ...

class PlainBlock:
    """What to allocate for a tensor, after any cast."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size_bytes(self) -> int: ...

class PlainReader:
    def __init__(self, checkpoint: Checkpoint, cast: DType | None, host_budget: int, verify: bool) -> None: ...

    def find(self, arg: str, /) -> PlainBlock | None: ...

    def fill(self, arg0: PlainBlock, arg1: Device, arg2: int, /) -> None: ...

def open_remote(file: object, open_sibling: Callable[[str], object], verify: bool) -> Checkpoint: ...

def choose_checkpoint(names: Sequence[str], folder: str) -> str: ...

class Global:
    @property
    def module(self) -> str: ...

    @property
    def name(self) -> str: ...

class PlainTensor:
    """A view of a storage, in elements."""

    @property
    def reference(self) -> int: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def offset(self) -> int: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...

    @property
    def requires_grad(self) -> bool: ...

class Request:
    @staticmethod
    def root(checkpoint: Checkpoint, keys: list[str] | None) -> Request: ...

    @staticmethod
    def tensors(checkpoint: Checkpoint, names: list[str]) -> Request: ...

    @staticmethod
    def plain(checkpoint: Checkpoint, names: list[str]) -> Request: ...

    def plain_tensors(self) -> list[PlainTensor | None]:
        """For each name of `plain`. None if it is not plain."""

    def globals(self) -> list[Global]: ...

    def meta_names(self) -> list[str]: ...

    def place(self, rules: MapLocation, device_map: dict[str, str], bookkeeping_on_cpu: bool) -> list[str]:
        """Returns the names of the destinations."""

    def build(self, builder: object, finished: list[Any]) -> list[Any]: ...

    def lay_out(self, cast: DType | None, unshared: bool, traits: Sequence[DeviceTraits]) -> list[BlockSpec]: ...

    def block_destinations(self) -> list[int]: ...

    def file_bytes(self) -> int: ...

    def bare_blocks(self) -> list[int]:
        """Those that something other than a tensor refers to."""

    def map(self, blocks: Sequence[int], mappings: dict[int, Memory | None]) -> list[MappedBlock | None]:
        """
        None for a block that cannot be used as it lies. `mappings` keeps each file's mapping.
        """

    def fill(self, batches: list[Batch], host_budget: int, verify: bool, progress: Callable[[int], object]) -> int:
        """Returns the bytes that it read."""

    def find_different(self, batch: Batch, host_budget: int, verify: bool, progress: Callable[[int], object]) -> list[int]:
        """The blocks whose buffers do not hold what `fill` would put there."""

    def reference(self, arg: int, /) -> BlockPart: ...

    def key(self, arg: int, /) -> str: ...

    def describe(self, arg: int, /) -> str: ...

class DeviceTraits:
    def __init__(self, has_storage: bool, holds_sparse: bool) -> None: ...

class BlockSpec:
    """Blocks that are alike in all this share one object."""

    @property
    def dtype(self) -> DType: ...

    @property
    def size_bytes(self) -> int:
        """After any cast."""

    @property
    def file_bytes(self) -> int:
        """Before it."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Of its only tensor, if one fills it."""

    @property
    def strides(self) -> tuple[int, ...] | None:
        """Of that tensor, unless it is contiguous."""

class Batch:
    """With no device, the blocks are only verified."""

    def __init__(self, blocks: Sequence[int], device: Device | None, handles: Sequence[int]) -> None: ...

class MappedBlock:
    @property
    def memory(self) -> Memory: ...

    @property
    def offset(self) -> int: ...

class BlockPart:
    """Where a reference lies in its block, before any cast."""

    @property
    def block(self) -> int: ...

    @property
    def saved_dtype(self) -> DType: ...

    @property
    def declared_dtype(self) -> DType:
        """That of the storage's class."""

    @property
    def start_bytes(self) -> int:
        """Negative if the block was trimmed."""

    @property
    def size_bytes(self) -> int: ...

class Scratch:
    """Zeros in a temporary file, which a fork does not share."""

    def memory(self) -> Memory: ...

    def reserve(self, offset: int, size_bytes: int) -> None:
        """Claims room on disk. A range must have it before its use."""

    def detach(self) -> None:
        """Later writes go to RAM, as they do after any fork."""

    @property
    def is_detached(self) -> bool: ...

def allocate_scratch(size_bytes: int) -> Scratch: ...

def map_scratch(descriptor: int, size_bytes: int) -> Scratch: ...

def scratch_count() -> int: ...

def storage_bytes(checkpoint: Checkpoint) -> int: ...

def open_path(path: str | os.PathLike, verify: bool) -> Checkpoint: ...

def open_descriptor(descriptor: int, start: int, name: str, verify: bool) -> Checkpoint: ...

def open_bytes(data: bytes, start: int, name: str, verify: bool) -> Checkpoint: ...

def open_reader(read: Callable[[int, int], bytes], size_bytes: int, name: str, verify: bool) -> Checkpoint:
    """`read(offset, size)` returns exactly that many bytes."""

def open_stream(read: Callable[[int], object], name: str, verify: bool) -> Checkpoint:
    """
    Copies all that `read(size)` gives to a temporary file, and opens that.
    """

def is_pipe(path: str) -> bool: ...

def temporary_folder() -> pathlib.Path: ...

class ValueInfo:
    @property
    def name(self) -> str: ...

    @property
    def holds_tensors(self) -> bool: ...

    @property
    def is_dict(self) -> bool: ...

def list_values(checkpoint: Checkpoint) -> list[ValueInfo]:
    """The items and attributes of its dicts that are not tensors."""

def request_values(checkpoint: Checkpoint, names: list[str]) -> Request: ...

def outside_state_dicts(checkpoint: Checkpoint) -> list[str]:
    """
    The tensors inside modules, or inside other tensors, that are no keys of a state dict.
    """
