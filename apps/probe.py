"""What an application's scripts tell apps/run.py: when they load, and what they compute."""

import contextlib
import json
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch

DEVICE = os.environ["APPS_DEVICE"]  # As the runner is given it.
WAY = os.environ["APPS_WAY"]  # application.py lists them.
BUDGET_BYTES = int(os.environ["APPS_BUDGET_BYTES"])  # For weights. 0 if none is to be streamed.
LARGE = os.environ["APPS_LARGE"] == "1"
_CAPACITY_BYTES = int(os.environ["APPS_CAPACITY_BYTES"])
_RESULTS = Path(os.environ["APPS_RESULTS"])


def _record(event: str, **details: Any) -> None:
    with (_RESULTS / f"{event}.jsonl").open("a") as file:
        print(json.dumps(details), file=file)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Marks a load. The harness, which the GIL cannot hold up, samples the RAM meanwhile."""
    start = time.monotonic()
    time.sleep(0.05)  # For a sample from before the load.
    yield
    _record("loads", start=start, end=time.monotonic())


def output(name: str, value: Any, tolerance: float = 1e-4) -> None:
    """Records what both runs must agree on.

    Floating tensors and arrays may differ by `tolerance` times their largest magnitude. Other
    arrays, and anything that JSON holds, must be equal.
    """
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, numpy.ndarray):
        array = f"{time.monotonic_ns()}.npy"
        numpy.save(_RESULTS / array, value)
        _record("outputs", name=name, array=array, tolerance=tolerance)
    else:
        _record("outputs", name=name, value=value)


def panel() -> Any:
    """The test device's counters, or None on the CPU and on CUDA."""
    if DEVICE in ("cpu", "cuda"):
        return None
    from support import fake

    return fake.panel()


def device() -> str | torch.device:
    """What a program would ask for: CUDA under the runner, and otherwise the device itself."""
    if WAY == "runner":
        return "cuda"
    if DEVICE == "dml":
        import torch_directml

        return torch_directml.device()
    return DEVICE


@contextlib.contextmanager
def bounded() -> Iterator[None]:
    """Encloses a case that has a budget: shrinks the test device to it, and records the peak."""
    counters = panel()
    if counters and _CAPACITY_BYTES:
        counters.capacity_bytes = _CAPACITY_BYTES
    yield
    if DEVICE == "cuda":
        _record("peaks", size_bytes=torch.cuda.max_memory_allocated())
    else:
        _record("peaks", size_bytes=counters.peak_bytes if counters else 0)


def check_placed(module: torch.nn.Module, except_for: Collection[str] = ()) -> None:
    """Fails unless all of `module` is on the device, but for the tensors named in `except_for`."""
    size_bytes = sum(parameter.nbytes for parameter in module.parameters())
    _record("placed", size_bytes=size_bytes)
    if DEVICE == "cpu":
        return
    import tensorlift

    strays = [name for name in tensorlift.misplaced(module, DEVICE) if name not in except_for]
    assert not strays, f"not on {DEVICE}: {strays}"
    if BUDGET_BYTES:
        return
    held_bytes = torch.cuda.memory_allocated() if DEVICE == "cuda" else panel().live_bytes
    assert held_bytes >= size_bytes, f"{DEVICE} holds {held_bytes} of {size_bytes} bytes"
