"""The map_location grammar: strings, devices, integers and dicts."""

import io
import warnings

import pytest
import torch
from support import fake
from support.assemble import flipped, saved
from support.common import cli_json, diagnosis, run_cli, sample_state
from support.compare import assert_same
from support.models import ABSENT_GPU, places, saved_from

import tensorlift

CPU, META = torch.device("cpu"), torch.device("meta")


def load_tagged(map_location, **locations):
    data, state = saved_from(**locations)
    got = tensorlift.load(io.BytesIO(data), map_location)
    for name, tensor in got.items():
        if not tensor.is_meta:
            assert_same(tensor.cpu(), state[name], exact=False)
    return places(got)


@pytest.mark.parametrize("spelling", ["cpu", "cpu:0", CPU, torch.device("cpu", 0)], ids=repr)
def test_every_spelling_of_the_cpu(spelling):
    assert load_tagged(spelling, a=ABSENT_GPU, b="mps") == {"a": "cpu", "b": "cpu"}


@pytest.mark.parametrize("spelling", ["meta", META], ids=repr)
def test_meta_gives_shapes_and_reads_no_data(write, spelling):
    state = sample_state()
    got = tensorlift.load(write(flipped(saved(state), state["block.weight"])), spelling)
    assert_same(got, {name: tensor.to(META) for name, tensor in state.items()})


@pytest.mark.parametrize("key", ["cuda:99", "cuda", torch.device("cuda:99"), torch.device("cuda")])
@pytest.mark.parametrize("value", ["meta", META], ids=repr)
def test_a_dict_takes_strings_and_devices(key, value):
    assert load_tagged({key: value}, a=ABSENT_GPU, b="cpu") == {"a": "meta", "b": "cpu"}


@pytest.mark.parametrize("order", [1, -1])
def test_an_index_wins_over_a_bare_type(order):
    rules = dict([("cuda", "cpu"), ("cuda:9", "meta")][::order])
    got = load_tagged(rules, a="cuda:0", b="cuda:9", c="cuda:99")
    assert got == {"a": "cpu", "b": "meta", "c": "cpu"}


def test_rules_do_not_chain():
    got = load_tagged({ABSENT_GPU: "cpu", "cpu": "meta"}, a=ABSENT_GPU, b="cpu")
    assert got == {"a": "cpu", "b": "meta"}


@pytest.mark.parametrize("rules", [{"0": "dml"}, {"cuda:0": "meta"}, {torch.device("mps"): META}])
def test_a_dict_that_matches_nothing_warns_with_the_tags_of_the_file(rules):
    with pytest.warns(UserWarning, match="map_location.*cpu"):
        assert load_tagged(rules, a="cpu") == {"a": "cpu"}


def test_a_dict_that_matches_something_is_silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = load_tagged({"cuda": "cpu", "xpu": "cpu"}, a="cuda:1", b="cpu")
    assert got == {"a": "cpu", "b": "cpu"}


def test_an_absent_saved_device_is_explained_before_any_data_is_read(write):
    data, state = saved_from(a="cpu", b="cuda:98", c=ABSENT_GPU)
    message = diagnosis(write(flipped(data, state["a"])), tensorlift.DeviceUnavailableError)
    for word in ("cuda:98", ABSENT_GPU, "cpu", "map_location"):
        assert word in message


@pytest.mark.parametrize(
    "target",
    [ABSENT_GPU, "xpu:99", "mps:99", "privateuseone:99", "dml:99", 99, {"cpu": ABSENT_GPU}],
)
def test_an_absent_target_is_refused(write, target):
    data, state = saved_from(a="cpu")
    path = write(flipped(data, state["a"]))
    assert "cpu" in diagnosis(path, tensorlift.DeviceUnavailableError, map_location=target)


def test_a_tag_that_torch_does_not_know_can_be_mapped(write):
    assert load_tagged({"abacus": "cpu"}, a="abacus:3") == {"a": "cpu"}
    path = write(saved_from(a="abacus:3")[0])
    assert "abacus:3" in diagnosis(path, tensorlift.DeviceUnavailableError)


@pytest.mark.parametrize("target", ["", "cuda:x", "cuda:-1", "gpu 0", -1], ids=repr)
def test_a_malformed_device_is_an_argument_error(target):
    with pytest.raises(tensorlift.ArgumentError):
        load_tagged(target, a="cpu")


@pytest.mark.parametrize("target", [1.5, ["cpu"], {"cpu": 1.5}], ids=repr)
def test_another_type_is_a_type_error(target):
    with pytest.raises(TypeError):
        load_tagged(target, a="cpu")


def test_the_cli_has_the_same_grammar(write):
    path = write(saved_from(a="cuda:98", b=ABSENT_GPU)[0])
    assert cli_json("load", path, "--map", "cuda=cpu")["devices"] == ["cpu"]
    assert ABSENT_GPU in run_cli("load", path, "--map", "cuda:98=cpu", status=1)[1]


@pytest.mark.parametrize("spell", [lambda device: device, str], ids=["device", "string"])
def test_a_device_replaces_every_tag(other_device, spell):
    got = load_tagged(spell(other_device), a="cpu", b=ABSENT_GPU)
    assert set(got.values()) == {str(other_device)}
    assert tensorlift.device(spell(other_device)) == other_device


@pytest.mark.kinds(*fake.WITH_EVERY_DTYPE)
def test_a_bare_type_means_the_current_device(device):
    assert load_tagged(device.type, a="cpu") == {"a": str(device)}


def test_an_integer_is_an_index_of_the_accelerator(device, other_device):
    assert load_tagged(0, a="cpu") == {"a": str(device)}
    assert load_tagged({"cpu": 1}, a="cpu") == {"a": str(other_device)}


def test_the_device_keyword(other_device):
    got = tensorlift.load(io.BytesIO(saved(sample_state())), device=other_device)
    assert_same(got, sample_state(), other_device, exact=False)


def test_none_restores_each_saved_device(device, other_device):
    locations = {"a": str(other_device), "b": "cpu", "c": str(device)}
    assert load_tagged(None, **locations) == locations


def test_a_dict_sends_each_tag_to_its_own_device(device, other_device):
    got = load_tagged(
        {"cuda:0": other_device, "cuda": str(device)}, a="cuda:0", b="cuda:1", c="cpu"
    )
    assert got == {"a": str(other_device), "b": str(device), "c": "cpu"}


def test_an_absent_index_is_refused_with_the_devices_present(write, other_device, panel):
    path = write(saved_from(a="cpu", b=ABSENT_GPU)[0])
    absent = f"{other_device.type}:{fake.DEVICE_COUNT}"
    rules = {"cpu": other_device, "cuda": absent}
    message = diagnosis(path, tensorlift.DeviceUnavailableError, map_location=rules)
    assert absent in message
    assert ABSENT_GPU in message
    assert str(other_device) in message or "dml:1" in message
    assert panel.copies == 0
