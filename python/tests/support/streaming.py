"""A model that uses its weights in the ways that break hooks, and what tests of streaming share."""

import threading

import torch
from torch import nn
from torch.nn import functional

import tensorlift
from support.common import HANG_SECONDS

WIDTH = 160
LAYER_BYTES = WIDTH * WIDTH * 4


class Stack(nn.Module):
    """Ties a weight, uses one twice, reads a child's directly, and lets its input pick another."""

    def __init__(self, depth=12, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.layers = nn.ModuleList(nn.Module() for _ in range(depth))
        for layer in self.layers:
            values = torch.randn(WIDTH + 1, WIDTH, generator=generator) / WIDTH**0.5
            layer.weight = nn.Parameter(values[1:].clone())
            layer.bias = nn.Parameter(values[0].clone())
        self.head = nn.Module()
        self.head.weight = self.layers[0].weight

    def forward(self, x, detour=None):
        for layer in self.layers:
            x = functional.linear(x, layer.weight, layer.bias).tanh()
        if detour is not None:
            x = x.mm(self.layers[detour].weight)
        return x.mm(self.head.weight)


def sample_input(device="cpu"):
    return torch.linspace(-1, 1, 3 * WIDTH).view(3, WIDTH).to(device)


def streamed(path, device="cpu", layers=6, build=Stack, **options):
    """With a budget of that many layers, and all the biases."""
    with tensorlift.deferred():
        model = build()
    budget = layers * LAYER_BYTES + 12 * WIDTH * 4
    stream = tensorlift.stream_weights(model, path, device=device, device_budget=budget, **options)
    return model, stream


def resident(path, device="cpu", build=Stack):
    with tensorlift.deferred():
        model = build()
    tensorlift.load_into(model, path, device=device)
    return model


def is_streamed(tensor):
    return type(tensor) not in (torch.Tensor, nn.Parameter)


def a_streamed_layer(model):
    return next(layer for layer in model.layers[1:] if is_streamed(layer.weight))


def settle():
    """Waits until nothing is being read ahead."""
    for thread in threading.enumerate():
        if thread.name == "tensorlift-stream":
            thread.join(HANG_SECONDS)
