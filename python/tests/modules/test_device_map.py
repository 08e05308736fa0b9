"""load_into with a device_map."""

import pytest
import torch
from support.assemble import saved
from support.compare import assert_same
from support.kinds import NET_BYTES, ONE_OF_EACH_ROUTE
from support.net import STATE, TARGETS, Net, assert_identical, empty_net, tensors_of

import tensorlift

pytestmark = ONE_OF_EACH_ROUTE


@pytest.fixture
def path(write):
    return write(saved(STATE))


def assert_placed(net, rest, **devices):
    """Keys have "_" for "."."""
    want = tensors_of(Net())
    for name, tensor in tensors_of(net).items():
        assert_same(tensor, want[name], devices.get(name.replace(".", "_"), rest), exact=False)


@TARGETS
@pytest.mark.parametrize("has_hook", [False, True])
def test_the_longest_match_wins(path, device, other_device, panel, build, has_hook):
    net, before = build(), panel.live_bytes
    if has_hook:
        net.register_load_state_dict_post_hook(lambda *_: None)
    parameters = dict(net.named_parameters(remove_duplicate=False))
    places = {"": device, "head.bias": other_device, "table": other_device, "extras": "cpu"}
    tensorlift.load_into(net, path, device_map=places)
    assert panel.peak_bytes - before == NET_BYTES - net.extras["scales"][0].nbytes
    assert_placed(net, device, head_bias=other_device, table=other_device, scale="cpu")
    assert_identical(tensors_of(net), parameters)


@TARGETS
def test_a_tie_follows_its_one_match_and_the_rest_follows_device(path, device, other_device, build):
    tensorlift.load_into(net := build(), path, device=device, device_map={"head": other_device})
    places = dict.fromkeys(["weight", "head_weight", "head_bias"], other_device)
    assert_placed(net, device, **places)
    assert net.weight is net.head.weight


@TARGETS
def test_without_device_the_rest_stays_on_the_cpu(path, device, build):
    tensorlift.load_into(net := build(), path, device_map={"table": device, "mask": device})
    assert_placed(net, "cpu", table=device, mask=device)


def test_keys_are_the_modules_names_not_the_files(write, device):
    path = write(saved({"net": {f"old.{name}": values for name, values in STATE.items()}}))
    net = empty_net()
    tensorlift.load_into(net, path, key="net", rename={"old": ""}, device_map={"table": device})
    assert_placed(net, "cpu", table=device)


def test_a_parameter_that_a_hook_makes_is_placed_too(write, device):
    class Growing(torch.nn.Module):
        def _load_from_state_dict(self, *arguments):
            self.late = torch.nn.Parameter(torch.zeros(3))
            super()._load_from_state_dict(*arguments)

    model = torch.nn.Sequential(Growing())
    tensorlift.load_into(model, write(saved({"0.late": torch.ones(3)})), device_map={"0": device})
    assert_same(model[0].late.detach(), torch.ones(3), device, exact=False)


def test_an_offload_brings_each_tensor_back_to_its_device(path, device, other_device):
    tensorlift.load_into(net := empty_net(), path, device_map={"": device, "table": other_device})
    tensorlift.offload(net, "source")
    tensorlift.restore(net)
    assert_placed(net, device, table=other_device)


def test_a_tie_cannot_be_split(path, device):
    net = empty_net()
    with pytest.raises(tensorlift.ArgumentError, match=r'"head\.weight" on cpu.* tied to "weight"'):
        tensorlift.load_into(net, path, device_map={"": device, "head": "cpu"})
    assert net.weight.is_meta


@pytest.mark.parametrize(
    ("device_map", "error", "words"),
    [
        ({"hea": "cpu"}, tensorlift.ArgumentError, '"hea", which the module lacks.*"head"'),
        ({"head": "cuda:99"}, tensorlift.DeviceUnavailableError, "cuda:99"),
        ({"head": "meta"}, tensorlift.ArgumentError, "meta"),
        ("auto", TypeError, "dict from names"),
        ({0: "cpu"}, TypeError, "dict from names"),
    ],
)
def test_a_bad_map_is_refused_before_any_change(path, device_map, error, words):
    net = empty_net()
    with pytest.raises(error, match=words):
        tensorlift.load_into(net, path, device_map=device_map)
    assert net.table.is_meta
