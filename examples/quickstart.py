"""Makes a checkpoint, loads it onto the GPU if there is one, and compares with torch.load."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tensorlift import empty_cache, load


def timed(name: str, job: Callable[[], Any]) -> Any:
    """The best of three: a first run also pays for memory that the machine has left idle."""
    seconds = []
    for _ in range(3):
        result = None  # Frees the last run's tensors.
        start = time.perf_counter()
        result = job()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    print(f"{name:16} {min(seconds):.3f} s, the best of {len(seconds)}")
    return result


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.zeros(1, device=device)  # Starts the device before either clock does.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        torch.save({f"layer{i}.weight": torch.rand(2048, 4096) for i in range(16)}, path)
        print(f"Loading {path.stat().st_size >> 20} MiB onto {device}")
        ours = timed("tensorlift.load", lambda: load(path, map_location=device))
        empty_cache()  # The later loads reused the pinned memory and the threads of the first.
        theirs = timed("torch.load", lambda: torch.load(path, device, weights_only=True))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    print(f"All {len(ours)} tensors are identical.")


if __name__ == "__main__":
    main()
