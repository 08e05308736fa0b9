"""A callable as map_location: torch's contract, and a device as its result."""

import io

import pytest
import torch
from support import fake
from support.assemble import flipped, raw, saved
from support.common import noise, torch_load
from support.compare import assert_same, storage_bytes
from support.models import ABSENT_GPU, places, saved_from

import tensorlift

both_formats = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
both_modes = pytest.mark.parametrize("weights_only", [True, False], ids=["safe", "unsafe"])


def shared_state():
    base = noise(12)
    return {"left": base[:6], "right": base[6:], "ids": noise(3, dtype=torch.int64, seed=1)}


@both_formats
@both_modes
def test_it_gets_each_storage_once_filled_and_on_the_cpu(legacy, weights_only):
    state, seen = shared_state(), []

    def record(storage, tag):
        seen.append((type(storage), storage.device.type, tag, raw(storage_bytes(storage))))
        return storage

    got = tensorlift.load(io.BytesIO(saved(state, legacy)), record, weights_only=weights_only)
    assert_same(got, state)
    contents = raw(noise(12)), raw(state["ids"])
    assert sorted(seen, key=lambda call: -len(call[3])) == [
        (torch.UntypedStorage, "cpu", "cpu", data) for data in contents
    ]


def test_it_gets_the_saved_tag_though_the_device_is_absent():
    data, state = saved_from(a=ABSENT_GPU, b="mps")
    tags = []
    got = tensorlift.load(io.BytesIO(data), lambda storage, tag: tags.append(tag) or storage)
    assert tags == [ABSENT_GPU, "mps"]
    assert_same(got, state)


def test_the_storage_that_it_returns_is_used():
    data = saved(shared_state())

    def zeroed(storage, _):
        return torch.UntypedStorage(storage.nbytes()).fill_(0)

    got = tensorlift.load(io.BytesIO(data), zeroed)
    assert_same(got, torch_load(io.BytesIO(data), map_location=zeroed))
    assert not got["left"].any()


def test_a_storage_that_it_keeps_stays_valid():
    state, kept = {name: noise(5000, seed=seed) for seed, name in enumerate("abc")}, []
    tensorlift.load(io.BytesIO(saved(state)), lambda storage, _: kept.append(storage) or "meta")
    assert [raw(storage_bytes(storage)) for storage in kept] == list(map(raw, state.values()))


def test_none_means_the_saved_device():
    data, state = saved_from(a="cpu")
    assert_same(tensorlift.load(io.BytesIO(data), lambda *_: None), state)
    with pytest.raises(tensorlift.DeviceUnavailableError, match=ABSENT_GPU):
        tensorlift.load(io.BytesIO(saved_from(a=ABSENT_GPU)[0]), lambda *_: None)


def test_its_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        tensorlift.load(io.BytesIO(saved(shared_state())), lambda *_: 1 / 0)


def test_a_result_of_another_type_is_a_type_error():
    with pytest.raises(TypeError, match="map_location"):
        tensorlift.load(io.BytesIO(saved(shared_state())), lambda *_: 1.5)


def test_it_never_sees_damaged_data():
    data, state = saved_from(a="cpu")
    with pytest.raises(tensorlift.CorruptError, match="checksum"):
        tensorlift.load(io.BytesIO(flipped(data, state["a"])), lambda *_: pytest.fail("called"))


@both_formats
@both_modes
def test_it_may_return_a_device(other_device, kind, legacy, weights_only):
    file = io.BytesIO(saved(shared_state(), legacy))
    got = tensorlift.load(file, lambda *_: other_device, weights_only=weights_only)
    assert_same(got, shared_state(), other_device, exact=kind.has_storage)


def test_each_storage_may_get_its_own_answer(device, other_device):
    data, state = saved_from(a="cuda:0", b="cuda:1", c=other_device)

    def choose(storage, tag):
        return {"cuda:0": str(device), "cuda:1": storage}.get(tag)

    got = tensorlift.load(io.BytesIO(data), choose)
    assert places(got) == {"a": str(device), "b": "cpu", "c": str(other_device)}
    assert_same({name: tensor.cpu() for name, tensor in got.items()}, state)


@pytest.mark.kinds(*fake.WITH_STORAGE)
@both_formats
@both_modes
def test_it_may_move_the_storage_itself(device, legacy, weights_only):
    file = io.BytesIO(saved(shared_state(), legacy))
    got = tensorlift.load(file, lambda s, _: s.to(device=device), weights_only=weights_only)
    assert_same(got, shared_state(), device)
