"""The other CUDA tests rely on the substitute to notice faults. These show that it does."""

import ctypes
import subprocess
import sys
import threading
import warnings

import pytest
import torch

from support import cuda_substitute as substitute
from support.common import HANG_SECONDS, MIB, run_forked

OUT_OF_MEMORY, NOT_INITIALIZED = 2, 3


def run_python(code):
    """Runs it in a process of its own, where CUDA has not started. Returns its stderr."""
    prelude = (
        "import torch, support.cuda_substitute as substitute, support.cuda_substitute.operators\n"
    )
    child = subprocess.run(
        [sys.executable, "-c", prelude + code],
        env=substitute.environment(),
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert child.returncode == 0, child.stderr
    return child.stderr


def settled(*values):
    tensor = torch.tensor(values, device="cuda")
    torch.cuda.synchronize()
    return tensor


def register(tensor):
    return int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))


class TestBeforeCudaStarts:
    """These come first, and each starts CUDA only in a fork."""

    def test_contexts_appear_where_a_real_runtime_makes_them(self):
        def contexts():
            return [substitute.has_context(index) for index in range(2)]

        def job():
            assert not substitute.is_initialized()
            assert torch.cuda.device_count() == 2
            assert torch.cuda.current_device() == 0
            assert contexts() == [False, False]
            torch.cuda.set_device(1)
            assert torch.ones(2, device="cuda").sum().item() == 2
            assert contexts() == [False, True]
            thread = threading.Thread(target=torch.cuda.synchronize)
            thread.start()
            thread.join()
            assert contexts() == [True, True]

        run_forked(job)

    def test_bad_sparse_indices_ruin_the_context(self):
        def job():
            parts = settled(0, 1), settled(5), settled(1.0)
            torch.sparse_csr_tensor(*parts, (1, 2), check_invariants=True)
            for use in (torch.cuda.synchronize, parts[0].cpu, parts[0].zero_):
                with pytest.raises(RuntimeError, match="device-side assert"):
                    use()

        run_forked(job)

    def test_a_misuse_in_a_child_reaches_the_harness(self):
        run_forked(lambda: torch.cuda.cudart().cudaHostUnregister(4096))
        assert substitute.misuses() == []
        assert substitute.take_misuses() == ["cudaHostUnregister: no registered range starts there"]


def test_an_upload_from_pinned_memory_happens_at_the_wait():
    host = torch.zeros(4).pin_memory()
    gpu = host.to("cuda", non_blocking=True)
    host.fill_(1)
    assert gpu.tolist() == [1] * 4


def test_an_upload_from_pageable_memory_takes_the_bytes_at_once():
    host, before = torch.zeros(4), substitute.count("pageable_copies")
    gpu = host.to("cuda", non_blocking=True)
    host.fill_(1)
    assert substitute.count("pageable_copies") == before + 1
    assert not torch.cuda.current_stream().query()
    assert gpu.tolist() == [0] * 4


def test_a_download_to_pinned_memory_happens_at_the_wait():
    host = torch.zeros(2, dtype=torch.int64).pin_memory()
    host.copy_(settled(1, 2), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert not event.query()
    assert host.tolist() == [0, 0]
    event.synchronize()
    assert event.query()
    assert host.tolist() == [1, 2]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda tensor: tensor.fill_(7),
        lambda tensor: tensor.add_(7),
        lambda tensor: torch.add(tensor, 7, out=tensor),
        lambda tensor: tensor.copy_(torch.full_like(tensor, 7)),
        lambda tensor: torch._foreach_add_([tensor], 7),
    ],
    ids=["fill", "in place", "out", "copy", "foreach"],
)
def test_a_kernel_on_another_stream_is_not_seen_without_a_wait(kernel):
    tensor, stream = settled(0, 0), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        kernel(tensor)
    assert tensor.sum().item() == 0
    torch.cuda.current_stream().wait_stream(stream)
    assert not stream.query()
    assert tensor.sum().item() == 14


