"""Asynchronous copies, all through torch, for devices whose module has streams and events."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .. import _native
from .._base.platform import system
from .._base.strides import Geometry
from .._compat import private
from .failures import DEVICE_ERRORS, TRANSFER_ERRORS, device_failure
from .memory import on_storage

_INTERFACE = ("Stream", "current_stream", "set_stream", "set_device", "device")

_side_streams: dict[torch.device, Any] = {}


def _module(device: torch.device) -> Any:
    """Such as torch.cuda or torch.xpu. None if the device has no streams."""
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module if all(hasattr(module, name) for name in _INTERFACE) else None


def carry_over(devices: Iterable[torch.device]) -> Callable[[], None]:
    """Gives a function that makes this thread's streams a new thread's, for good.

    torch's allocator ties memory to the current stream. `torch.cuda.stream` will not do: it ends by
    selecting the new thread's first GPU, and so creates a context on GPU 0.
    """
    streams = [(module, module.current_stream(d)) for d in devices if (module := _module(d))]

    def adopt() -> None:
        for module, stream in streams:
            module.set_device(stream.device.index)
            module.set_stream(stream)

    return adopt


def _side_stream(device: torch.device) -> Any:
    """Its next work follows what is now on the current stream, and holds up no later work."""
    module = _module(device)
    with module.device(device.index):
        if device not in _side_streams:
            _side_streams[device] = module.Stream(device)
        _side_streams[device].wait_stream(module.current_stream(device))
    return _side_streams[device]


@contextlib.contextmanager
def _on_stream(device: torch.device, stream: Any) -> Iterator[None]:
    module = _module(device)
    with module.device(device.index):
        before = module.current_stream(device)
        try:
            module.set_stream(stream)
            yield
        finally:
            module.set_stream(before)


def upload_pinned(to: torch.Tensor, pinned: torch.Tensor) -> torch.Tensor:
    """The GPU reads the memory by itself, beside the kernels that are queued from now on."""
    stream = _side_stream(to.device)
    with _on_stream(to.device, stream):
        try:
            return to.copy_(pinned, non_blocking=True)
        finally:
            stream.synchronize()


class _Slot:
    def __init__(self, size_bytes: int, device: torch.device) -> None:
        self._device = device
        with torch.inference_mode(False):  # It is kept for calls in any mode.
            try:
                memory = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:  # The copies still work, more slowly.
                memory = torch.frombuffer(system.private_memory(size_bytes), dtype=torch.uint8)
        self.memory = memory
        self.address = memory.data_ptr()
        self.event: Any = None

    def __del__(self) -> None:
        """torch would keep the memory pinned, in a cache of its own, outside any budget."""
        empty_host_cache = private.empty_host_cache.find()
        if empty_host_cache is None or self._device not in _side_streams:
            return
        module = _module(self._device)
        with contextlib.suppress(RuntimeError, AttributeError), module.device(self._device.index):
            del self.memory
            _side_streams[self._device].synchronize()  # torch frees it after the stream's work.
            empty_host_cache()


class _Copier:
    """What the engine calls, on the thread that started the transfer. A handle is an index."""

    def __init__(
        self, device: torch.device, tensors: Sequence[torch.Tensor], labels: Callable[[int], str]
    ) -> None:
        self._device, self._tensors, self._labels = device, tensors, labels
        self._module = _module(device)
        self._last = 0
        self._stream = _side_stream(device)

    def make_slot(self, size_bytes: int) -> _Slot:
        with self._module.device(self._device.index):
            return _Slot(size_bytes, self._device)

    def submit(self, slot: _Slot, uploads: bool, copies: list[_native.Copy]) -> None:
        with self._naming(), _on_stream(self._device, self._stream):
            try:
                for copy in copies:
                    self._last, start = copy.handle, copy.slot_offset
                    there = _bytes_of(
                        self._tensors[self._last], copy.buffer_offset, copy.size_bytes
                    )
                    here = slot.memory[start : start + copy.size_bytes]
                    to, source = (there, here) if uploads else (here, there)
                    to.copy_(source, non_blocking=True)
            finally:
                slot.event = self._stream.record_event()

    def wait(self, slot: _Slot) -> None:
        with self._naming(), self._module.device(self._device.index):
            (slot.event or self._stream).synchronize()
        slot.event = None

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except TRANSFER_ERRORS as error:
            raise device_failure(self._labels(self._last), self._device, error) from error
        except KeyboardInterrupt:  # It may have cut a wait short, and the tensors are about to go.
            self._stream.synchronize()
            raise


def _bytes_of(tensor: torch.Tensor, offset: int, size_bytes: int) -> torch.Tensor:
    start = int(tensor.storage_offset()) * tensor.element_size() + offset
    return on_storage(tensor.untyped_storage(), torch.uint8, Geometry(start, (size_bytes,), (1,)))


def open_device(
    device: torch.device, tensors: Sequence[torch.Tensor], labels: Callable[[int], str]
) -> _native.Device:
    """The engine's way to the tensors' bytes, after the work now on the current stream."""
    try:
        return _native.stream_device(device.type, _Copier(device, tensors, labels))
    except RuntimeError as error:
        raise device_failure(labels(0), device, error) from error


def work_on(device: torch.device) -> bool:
    """Tries a copy each way: a back end may have the names without the operations."""
    if _module(device) is None:
        return False
    try:
        values = torch.arange(8, dtype=torch.uint8, device="cpu")
        held = values.to(device)
        copier = _Copier(device, [held], str)
        slot = copier.make_slot(16)
        slot.memory[:8] = values + 8
        copier.submit(slot, True, [_native.Copy(0, buffer_offset=2, slot_offset=2, size_bytes=6)])
        copier.submit(slot, False, [_native.Copy(0, buffer_offset=0, slot_offset=8, size_bytes=8)])
        copier.wait(slot)
        return slot.memory[8:].tolist() == [0, 1, *range(10, 16)]
    except (*DEVICE_ERRORS, TypeError, AttributeError):
        return False
