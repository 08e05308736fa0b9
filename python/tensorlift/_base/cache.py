"""tensorlift.empty_cache."""

import os
import sys

from .. import _native


def empty_cache() -> None:
    """Gives back the pinned memory, streams and threads that are kept between calls.

    Calls in progress keep theirs. The next call sets them up again. Tensors are not affected, and
    nor is torch's cache of device memory.

    Example:
        >>> torch.save({"w": torch.ones(3)}, "model.pt")
        >>> state = tensorlift.load("model.pt", map_location="cpu")  # or "cuda"
        >>> tensorlift.empty_cache()
        >>> state["w"]
        tensor([1., 1., 1.])
    """
    _native.empty_cache()


if sys.platform != "win32":  # From 3.12, Python warns of every fork that leaves a thread behind.
    os.register_at_fork(before=_native.stop_idle_threads)
