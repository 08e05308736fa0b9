"""What the tests of written files share."""

import os

import pytest
import safetensors.torch
import torch

from support.common import (
    noise,
)

NAMES = pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
OLD = b"the file of yesterday"


def read_back(path):
    """Reads with the library that defines the format, and sorts, as safetensors has no order."""
    is_torch = path.suffix == ".pt"
    state = torch.load(path, weights_only=True) if is_torch else safetensors.torch.load_file(path)
    return dict(sorted(state.items()))


def views():
    base = noise(24)
    return {"all": base, "slice": base[3:20:2], "transposed": base.view(4, 6).t()}


def assert_untouched(path):
    assert path.read_bytes() == OLD
    assert os.listdir(path.parent) == [path.name]
