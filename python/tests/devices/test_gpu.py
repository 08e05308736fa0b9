"""The CUDA back end, on a GPU or on the substitute: see support/cuda_substitute/harness.py."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.assemble import WRITERS, flipped, saved
from support.common import (
    BOTH_MODES,
    KIB,
    MIB,
    cli_json,
    diagnosis,
    large_state,
    noise,
    sample_state,
    torch_load,
)
from support.compare import assert_same
from support.gpus import BUSY_CYCLES, TWO_GPUS, allocated

import tensorlift


@pytest.mark.parametrize("budget", [None, 256 * KIB])
@pytest.mark.parametrize("form", WRITERS)
def test_every_format(write, form, budget):
    state = large_state() | sample_state()
    got = tensorlift.load(write(WRITERS[form](state)), "cuda", host_budget=budget)
    assert_same(got, state, "cuda:0")


@BOTH_MODES
def test_views_parameters_and_sparse_tensors(write, weights_only):
    base = noise(24)
    state = [base[2:], base.view(4, 6).t(), torch.nn.Parameter(base), torch.eye(3).to_sparse()]
    path = write(saved(state))
    got = tensorlift.load(path, device="cuda", weights_only=weights_only)
    assert_same(got, torch_load(path, map_location="cuda"), "cuda:0")


def test_a_file_object():
    state = large_state()
    assert_same(tensorlift.load(io.BytesIO(saved(state)), "cuda"), state, "cuda:0")


def test_none_restores_the_saved_devices(write):
    state = {"gpu": noise(100, seed=1).cuda(), "cpu": noise(100, seed=2)}
    assert_same(tensorlift.load(write(saved(state))), state, device=None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_cast(write, dtype):
    values, count = torch.linspace(-9, 9, 1_000_003), torch.arange(3)
    path = write(saved([values, count]))
    got = tensorlift.load(path, "cuda", dtype=dtype, host_budget=256 * KIB)
    assert_same(got, [values.to(dtype), count], "cuda:0")


def test_safe_open(write):
    state = large_state()
    with tensorlift.safe_open(write(saved(state)), device="cuda:0") as file:
        assert_same(dict(file.tensors()), state, "cuda:0")
        assert_same(file.get_slice("b")[3:9], state["b"][3:9], "cuda:0", exact=False)


def test_threads_that_have_not_used_cuda(write):
    state = large_state()
    path = write(saved(state))
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: tensorlift.load(path, "cuda:0"), range(8)):
            assert_same(got, state, "cuda:0")


@pytest.mark.parametrize("side_stream", [True, False], ids=["side stream", "default stream"])
def test_a_load_waits_for_the_last_user_of_its_memory(write, side_stream):
    values = noise(MIB)
    path = write(saved(values))
    stream = torch.cuda.Stream() if side_stream else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        # The first launch of a kernel loads it, which can wait for the whole device.
        tensorlift.load(path, "cuda").fill_(7)
        torch.cuda._sleep(1)
        allocated()
        torch.cuda.empty_cache()
        old = torch.empty(MIB, device="cuda")
        address = old.data_ptr()
        torch.cuda._sleep(BUSY_CYCLES)
        old.fill_(7)
        del old  # The allocator hands this block out again while the fill is still queued.
        assert not stream.query(), "the stream must still be busy"
        got = tensorlift.load(path, "cuda")
    torch.cuda.synchronize()
    assert got.data_ptr() == address
    assert_same(got, values, "cuda:0")


def test_the_data_is_ready_for_the_current_stream(write):
    values = noise(16 * MIB)
    path = write(saved(values))
    with torch.cuda.stream(torch.cuda.Stream()):
        copy = tensorlift.load(path, "cuda").clone()
    torch.cuda.synchronize()
    assert_same(copy, values, "cuda:0")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_no_device_memory_beyond_the_tensors(write, dtype):
    path = write(saved([torch.ones(8 * MIB) for _ in range(3)]))
    before = allocated()
    torch.cuda.empty_cache()  # A cached block may be larger than what is asked for.
    torch.cuda.reset_peak_memory_stats()
    got = tensorlift.load(path, "cuda", dtype=dtype)
    size = sum(values.nbytes for values in got)
    assert size <= torch.cuda.max_memory_allocated() - before < size + 4 * MIB
    del got
    assert allocated() == before


def test_a_full_device_is_one_clear_error(write):
    state = {"small": torch.ones(MIB), "huge": torch.ones(32 * MIB)}
    path, before = write(saved(state)), allocated()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 64 * MIB) / total)
    try:
        assert "huge" in diagnosis(path, tensorlift.OutOfMemoryError, map_location="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert allocated() == before
    assert_same(tensorlift.load(path, "cuda"), state, "cuda:0")


def test_a_failed_load_frees_the_device(write):
    state = large_state()
    path, before = write(flipped(saved(state), state["b"])), allocated()
    assert "checksum" in diagnosis(path, map_location="cuda", host_budget=256 * KIB)
    assert allocated() == before


def test_an_index_past_the_last_gpu(write):
    absent = f"cuda:{torch.cuda.device_count()}"
    path = write(saved(torch.ones(1)))
    assert absent in diagnosis(path, tensorlift.DeviceUnavailableError, map_location=absent)


def test_the_cli(write):
    state = large_state()
    report = cli_json("load", write(saved(state)), "--device", "cuda:0")
    assert report["devices"] == ["cuda:0"]
    assert report["verified_bytes"] == sum(values.nbytes for values in state.values())


@TWO_GPUS
def test_one_load_fills_several_gpus(write):
    state = {str(index): noise(MIB, seed=index).cuda(index % 2) for index in range(6)}
    path = write(saved(state))
    assert_same(tensorlift.load(path, host_budget=MIB), state, device=None)
    assert torch.cuda.current_device() == 0
    assert_same(tensorlift.load(path, "cuda:1"), state, "cuda:1")


@TWO_GPUS
def test_cuda_without_an_index_is_the_current_device(write):
    with torch.cuda.device(1):
        got = tensorlift.load(write(saved(sample_state())), "cuda")
        assert torch.cuda.current_device() == 1
    assert_same(got, sample_state(), "cuda:1")
