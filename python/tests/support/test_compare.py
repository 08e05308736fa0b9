"""The comparison that the other tests rely on notices each kind of difference."""

import argparse
import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch

from support.compare import assert_same


def tagged(value, tag):
    value.tag = tag
    return value


def quantized(scale):
    return torch.quantize_per_tensor(torch.zeros(2), scale, 0, torch.qint8)


def nested(value):
    return torch.nested.nested_tensor([torch.ones(1), torch.full((2,), value)])


BASE = torch.arange(6.0)
SQUARE = torch.arange(4.0).view(2, 2)
LIST = [1]

DIFFERENCES = {
    "type": ({}, OrderedDict()),
    "bool for int": (True, 1),
    "order": ({"a": 1, "b": 1}, {"b": 1, "a": 1}),
    "length": ([1], [1, 2]),
    "float sign": (0.0, -0.0),
    "set member": ({1}, {2}),
    "bytearray": (bytearray(b"a"), bytearray(b"b")),
    "bits": (torch.tensor([0.0]), torch.tensor([-0.0])),
    "dtype": (torch.zeros(1), torch.zeros(1, dtype=torch.int32)),
    "shape": (BASE.view(2, 3), BASE.view(3, 2)),
    "device": (BASE.to("meta"), BASE),
    "parameter": (BASE, torch.nn.Parameter(BASE, requires_grad=False)),
    "requires_grad": (BASE.clone().requires_grad_(), BASE),
    "tensor attribute": (tagged(BASE.clone(), 1), tagged(BASE.clone(), 2)),
    "dict attribute": (OrderedDict(), tagged(OrderedDict(), 1)),
    "object attribute": (argparse.Namespace(a=1), argparse.Namespace(a=2)),
    "lost identity": ([[1], [1]], [LIST, LIST]),
    "false identity": ([LIST, LIST], [[1], [1]]),
    "sparse values": (BASE.to_sparse(), (BASE * 2).to_sparse()),
    "scale": (quantized(1.0), quantized(2.0)),
    "nested values": (nested(1.0), nested(2.0)),
    "array": (np.zeros(2), np.ones(2)),
    "storage bytes": (BASE.untyped_storage(), (BASE + 1).untyped_storage()),
}

LAYOUT_DIFFERENCES = {
    "strides": (SQUARE.t().contiguous(), SQUARE.t()),
    "offset": (BASE[1:].clone(), BASE[1:]),
    "storage size": (BASE[:2].clone(), BASE[:2]),
    "lost sharing": ([BASE.clone(), BASE.clone()], [BASE[:], BASE[:]]),
    "false sharing": ([BASE[:], BASE[:]], [BASE.clone(), BASE.clone()]),
}


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_difference_fails(name, exact):
    got, want = DIFFERENCES[name]
    assert_same(want, want, exact=exact)
    with pytest.raises(AssertionError):
        assert_same(got, want, exact=exact)


@pytest.mark.parametrize("name", LAYOUT_DIFFERENCES)
def test_a_difference_of_layout_fails_only_when_exact(name):
    got, want = LAYOUT_DIFFERENCES[name]
    assert_same(got, want, exact=False)
    with pytest.raises(AssertionError):
        assert_same(got, want)


def test_data_on_another_device_fails():
    with pytest.raises(AssertionError, match="device"):
        assert_same(BASE, BASE, device="cuda")


def test_a_cyclic_graph_with_nan_equals_its_copy():
    graph = [torch.tensor([float("nan")]), float("nan"), BASE[1:], BASE[:3]]
    graph.append(graph)
    assert_same(copy.deepcopy(graph), graph)
