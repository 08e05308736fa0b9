"""The default mode runs nothing from the file, and builds all that is harmless."""

import argparse
import collections
import contextlib
import fractions
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from support.assemble import (
    Op,
    call,
    legacy_file,
    named,
    saved,
    storage,
    tar_file,
    tensor,
    unzipped,
    with_state,
    zip_file,
    zipped,
)
from support.common import BOTH_MODES, assert_loads_like_torch, cli_json, run_cli, torch_load
from support.compare import assert_same

import tensorlift

FORCE_SAFE, FORCE_UNSAFE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
CONTAINERS = {
    "zip": zip_file,
    "legacy": legacy_file,
    "tar": lambda graph: tar_file(graph, {}, {}),
}


class Config:
    def __init__(self, scale):
        self.scale = scale


class Restored(Config):
    def __setstate__(self, state):
        self.total = state["scale"].sum().item()


Point = collections.namedtuple("Point", "x y")


@pytest.fixture
def marker(tmp_path):
    """A folder that exists only if a file got to run its code."""
    return tmp_path / "ran"


@pytest.fixture
def active(write, marker):
    return write(zip_file(call("os.mkdir", str(marker))))


def ways_to_call(target):
    function, text = named("os.mkdir"), pickle.dumps(target, 0).partition(b"\n")[0] + b"\n"
    return {
        "REDUCE": call("os.mkdir", target),
        "STACK_GLOBAL": Op(pickle.REDUCE, Op(pickle.STACK_GLOBAL, "os", "mkdir"), (target,)),
        "INST": Op(pickle.MARK + text + pickle.INST + b"os\nmkdir\n"),
        "OBJ": Op(pickle.OBJ, Op(pickle.MARK), function, target),
        "discarded": Op(pickle.POP, None, call("os.mkdir", target)),
        "as an argument": call(
            "torch._tensor._rebuild_from_type_v2", function, named("torch.Tensor"), (target,), {}
        ),
        "by a dotted name": Op(
            pickle.REDUCE,
            Op(pickle.PROTO + b"\4" + pickle.STACK_GLOBAL, "torch.serialization", "os.mkdir"),
            (target,),
        ),
    }


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("way", ways_to_call(""))
def test_a_call_is_refused_before_it_runs(write, marker, container, way):
    path = write(CONTAINERS[container](ways_to_call(str(marker))[way]))
    with pytest.raises(tensorlift.RefusedError, match="mkdir"):
        tensorlift.load(path)
    assert not marker.exists()
    with contextlib.suppress(AttributeError):  # One way fails, after its call.
        torch_load(path)
    assert marker.exists(), "the file would have done nothing anyway"


def test_listing_a_file_runs_nothing(active, marker):
    with tensorlift.safe_open(active) as file:
        assert file.keys() == []
    assert cli_json("inspect", active)["globals"] == ["os.mkdir"]
    assert not marker.exists()


def test_a_refused_module_is_not_imported(write, monkeypatch):
    monkeypatch.syspath_prepend(write(b"class Thing: pass", "planted.py").parent)
    with pytest.raises(tensorlift.RefusedError, match=r"planted\.Thing"):
        tensorlift.load(write(zip_file(call("planted.Thing"))))
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    "name", ["torch.load", "torch.storage._load_from_bytes", "numpy.load", "builtins.getattr"]
)
def test_living_in_a_trusted_package_is_not_enough(write, name):
    with pytest.raises(tensorlift.RefusedError, match=name):
        tensorlift.load(write(zip_file(named(name))))


@pytest.mark.parametrize(
    "change",
    [
        lambda target: with_state(target, {"planted": 1}),
        lambda target: with_state(target, (None, {"planted": 1})),
    ],
    ids=["dict", "slots"],
)
@pytest.mark.parametrize("name", ["torch._utils._rebuild_tensor", "collections.Counter"])
def test_a_file_cannot_alter_an_allowed_global(write, name, change):
    with pytest.raises(tensorlift.Error):
        tensorlift.load(write(zip_file(change(named(name)))))
    assert not hasattr(torch._utils._rebuild_tensor, "planted")
    assert not hasattr(collections.Counter, "planted")


def test_sparse_indices_are_checked(write):
    indices = tensor(storage("0", 1, kind="Long"), (1, 1), (1, 1))
    data = (indices, tensor(storage("1", 1), (1,)), torch.Size([4]), False)
    graph = call("torch._utils._rebuild_sparse_tensor", torch.sparse_coo, data)
    with pytest.raises(tensorlift.CorruptError):
        tensorlift.load(write(zip_file(graph, [torch.tensor([1 << 40]), torch.ones(1)])))


def test_a_refusal_lists_every_global_that_is_needed(write):
    state = [argparse.Namespace(), torch.ones(1), fractions.Fraction(1, 3), Config(1)]
    needed = ["argparse.Namespace", "fractions.Fraction", f"{__name__}.Config"]
    path = write(saved(state))
    with pytest.raises(tensorlift.RefusedError) as caught:
        tensorlift.load(path)
    message = str(caught.value)
    assert [name for name in [*needed, path.name, "add_safe_globals"] if name not in message] == []
    assert "_rebuild_tensor" not in message
    assert set(needed) < set(cli_json("inspect", path)["globals"])
    listing = run_cli("inspect", path)[0]
    assert [name for name in needed if name not in listing] == []


