"""A model of 256 MiB, half of it one tensor, and a gauge of host RAM."""

import ctypes
import functools
import io
import os
import threading

import torch

from support.common import MIB, anonymous_bytes
from support.system import require

SHAPES = {"embed": (8192, 4096), **{f"layer{index}": (1024, 4096) for index in range(8)}}
MODEL_BYTES = 256 * MIB
BUDGET = 16 * MIB
# For metadata, thread stacks and the allocator's slack. It is far less than the largest tensor.
ALLOWED_HOST_BYTES = BUDGET + 24 * MIB


@functools.cache
def state():
    """Rows differ from each other, and yet deflate quickly."""
    return {
        name: (torch.arange(rows)[:, None] + torch.arange(columns) % 61 / 64 + seed) / 8
        for seed, (name, (rows, columns)) in enumerate(SHAPES.items())
    }


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, values in state().items():
            self.register_parameter(name, torch.nn.Parameter(values))

    def forward(self, x):
        return x * self.layer0


def assert_arrived(got, device, dtype=torch.float32):
    assert list(got) == list(SHAPES)
    for name, values in state().items():
        assert (got[name].device, got[name].dtype) == (device, dtype), name
        assert torch.equal(got[name].cpu(), values.to(dtype)), name


class Stream(io.RawIOBase):
    """A seekable view of an open file that hides its descriptor."""

    def __init__(self, file):
        self.readinto, self.seek, self.tell = file.readinto, file.seek, file.tell

    def readable(self):
        return True

    def seekable(self):
        return True


class HostGauge:
    """Samples RssAnon while its block runs. `rise_bytes` is how far it rose."""

    def __enter__(self):
        require("linux")
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is still resident would hide a rise.
        self.rise_bytes = 0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, args=[anonymous_bytes(os.getpid())])
        self._sampler.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._sampler.join()

    def _sample(self, start_bytes):
        is_last = False
        while not is_last:
            is_last = self._done.wait(0.001)
            self.rise_bytes = max(self.rise_bytes, anonymous_bytes(os.getpid()) - start_bytes)
