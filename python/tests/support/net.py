"""A small model with ties, and what is to be checked of it after a load."""

import pytest
import torch
from torch import nn

import tensorlift
from support.common import KIB, noise
from support.compare import assert_same

BUDGET = 256 * KIB
INPUT = torch.linspace(-1, 1, 8).view(2, 4)


class Net(nn.Module):
    """Has every sort of tensor, and runs without views. `seed` decides its state dict alone."""

    def __init__(self, seed=0):
        super().__init__()
        ramp = torch.linspace(-1, 1, 16).view(4, 4) + seed
        self.weight = nn.Parameter(ramp.sin())
        self.table = nn.Parameter(noise(200_003, seed=seed), requires_grad=False)
        self.register_buffer("count", torch.tensor(seed + 7))
        self.register_buffer("mask", torch.arange(4.0), persistent=False)
        self.head = nn.Module()
        self.head.weight = self.weight
        self.head.bias = nn.Parameter(ramp[0].cos())
        self.shift = torch.arange(4.0) / 3
        self.extras = {"scales": [torch.full((4,), 0.5)]}

    def forward(self, x):
        x = torch.mm(torch.mm(x, self.weight), self.head.weight) + self.head.bias
        return (x * self.mask + self.shift) * self.extras["scales"][0]


def tensors_of(net):
    named = dict(net.named_parameters(remove_duplicate=False))
    grads = {f"{name}.grad": x.grad for name, x in named.items() if x.grad is not None}
    attributes = {"shift": net.shift, "scale": net.extras["scales"][0]}
    return named | grads | dict(net.named_buffers()) | attributes


def assert_equals(net, reference, device="cpu"):
    """Compares bits, types, ties and devices."""
    assert_same(tensors_of(net), tensors_of(reference), device, exact=False)


def assert_runs_like(net, reference, device="cpu"):
    with torch.no_grad():
        assert torch.allclose(net(INPUT.to(device)).cpu(), reference(INPUT), atol=1e-5)


def assert_identical(got, want):
    assert [name for name, x in want.items() if got[name] is not x] == []


def empty_net():
    with tensorlift.deferred():
        return Net(seed=9)


def interrupt(done, total):
    if done:
        raise KeyboardInterrupt


STATE = dict(Net().state_dict())
TARGETS = pytest.mark.parametrize("build", [empty_net, lambda: Net(9)], ids=["deferred", "real"])