@pytest.mark.parametrize("protocol", [2, 4])
def test_add_safe_globals(write, allow, protocol):
    state = [Config(torch.ones(2)), Point(1, torch.ones(1)), argparse.Namespace(lr=0.1)]
    path = write(saved(state, pickle_protocol=protocol))
    allow(Config, Point)
    with pytest.raises(tensorlift.RefusedError, match="Namespace") as caught:
        tensorlift.load(path)
    assert "Config" not in str(caught.value)
    allow(argparse.Namespace)
    assert_loads_like_torch(path)
    torch.serialization.clear_safe_globals()
    with pytest.raises(tensorlift.RefusedError, match="Config"):
        tensorlift.load(path)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch takes no (object, name) pairs")
def test_add_safe_globals_under_another_name(write, allow):
    allow((Config, "old.place.Config"))
    assert_same(tensorlift.load(write(zip_file(call("old.place.Config", 3)))), Config(3))


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch blocks no modules")
def test_the_modules_that_torch_blocks_cannot_be_allowed(write, allow, marker):
    allow(os.mkdir)
    with pytest.raises(tensorlift.RefusedError):
        tensorlift.load(write(zip_file(call("posix.mkdir", str(marker)))))
    assert not marker.exists()


@pytest.mark.parametrize("legacy", [False, True])
@BOTH_MODES
def test_setstate_sees_filled_tensors(write, allow, legacy, weights_only):
    allow(Restored)
    path = write(saved(Restored(torch.arange(5.0)), legacy))
    assert tensorlift.load(path, weights_only=weights_only).total == 10


def test_every_global_that_torch_allows_is_allowed(write):
    refused = []
    for name in torch._weights_only_unpickler._get_allowed_globals():
        try:
            tensorlift.load(write(zip_file(named(name))))
        except tensorlift.RefusedError:
            refused.append(name)
    assert refused == []


@pytest.mark.parametrize("value", ["1", "y", "YES", "True"])
def test_the_safe_mode_can_be_forced(active, marker, monkeypatch, value):
    monkeypatch.setenv(FORCE_SAFE, value)
    with pytest.raises(tensorlift.RefusedError):
        tensorlift.load(active, weights_only=False)
    assert not marker.exists()


@pytest.mark.parametrize("variable", [FORCE_SAFE, FORCE_UNSAFE])
def test_a_variable_set_to_zero_forces_nothing(active, marker, monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    with pytest.raises(tensorlift.RefusedError):
        tensorlift.load(active)
    tensorlift.load(active, weights_only=False)
    assert marker.exists()


def test_forcing_the_unsafe_mode_changes_only_the_default(active, marker, monkeypatch):
    monkeypatch.setenv(FORCE_UNSAFE, "1")
    with pytest.raises(tensorlift.RefusedError):
        tensorlift.load(active, weights_only=True)
    with pytest.warns(UserWarning, match=FORCE_UNSAFE):
        tensorlift.load(active)
    assert marker.exists()


def test_forcing_both_modes_is_an_error(active, monkeypatch):
    monkeypatch.setenv(FORCE_SAFE, "1")
    monkeypatch.setenv(FORCE_UNSAFE, "1")
    with pytest.raises(RuntimeError, match=FORCE_UNSAFE):
        tensorlift.load(active)


@pytest.mark.parametrize("options", [{"weights_only": False}, {"pickle_module": pickle}], ids=str)
def test_a_file_named_safetensors_never_runs_code(active, marker, options):
    path = active.rename(active.with_suffix(".safetensors"))
    with pytest.raises(tensorlift.RefusedError):
        tensorlift.load(path, **options)
    with path.open("rb") as file, pytest.raises(tensorlift.RefusedError):
        tensorlift.load(file, **options)
    assert not marker.exists()


def numpy_values():
    grid = np.arange(6).reshape(2, 3)
    codes = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", ">i4", "S3", "U2"]
    return {
        "arrays": [grid.astype(code) for code in codes],
        "scalars": [grid.astype(code)[1, 1] for code in codes],
        "layouts": [np.asfortranarray(grid), grid[:, ::2], np.zeros((0, 2)), np.array(1.5)],
        "shared": [grid, grid],
        "dtype": np.dtype("float32"),
        "rng": np.random.RandomState(0).get_state(),
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_scalars_and_plain_arrays(write, protocol):
    assert_loads_like_torch(write(saved(numpy_values(), pickle_protocol=protocol)))


@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_both_spellings_of_numpy(write, module):
    original = write(saved(numpy_values()), "original.pt")
    records = unzipped(original.read_bytes())
    text = records["data.pkl"].replace(b"numpy._core.", b"numpy.core.")
    records["data.pkl"] = text.replace(b"numpy.core.", module)
    assert module in records["data.pkl"]
    assert_same(tensorlift.load(write(zipped(records))), torch_load(original))


@pytest.mark.parametrize(
    "array", [np.array([{}, None]), np.zeros(2, "i4,f4")], ids=["object", "structured"]
)
def test_other_numpy_arrays_need_the_unsafe_mode(write, array):
    path = write(saved(array))
    with pytest.raises(tensorlift.RefusedError):
        tensorlift.load(path)
    assert_loads_like_torch(path, weights_only=False)


def test_the_array_constructor_cannot_be_called(write):
    # With an object dtype it would take the bytes of a buffer for pointers.
    with pytest.raises(tensorlift.Error):
        tensorlift.load(write(zip_file(call("numpy.ndarray", (1,), "O", bytes(8)))))


def test_every_dtype_and_quantization_scheme_is_a_safe_value(tmp_path):
    values = [v for v in vars(torch).values() if type(v) in (torch.dtype, torch.qscheme)]
    assert torch.uint16 in values
    torch.save(values, tmp_path / "values.pt")
    assert tensorlift.load(tmp_path / "values.pt") == values
