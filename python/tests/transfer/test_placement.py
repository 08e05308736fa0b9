"""Placement by name, bookkeeping left on the CPU, and `misplaced`."""

import io

import pytest
import torch
from support.assemble import WRITERS, retagged, saved
from support.common import BOTH_MODES, diagnosis, noise
from support.compare import assert_same
from support.models import ABSENT_GPU, TiedNet, places, saved_from
from torch.testing._internal.two_tensor import TwoTensor

import tensorlift

NAMES = ("embed", "layers.1.bias", "layers.1.weight", "layers.10.weight")


def layers():
    return {name: noise(5, seed=seed) for seed, name in enumerate(NAMES)}


def placed(device_map, map_location=None):
    got = tensorlift.load(io.BytesIO(saved(layers())), map_location, device_map=device_map)
    return [str(tensor.device) for tensor in got.values()]


def test_a_prefix_matches_whole_parts_of_names():
    assert placed({"layers.1": "meta"}) == ["cpu", "meta", "meta", "cpu"]


@pytest.mark.parametrize("order", [1, -1])
def test_the_longest_match_wins(order):
    rules = [("", "meta"), ("layers", "cpu"), ("layers.1.bias", "meta")]
    assert placed(dict(rules[::order])) == ["meta", "meta", "cpu", "cpu"]


def test_the_rest_follow_map_location():
    assert placed({"embed": "cpu"}, "meta") == ["cpu", "meta", "meta", "meta"]


def test_a_device_map_overrides_an_absent_saved_device():
    data, state = saved_from(a=ABSENT_GPU)
    assert_same(tensorlift.load(io.BytesIO(data), device_map={"": "cpu"}), state)


def test_an_absent_device_in_a_device_map_is_refused(write):
    path, rules = write(saved(layers())), {"embed": ABSENT_GPU}
    assert ABSENT_GPU in diagnosis(path, tensorlift.DeviceUnavailableError, device_map=rules)


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_a_model_is_split_over_devices(write, device, other_device, form):
    rules = {"": 0, "layers.1": other_device, "layers.1.bias": "cpu"}
    got = tensorlift.load(write(WRITERS[form](layers())), device_map=rules)
    assert [tensor.device.index for tensor in got.values()] == [0, None, 1, 0]
    assert_same({name: tensor.cpu() for name, tensor in got.items()}, layers())


def test_the_attributes_of_a_pickled_module_are_names(device, other_device):
    rules = {"shift": other_device, "last.scale": "cpu"}
    net = tensorlift.load(
        io.BytesIO(saved(TiedNet())), device, weights_only=False, device_map=rules
    )
    assert sorted(tensorlift.misplaced(net, device)) == ["last.scale", "shift"]
    assert (net.shift.device, net.last.scale.is_cpu) == (other_device, True)


def test_tied_weights_sent_apart_both_arrive(device, other_device):
    weight = noise(4, 4)
    state = {"embed": weight.detach(), "head": weight.detach()}
    rules = {"embed": device, "head": other_device}
    got = tensorlift.load(io.BytesIO(saved(state)), device_map=rules)
    assert places(got) == {name: str(place) for name, place in rules.items()}
    assert_same({name: tensor.cpu() for name, tensor in got.items()}, state, exact=False)


def training_state():
    """Adam's state is written out, because making an optimizer takes seconds of imports."""
    moments = {name: torch.rand(4, 4) for name in ("exp_avg", "exp_avg_sq")}
    adam = {"state": {0: {"step": torch.tensor(3.0), **moments}}, "param_groups": [{"params": [0]}]}
    return {
        "model": TiedNet().state_dict(),
        "optimizer": adam,
        "rng_state": torch.get_rng_state(),
    }


@pytest.mark.parametrize("weights_only", [True, False], ids=["safe", "unsafe"])
def test_bookkeeping_can_stay_on_the_cpu(device, weights_only):
    state = training_state()
    file = io.BytesIO(saved(state))
    got = tensorlift.load(file, device, weights_only=weights_only, bookkeeping_on_cpu=True)
    assert places(got["optimizer"]["state"][0]) == {
        "step": "cpu",
        "exp_avg": str(device),
        "exp_avg_sq": str(device),
    }
    assert set(places(got["model"]).values()) == {str(device)}
    draw = torch.rand(3)
    torch.set_rng_state(got["rng_state"])
    assert torch.equal(torch.rand(3), draw)


def test_bookkeeping_moves_by_default_as_in_torch():
    got = tensorlift.load(io.BytesIO(saved(training_state())), "meta")
    assert got["rng_state"].is_meta
    assert got["optimizer"]["state"][0]["step"].is_meta


def test_weights_that_only_resemble_bookkeeping_move():
    state = {"step": noise(4, 4), "time_step": noise(1), "mask": noise(64, dtype=torch.uint8)}
    got = tensorlift.load(io.BytesIO(saved(state)), "meta", bookkeeping_on_cpu=True)
    assert set(places(got).values()) == {"meta"}


def test_a_step_that_was_saved_from_a_gpu_follows_map_location():
    state = {"state": {0: {"step": torch.tensor(3.0)}}}
    file = io.BytesIO(retagged(saved(state), ABSENT_GPU))
    assert tensorlift.load(file, "meta", bookkeeping_on_cpu=True)["state"][0]["step"].is_meta


def test_misplaced_names_parameters_buffers_and_attributes():
    net = TiedNet()
    net.last.register_buffer("cache", torch.ones(1), persistent=False)
    net.last.register_buffer("unset", None)
    assert tensorlift.misplaced(net, "cpu") == []
    assert tensorlift.misplaced(net, "cpu:0") == []
    names = set(tensorlift.misplaced(net, "meta")) - {"last.weight"}  # A second name of one tensor.
    assert names == {"first.weight", "first.scale", "last.scale", "last.cache", "shift"}


def test_misplaced_finds_what_to_leaves_behind():
    net = TiedNet()
    net.last.tables = {"sin": [torch.ones(1)]}
    net.last.tables["loop"] = net.last.tables
    assert sorted(tensorlift.misplaced(net.to("meta"), "meta")) == ["last.tables.sin.0", "shift"]


def test_misplaced_tells_indices_apart(device, other_device):
    layer = TiedNet().first.to(device)
    layer.scale = layer.scale.cpu().to(other_device)
    assert tensorlift.misplaced(layer, device) == ["scale"]
    assert tensorlift.misplaced(layer, str(other_device)) == ["weight"]


@BOTH_MODES
@pytest.mark.parametrize("names", [["moved"], ["moved.a", "moved.b"]], ids=["outer", "inner"])
@pytest.mark.parametrize("keys", [None, ["moved", "last"]])
def test_a_wrapper_subclass_goes_with_its_inner_tensors(write, allow, weights_only, names, keys):
    allow(TwoTensor)
    state = {name: TwoTensor(torch.ones(2), torch.ones(2)) for name in ("first", "moved", "last")}
    device_map = dict.fromkeys(names, "meta")
    path = write(saved(state))
    got = tensorlift.load(path, device_map=device_map, keys=keys, weights_only=weights_only)
    for name, wrapper in got.items():
        devices = {tensor.device.type for tensor in (wrapper, wrapper.a, wrapper.b)}
        assert devices == {"meta" if name == "moved" else "cpu"}
