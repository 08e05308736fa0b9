"""What the tests that run on any CUDA GPU share."""

import gc

import pytest
import torch

TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second CUDA GPU")
BUSY_CYCLES = 500_000_000  # A few tenths of a second.


def allocated():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()
