"""Streams and events: the device's own or, where it has none, ones with nothing to wait for."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from ..._devices import directml
from ..device_names import meant
from ..edits import Edits
from .answers import Answer, install_answers, own, replace_class, shown_as_cuda


def _synchronize(device: torch.device, /, *_: Any, **__: Any) -> None:
    if wait := own(device, "synchronize"):
        wait()
    elif directml.is_directml(device):
        directml.synchronize(device)


class _Event:
    """A device without streams does its work in order, so only the host ever has to wait."""

    def __init__(self, device: torch.device, enable_timing: bool = False) -> None:
        self.device, self._is_timed = device, enable_timing
        self._seconds: float | None = None

    def record(self, stream: object = None) -> None:
        if self._is_timed:
            _synchronize(self.device)
            self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must be made with enable_timing=True, and recorded")
        return (end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class _Stream:
    priority = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event(self.device)
        event.record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *_exception: object) -> None:
        pass


@functools.cache
def _only_stream(device: torch.device) -> _Stream:
    return _Stream(device)


def _has_streams(device: torch.device) -> bool:
    return all(own(device, name) for name in ("Stream", "Event", "stream", "current_stream"))


def _current(device: torch.device, /, *_: Any, **__: Any) -> Any:
    return own(device, "current_stream")(device) if _has_streams(device) else _only_stream(device)


def _default(device: torch.device, /, *_: Any, **__: Any) -> Any:
    ask = _has_streams(device) and own(device, "default_stream")
    return ask(device) if ask else _current(device)


def _within(device: torch.device, /, stream: Any) -> Any:
    return own(device, "stream")(stream) if _has_streams(device) else contextlib.nullcontext()


def _select(device: torch.device, /, stream: Any) -> None:
    if _has_streams(device):
        own(device, "set_stream")(stream)


ANSWERS: dict[str, Answer] = {
    "synchronize": _synchronize,
    "current_stream": _current,
    "default_stream": _default,
    "stream": _within,
    "set_stream": _select,
}


def _is_for(chosen: torch.device, given: Any) -> bool:
    return given is None or torch.device(meant(given)).type == chosen.type


def _new_stream(original: type, /, *args: Any, **kwargs: Any) -> Any:
    given, chosen = args[0] if args else kwargs.get("device"), shown_as_cuda()
    if "stream_id" in kwargs or len(args) > 2:  # It is rebuilt from its numbers.
        return original(*args, **kwargs)
    if chosen is not None and _is_for(chosen, given):
        return own(chosen, "Stream")(chosen) if _has_streams(chosen) else _Stream(chosen)
    kwargs.pop("device", None)
    return original(*([] if given is None else [meant(given)]), *args[1:], **kwargs)


def _event_on(device: torch.device, enable_timing: bool) -> Any:
    if _has_streams(device):
        return own(device, "Event")(enable_timing=enable_timing)
    return _Event(device, enable_timing)


def _new_cuda_event(original: type, /, *args: Any, **kwargs: Any) -> Any:
    if (chosen := shown_as_cuda()) is None:
        return original(*args, **kwargs)
    return _event_on(chosen, args[0] if args else kwargs.get("enable_timing", False))


def _new_event(original: type, /, *args: Any, **kwargs: Any) -> Any:
    chosen = shown_as_cuda()
    if chosen is None or not _is_for(chosen, args[0] if args else kwargs.get("device")):
        return original(*args, **kwargs)
    return _event_on(chosen, kwargs.get("enable_timing", False))


def _record_stream(original: Callable[..., None], /, tensor: Any, s: Any) -> None:
    if not isinstance(s, _Stream):
        original(tensor, s)


def install(edits: Edits) -> None:
    install_answers(edits, [torch.cuda], ANSWERS)
    for module, new_event in ((torch.cuda, _new_cuda_event), (torch, _new_event)):
        replace_class(edits, module, "Stream", _new_stream, also=(_Stream,))
        replace_class(edits, module, "Event", new_event, also=(_Event,))
    edits.wrap(torch.Tensor, "record_stream", _record_stream)