def test_a_kernel_leaves_the_gaps_of_a_view_alone():
    tensor = settled(0, 0, 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor[::2].add_(1)
    tensor[1] = 2
    assert tensor.tolist() == [0, 2, 0]
    torch.cuda.synchronize()
    assert tensor.tolist() == [1, 2, 1]


def test_operators_give_what_the_cpu_gives():
    def compute(device):
        base = torch.arange(12.0, device=device).view(3, 4)
        out = torch.empty(0, device=device)
        torch.mm(base.t(), base, out=out)
        norm = torch.nn.BatchNorm1d(4, device=device)
        with torch.backends.cudnn.flags(enabled=False):
            norm(base)
        conjugate = torch.complex(base, base).conj().resolve_conj()
        return out, base.t().half(), base[[2, 0]], *base.max(1), norm.running_mean, conjugate

    for got, want in zip(compute("cuda:1"), compute("cpu"), strict=True):
        assert got.device == torch.device("cuda:1")
        assert torch.equal(got.to("cuda:0").cpu(), want)


def test_attention():
    values = torch.rand(1, 2, 3, 8)
    attend = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(attend(*[values.cuda()] * 3).cpu(), attend(*[values] * 3))


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_an_operator_rejects_a_mix_of_devices(other):
    with pytest.raises(RuntimeError, match="same device"):
        settled(1, 2) + torch.ones(2, device=other)


def test_a_real_kernel_is_refused():
    quantized = torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8).cuda()
    with pytest.raises(RuntimeError, match="CUDA error: operation not supported"):
        quantized.dequantize()
    assert "not emulated" in substitute.take_misuses()[0]


def test_a_failed_runtime_call_is_reported_by_the_next_kernel():
    tensor = settled(0)
    with substitute.refusing_pins():
        assert register(torch.zeros(MIB)) == OUT_OF_MEMORY
    with pytest.raises(RuntimeError, match="out of memory"):
        tensor.fill_(1)
    assert tensor.fill_(2).item() == 2


def test_a_failed_driver_call_is_not():
    tensor, address = settled(0), ctypes.c_void_p()
    allocate = ctypes.CDLL("libcuda.so.1").cuMemHostAlloc
    with substitute.refusing_pins():
        assert allocate(ctypes.byref(address), ctypes.c_size_t(1), 0) == OUT_OF_MEMORY
    assert tensor.fill_(2).item() == 2


def test_counts():
    names = ("pins", "pinned_bytes", "copy_calls", "cudaMemcpyAsync", "pageable_copies")
    host, before = torch.zeros(MIB), [substitute.count(name) for name in names]
    assert register(host) == 0
    host.cuda()
    rises = [substitute.count(name) - was for name, was in zip(names, before, strict=True)]
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
    assert rises == [1, host.nbytes, 1, 1, 0]
    assert substitute.count("pinned_bytes") == before[1]
    with pytest.raises(ValueError, match="cuMemcopy"):
        substitute.count("cuMemcopy")


def test_a_gpu_has_four_gib():
    assert torch.cuda.get_device_properties(1).total_memory == 4096 * MIB
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.empty(4097 * MIB, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_tensors(layout):
    sparse = torch.eye(3).to_sparse(layout=layout)
    with torch.sparse.check_sparse_tensor_invariants():
        if layout == torch.sparse_coo:
            parts = sparse.indices().cuda(), sparse.values().cuda()
            built = torch.sparse_coo_tensor(*parts, (3, 3), is_coalesced=True)
        else:
            parts = sparse.crow_indices(), sparse.col_indices(), sparse.values()
            built = torch.sparse_csr_tensor(*(part.cuda() for part in parts), (3, 3))
    for each in (built, sparse.cuda()):
        assert each.is_cuda
        assert torch.equal(each.cpu().to_dense(), torch.eye(3))


def test_an_rnn_keeps_its_weights_in_one_buffer():
    def buffers():
        return {weight.untyped_storage().data_ptr() for weight in rnn.parameters()}

    rnn = torch.nn.LSTM(3, 4, num_layers=2)
    weights = [weight.tolist() for weight in rnn.parameters()]
    assert len(buffers()) == 8
    rnn.cuda()
    assert len(buffers()) == 1
    rnn.bias_hh_l0.data = rnn.bias_hh_l0.data.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rnn.flatten_parameters()
    assert len(buffers()) == 1
    assert [weight.tolist() for weight in rnn.parameters()] == weights


def test_cuda_does_not_survive_a_fork():
    def job():
        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == NOT_INITIALIZED
        assert substitute.count("calls_after_fork") == 1

    settled(0)
    run_forked(job)


def test_later_calls_of_the_driver_are_printed():
    stderr = run_python("""
import atexit, ctypes
kept = torch.ones(4).pin_memory().to("cuda:1", non_blocking=True), torch.cuda.Event()
kept[1].record()
atexit.register(ctypes.CDLL("libcuda.so.1").cuInit, 0)
substitute.report_later_calls()
""")
    lines = [line for line in stderr.splitlines() if line.startswith("substitute driver")]
    assert lines == ["substitute driver: call of cuInit"]
