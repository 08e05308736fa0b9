"""The arguments of load, on the CPU."""

import gc
import importlib.resources
import inspect
import pickle
import threading
from pathlib import Path

import pytest
import torch
from support.assemble import WRITERS, flipped, retagged, saved
from support.common import (
    KIB,
    assert_loads_like_torch,
    diagnosis,
    large_state,
    open_descriptors,
    sample_state,
)
from support.compare import assert_same

import tensorlift

ABSENT_GPU = "cuda:99"


@pytest.fixture
def path(write):
    return write(saved(sample_state()))


@pytest.fixture
def training(write):
    state = {
        "model": {"layer1.weight": torch.ones(2), "layer10.weight": torch.zeros(3)},
        "ema": {"layer1.weight": torch.full((2,), 0.5)},
        "epoch": 3,
    }
    return write(saved(state)), state


def test_the_positional_arguments_are_those_of_torch():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(tensorlift.load) == positional(torch.load)


def test_the_package_is_typed_and_knows_its_version():
    assert (importlib.resources.files("tensorlift") / "py.typed").is_file()
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert f'\nversion = "{tensorlift.__version__}"\n' in project


@pytest.mark.parametrize(
    ("error", "base"),
    [
        (tensorlift.CorruptError, RuntimeError),
        (tensorlift.UnsupportedError, RuntimeError),
        (tensorlift.LimitError, RuntimeError),
        (tensorlift.DeviceUnavailableError, RuntimeError),
        (tensorlift.DeviceError, RuntimeError),
        (tensorlift.RefusedError, pickle.UnpicklingError),
        (tensorlift.OutOfMemoryError, MemoryError),
        (tensorlift.ArgumentError, ValueError),
    ],
)
def test_errors_suit_existing_handlers_and_cross_processes(error, base):
    copy = pickle.loads(pickle.dumps(error("why")))
    assert (type(copy), str(copy)) == (error, "why")
    assert isinstance(copy, base)
    assert isinstance(copy, tensorlift.Error)


@pytest.mark.parametrize("argument", ["map_location", "device"])
@pytest.mark.parametrize("cpu", ["cpu", "cpu:0", torch.device("cpu")], ids=repr)
def test_a_file_from_a_gpu_loads_to_the_cpu(write, argument, cpu):
    path = write(retagged(saved(sample_state()), ABSENT_GPU))
    assert_same(tensorlift.load(path, **{argument: cpu}), sample_state())


def test_no_map_location_means_the_saved_device(write):
    path = write(retagged(saved(sample_state()), ABSENT_GPU))
    message = diagnosis(path, tensorlift.DeviceUnavailableError)
    assert ABSENT_GPU in message
    assert "map_location" in message


def test_an_absent_device_is_found_before_any_data_is_read(write):
    state = sample_state()
    path = write(flipped(saved(state), state["block.weight"]))
    assert "cuda" in diagnosis(path, tensorlift.DeviceUnavailableError, map_location=ABSENT_GPU)


def test_device_and_map_location_exclude_each_other(path):
    with pytest.raises(tensorlift.ArgumentError, match="map_location"):
        tensorlift.load(path, map_location="cpu", device="cpu")


def test_the_default_device_and_dtype_do_not_affect_a_load(path):
    want = sample_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = tensorlift.load(path)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(got, want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_load_works_without_autograd(write, mode):
    path = write(saved(torch.nn.Linear(2, 3).state_dict(keep_vars=True)))
    with mode():
        assert_loads_like_torch(path)


@pytest.mark.parametrize("form", WRITERS)
def test_tensors_own_their_memory(write, form):
    path = write(WRITERS[form](sample_state()))
    descriptors = open_descriptors()
    got = tensorlift.load(path)
    assert open_descriptors() == descriptors
    path.write_bytes(bytes(path.stat().st_size))
    gc.collect()
    assert_same(got, sample_state())
    got["block.weight"].resize_(10_000).zero_()
    assert_same(got["block.bias"], sample_state()["block.bias"])


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ("head", ["head"]),
        (["step", "block.bias"], ["block.bias", "step"]),
        ({"block"}, ["block.bias", "block.weight"]),
        (lambda name: name.endswith("k"), ["mask"]),
        ([], []),
    ],
    ids=["name", "list", "prefix", "predicate", "nothing"],
)
def test_keys_select_in_the_order_of_the_file(write, form, keys, names):
    state = sample_state()
    got = tensorlift.load(write(WRITERS[form](state)), keys=keys)
    assert_same(got, {name: state[name] for name in names})


