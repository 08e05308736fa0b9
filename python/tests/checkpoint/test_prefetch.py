"""safetensors 0.9's `prefetch` and `get_tensor_meta`, for every format and device."""

import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import safetensors
import torch
from support.assemble import WRITERS, as_safetensors, flipped, saved
from support.common import HANG_SECONDS, MIB, large_state, read_bytes, run_forked, sample_state
from support.compare import assert_same

import tensorlift


def settle():
    for thread in threading.enumerate():
        if thread.name == "tensorlift-prefetch":
            thread.join(HANG_SECONDS)


@pytest.fixture
def file(write):
    with tensorlift.safe_open(write(saved(large_state())), host_budget=MIB) as opened:
        yield opened


@pytest.mark.parametrize("form", WRITERS)
def test_each_tensor_is_handed_out_once(write, form):
    want = sample_state()
    with tensorlift.safe_open(write(WRITERS[form](want))) as file:
        loader, order = file.prefetch(), file.offset_keys()
    assert (loader.names(), len(loader)) == (order, len(want))
    got = {"head": loader.take("head"), **dict(loader)}
    assert_same(dict(sorted(got.items())), want)
    assert list(loader) == []
    with pytest.raises(tensorlift.ArgumentError, match="taken already"):
        loader.take("head")


def test_a_plan_on_any_device(file, device):
    want, plan = large_state(), {"d": slice(-5, None), "b": slice(7, 900), "a": None}
    with file.prefetch(plan, device=device) as loader:
        assert loader.names() == ["a", "b", "d"]
        with pytest.raises(tensorlift.ArgumentError, match="not in the plan"):
            loader.take("c00")
        for name, rows in plan.items():
            got = loader.take(name)
            assert got.device == device
            assert_same(got.cpu(), want[name][rows or ...].clone())


def test_numpy_arrays(write):
    with tensorlift.safe_open(write(saved({"w": torch.eye(3)})), "numpy") as file:
        assert numpy.array_equal(file.prefetch({"w": slice(1, 2)}).take("w"), [[0, 1, 0]])


def test_it_reads_before_it_is_asked_and_keeps_nothing_after(file):
    loader = file.prefetch()
    settle()
    before = read_bytes()
    taken = weakref.ref(loader.take("b"))
    assert read_bytes() - before < 4096
    assert taken() is None
    loader.close()
    with pytest.raises(tensorlift.ArgumentError, match="closed"):
        loader.take("a")


def test_threads_share_it_and_a_fork_inherits_it(file):
    want, loader = large_state(), file.prefetch()
    run_forked(lambda: assert_same(dict(loader), want))
    with ThreadPoolExecutor(4) as pool:
        pairs = [pair for part in pool.map(list, [loader] * 4) for pair in part]
    assert len(pairs) == len(want)
    assert_same(dict(sorted(pairs, key=lambda pair: pair[0])), want)


def test_damage_is_an_error_for_that_tensor_alone(write):
    want = large_state()
    data = saved(want)
    path = write(flipped(data, want["c20"]))
    with tensorlift.safe_open(path) as file, file.prefetch() as loader:
        for _ in range(2):
            with pytest.raises(tensorlift.CorruptError, match="c20"):
                loader.take("c20")
        assert_same(loader.take("c21"), want["c21"])


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({}, "empty"),
        ({"absent": None}, "no tensor"),
        ({"head": 1}, "slice or None"),
        ({"head": slice(0, 2, 2)}, "step"),
        ({"head": slice(0, 4)}, "3 rows"),
        ({"step": slice(None)}, "no rows"),
    ],
)
def test_a_bad_plan_is_safetensors_error_under_the_patch(write, plan, words):
    path = write(as_safetensors(sample_state()))
    with tensorlift.patch(), pytest.raises(safetensors.SafetensorError, match=words):
        safetensors.safe_open(path, "pt").prefetch(plan)


def test_metas_are_the_headers_entries(write):
    data = as_safetensors(sample_state())
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    with tensorlift.safe_open(write(data)) as file:
        for name in sample_state():
            meta = file.get_tensor_meta(name)
            got = {"dtype": meta.dtype, "shape": meta.shape, "data_offsets": [*meta.data_offsets]}
            assert got == header[name]


def test_metas_of_another_format(file):
    assert file.get_tensor_meta("b") == ("F32", [1021, 1031], (6, 6 + 1021 * 1031 * 4))
