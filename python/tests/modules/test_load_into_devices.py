"""load_into onto a device: one copy of the model there, with identity and ties."""

import pytest
import torch
from support.assemble import WRITERS, saved
from support.common import noise
from support.compare import assert_same
from support.kinds import EVERY_KIND, NET_BYTES, ONE_OF_EACH_ROUTE
from support.net import (
    BUDGET,
    STATE,
    TARGETS,
    Net,
    assert_equals,
    assert_identical,
    assert_runs_like,
    empty_net,
    tensors_of,
)
from support.offloading import loaded

import tensorlift

pytestmark = ONE_OF_EACH_ROUTE


def on_meta(**shapes):
    """Not a layer of torch's: initialising one on meta costs each process seconds of imports."""
    return torch.nn.ParameterDict(
        {x: torch.empty(shapes[x], device="meta") for x in shapes}.items()
    )


@TARGETS
@pytest.mark.parametrize("form", ["zip", "deflated", "safetensors"])
def test_the_whole_module_arrives_once(write, device, panel, build, form):
    path = write(WRITERS[form]({name: values.clone() for name, values in STATE.items()}))
    net, before = build(), panel.live_bytes
    parameters = dict(net.named_parameters(remove_duplicate=False))
    tensorlift.load_into(net, path, device=device, host_budget=BUDGET)
    assert panel.peak_bytes - before == NET_BYTES
    assert_equals(net, Net(), device)
    assert_identical(tensors_of(net), parameters)
    assert_runs_like(net, Net(), device)


@EVERY_KIND
def test_a_module_on_a_full_device_is_refilled_there(write, other_device, panel):
    net = loaded(write(saved(Net(1).state_dict()), "first.pt"), other_device)
    tensors = tensors_of(net)
    panel.capacity_bytes = panel.live_bytes
    tensorlift.load_into(net, write(saved(STATE)), host_budget=BUDGET)
    assert_equals(net, Net(), other_device)
    assert_identical(tensors_of(net), tensors)


@EVERY_KIND
def test_a_module_moves_between_devices(write, device, other_device):
    path = write(saved(STATE))
    net = loaded(path, device)
    tensorlift.load_into(net, path, device=other_device)
    assert_equals(net, Net(), other_device)


def test_a_cast_is_made_on_the_way(write, device, panel):
    values = torch.linspace(-9, 9, 300_000).view(500, 600)
    layer, before = on_meta(weight=(500, 600)), panel.live_bytes
    tensorlift.load_into(layer, write(saved({"weight": values})), device=device, dtype="float16")
    assert panel.peak_bytes - before == values.nbytes // 2
    assert_same(layer.weight.detach(), values.half(), device, exact=False)


def test_strided_tensors_of_one_storage(write, device):
    base = noise(40)
    state = {"weight": base[:12].view(4, 3).t(), "bias": base[20:29:3]}
    layer = on_meta(weight=(3, 4), bias=(3,))
    for _ in ("from meta", "in place"):
        tensorlift.load_into(layer, write(saved(state)), device=device)
        assert_same(dict(layer.state_dict()), state, device, exact=False)
        base.neg_()


@pytest.mark.kinds("directml")
def test_a_dtype_that_would_abort_the_process(write, device):
    layer = torch.nn.Linear(4, 3, dtype=torch.bfloat16)
    with pytest.raises(tensorlift.UnsupportedError, match="bfloat16"):
        tensorlift.load_into(layer, write(saved(layer.state_dict())), device=device)


def test_out_of_memory_takes_nothing_and_a_retry_works(write, device, panel):
    net, path, before = empty_net(), write(saved(STATE)), panel.live_bytes
    panel.capacity_bytes = before + NET_BYTES // 2
    with pytest.raises(tensorlift.OutOfMemoryError, match="table"):
        tensorlift.load_into(net, path, device=device)
    assert panel.live_bytes == before
    assert_equals(net, empty_net())
    panel.capacity_bytes = before + NET_BYTES
    tensorlift.load_into(net, path, device=device)
    assert_equals(net, Net(), device)


def test_each_copy_may_fail(write, device, panel):
    path, options = write(saved(STATE)), {"device": device, "host_budget": BUDGET}
    tensorlift.load_into(empty_net(), path, **options)
    for failing in range(1, panel.copies + 1):
        net = empty_net()
        panel.copies, panel.failing_copy = 0, failing
        with pytest.raises(tensorlift.DeviceError, match="unplugged"):
            tensorlift.load_into(net, path, **options)
        tensorlift.load_into(net, path, **options)
        assert_equals(net, Net(), device)
