"""Which route a device gets, and that a new one needs only its class and its place in the list."""

import io

import pytest
import torch
from support.assemble import saved
from support.common import large_state, torch_load
from support.compare import assert_same

import tensorlift
from tensorlift._devices import routes
from tensorlift._devices.route import Route


def test_the_probe_chooses_by_what_the_device_can_do(kind, device):
    route = routes.route_for(device)
    assert type(route) is (routes.ViewsRoute if kind.views == "alias" else routes.WholeRoute)
    assert route.has_storage == kind.has_storage


@pytest.mark.kinds("storage")
def test_a_new_route_serves_every_feature(device, monkeypatch):
    calls, inner = [], routes.route_for(device)

    class Logged(Route):
        @classmethod
        def serves(cls, asked):
            return asked == device

        def write(self, allocation, labels):
            calls.append("write")
            return inner.write(allocation, labels)

        def read(self, bases, labels):
            calls.append("read")
            return inner.read(bases, labels)

    monkeypatch.setattr(routes, "ROUTES", (Logged, *routes.ROUTES))
    state, copy = large_state(), io.BytesIO()
    tensorlift.save(tensorlift.load(io.BytesIO(saved(state)), device), copy)
    assert_same(torch_load(io.BytesIO(copy.getvalue()), map_location="cpu"), state)
    assert calls == ["write", "read"]

    layer, weight = torch.nn.Linear(2, 2, bias=False, device="meta"), torch.eye(2)
    tensorlift.load_into(layer, io.BytesIO(saved({"weight": weight})), device=device)
    tensorlift.offload(layer)
    tensorlift.restore(layer)
    assert layer.weight.cpu().equal(weight)
    assert calls[2:] == ["write", "read", "write"]