def test_keys_may_be_an_iterator(path):
    assert list(tensorlift.load(path, keys=iter(["head", "mask"]))) == ["head", "mask"]


def test_a_key_selects_all_below_it(training):
    path, state = training
    assert_same(tensorlift.load(path, keys="model"), {"model": state["model"]})


def test_a_key_matches_whole_parts_of_names(training):
    path, state = training
    want = {"model": {"layer1.weight": state["model"]["layer1.weight"]}}
    assert_same(tensorlift.load(path, keys="model.layer1"), want)


def test_either_name_of_a_tied_weight_selects_it(write):
    weight = torch.arange(4.0)
    path = write(saved({"embed": weight, "head": weight, "other": torch.ones(1)}))
    assert_same(tensorlift.load(path, keys="head"), {"head": weight})
    assert_same(tensorlift.load(path, keys=["embed", "head"]), {"embed": weight, "head": weight})


def test_an_unknown_key_is_an_error(path):
    assert "haed" in diagnosis(path, tensorlift.ArgumentError, keys=["mask", "haed"])


def test_tensors_outside_the_selection_are_not_read(write):
    state = sample_state()
    path = write(flipped(saved(state), state["block.weight"]))
    assert_same(tensorlift.load(path, keys="head"), {"head": state["head"]})


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("budget", [None, 256 * KIB, 300_001, "1.5 MB"])
def test_any_host_budget_gives_the_same_result(write, form, budget):
    state = large_state()
    assert_same(tensorlift.load(write(WRITERS[form](state)), host_budget=budget), state)


@pytest.mark.parametrize("budget", [0, -1, 256 * KIB - 1, "1KiB", "plenty", "", "5 parsecs"])
def test_a_bad_host_budget_is_an_error(path, budget):
    with pytest.raises(tensorlift.ArgumentError):
        tensorlift.load(path, host_budget=budget)


@pytest.mark.parametrize(
    "options",
    [{"host_budget": [1]}, {"keys": 3}, {"progress": "yes"}, {"dtype": 16}],
    ids=repr,
)
def test_an_argument_of_the_wrong_type_is_a_type_error(path, options):
    with pytest.raises(TypeError):
        tensorlift.load(path, **options)


def test_a_misspelt_argument_is_not_ignored(path):
    with pytest.raises(TypeError, match="map_locatoin"):
        tensorlift.load(path, map_locatoin="cpu")


@pytest.mark.parametrize("form", WRITERS)
def test_progress_counts_up_to_the_size_of_the_data(write, form):
    state, calls, threads = large_state(), [], set()

    def report(done, total):
        calls.append((done, total))
        threads.add(threading.current_thread())

    tensorlift.load(write(WRITERS[form](state)), progress=report)
    size = sum(values.nbytes for values in state.values())
    assert calls == sorted(calls)
    assert calls[-1] == (size, size)
    assert {total for _, total in calls} == {size}
    assert threads == {threading.current_thread()}


def test_an_exception_from_progress_cancels_the_load(path):
    def cancel(done, total):
        raise LookupError("enough")

    descriptors = open_descriptors()
    with pytest.raises(LookupError, match="enough"):
        tensorlift.load(path, progress=cancel)
    gc.collect()
    assert open_descriptors() == descriptors
    assert_loads_like_torch(path)


def test_progress_true_draws_a_bar_on_stderr(path, capfd):
    tensorlift.load(path, progress=True)
    output = capfd.readouterr()
    assert "100%" in output.err
    assert output.out == ""


@pytest.mark.parametrize("progress", [None, False])
def test_a_load_is_silent_otherwise(path, capfd, recwarn, progress):
    tensorlift.load(path, progress=progress)
    assert capfd.readouterr() == ("", "")
    assert [str(warning.message) for warning in recwarn] == []
