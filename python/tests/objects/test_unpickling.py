"""weights_only=False, pickle_module and encoding behave as in torch."""

import argparse
import collections
import datetime
import pathlib
import pickle
import types

import numpy as np
import pytest
import torch
from support.assemble import (
    Op,
    call,
    flipped,
    legacy_file,
    named,
    python2_str,
    saved,
    with_state,
    zip_file,
)
from support.common import BOTH_MODES, assert_loads_like_torch, diagnosis, sample_state
from support.compare import assert_same

import tensorlift

LATIN1 = {"name": python2_str("café".encode("latin1"))}


def module_with(unpickler):
    module = types.ModuleType("custom_pickle")
    module.Unpickler, module.load = unpickler, pickle.load
    return module


class Renaming(pickle.Unpickler):
    def find_class(self, module, name):
        return super().find_class("argparse" if module == "moved" else module, name)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_whole_module(write, legacy):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    got = assert_loads_like_torch(write(saved(model, legacy)), weights_only=False)
    assert_same(got(torch.ones(3)).detach(), model(torch.ones(3)).detach())


def test_objects_of_the_standard_library(write):
    state = [
        argparse.Namespace(weight=torch.ones(2)),
        collections.defaultdict(list, a=[torch.ones(1)]),
        collections.deque([1, 2], maxlen=3),
        datetime.datetime(2020, 1, 2),
        pathlib.PurePosixPath("runs/7"),
        (frozenset({1}), range(3), slice(1, None)),
    ]
    assert_loads_like_torch(write(saved(state)), weights_only=False)


@pytest.mark.parametrize("container", [zip_file, legacy_file])
def test_a_pickle_module_does_the_unpickling(write, container):
    path = write(container(call("moved.Namespace")))
    assert tensorlift.load(path, None, module_with(Renaming)) == argparse.Namespace()
    with pytest.raises(ModuleNotFoundError, match="moved"):
        tensorlift.load(path, weights_only=False)


@pytest.mark.parametrize("legacy", [False, True])
def test_an_unpickler_written_in_python(write, legacy):
    path = write(saved(sample_state(), legacy))
    assert_loads_like_torch(path, pickle_module=module_with(pickle._Unpickler))


def test_extra_keywords_go_to_the_unpickler(write):
    received = []

    class Recording(pickle.Unpickler):
        def __init__(self, file, **options):
            received.append(options)
            super().__init__(file)

    assert_loads_like_torch(write(saved(1)), pickle_module=module_with(Recording), flavour="mild")
    ours, theirs = received
    assert ours == theirs


def test_a_pickle_module_contradicts_the_safe_mode(write):
    with pytest.raises(RuntimeError, match="pickle_module"):
        tensorlift.load(write(saved(1)), pickle_module=pickle, weights_only=True)


def test_the_engine_still_moves_the_data(write):
    state = sample_state()
    path = write(flipped(saved(state), state["head"]))
    assert "checksum" in diagnosis(path, weights_only=False)
    got = tensorlift.load(path, weights_only=False, keys="step")
    assert_same(got, {"step": state["step"]})


@BOTH_MODES
@pytest.mark.parametrize("encoding", ["latin1", "bytes", "cp1251"])
def test_the_encoding_of_python2_strings(write, encoding, weights_only):
    assert_loads_like_torch(write(legacy_file(LATIN1)), weights_only, encoding=encoding)


def test_errors_goes_with_encoding(write):
    assert_loads_like_torch(write(legacy_file(LATIN1)), False, encoding="ascii", errors="replace")


@BOTH_MODES
def test_an_undecodable_string_suggests_an_encoding(write, weights_only):
    with pytest.raises((UnicodeDecodeError, tensorlift.Error), match=r"encoding=.latin1"):
        tensorlift.load(write(legacy_file(LATIN1)), weights_only=weights_only)


@BOTH_MODES
def test_a_python2_numpy_array(write, weights_only):
    want = np.array([1.0, -2.5], "<f4")
    dtype = call("numpy.dtype", python2_str(b"f4"), 0, 1)
    dtype = with_state(dtype, (3, python2_str(b"<"), None, None, None, -1, -1, 0))
    arguments = (named("numpy.ndarray"), (0,), python2_str(b"b"))
    empty = Op(pickle.REDUCE, named("numpy.core.multiarray._reconstruct"), arguments)
    array = with_state(empty, (1, (2,), dtype, False, python2_str(want.tobytes())))
    got = tensorlift.load(write(legacy_file(array)), weights_only=weights_only, encoding="latin1")
    assert_same(got, want)
