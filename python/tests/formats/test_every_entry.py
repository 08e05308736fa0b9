"""Formats that are decoded or joined serve every way in, on every device, in the host budget."""

import pytest
import torch
from support import large
from support.common import MIB, cli_json, run_cli
from support.compare import assert_same
from support.dcp_files import halves, write_chunks
from support.streaming import Stack, resident, sample_input, streamed
from support.zero_files import write_zero, zero_contents

import tensorlift


def as_gguf(folder, state):
    from support.gguf_files import Type, gguf, write_gguf

    packed = {name: (gguf.quantize(t.numpy(), Type.BF16), Type.BF16) for name, t in state.items()}
    return write_gguf(folder / "model.gguf", packed)


def as_dcp(folder, state):
    return write_chunks(folder, {name: (t, halves(t, t.ndim - 1)) for name, t in state.items()})


def as_zero(folder, state):
    return write_zero(folder, zero_contents(3, 3, [state]))


@pytest.fixture(params=[as_gguf, as_dcp, as_zero])
def store(request, tmp_path):
    (tmp_path / "stored").mkdir()
    return lambda state: request.param(tmp_path / "stored", state)


@pytest.fixture
def state():
    torch.manual_seed(0)
    return {name: each.bfloat16().float() for name, each in Stack().state_dict().items()}


def check_ways_in(source, state, device, plain):
    assert_same(tensorlift.load(source, device), state, device, exact=False)
    with tensorlift.deferred():
        model = Stack()
    tensorlift.load_into(model, source, device=device)
    assert_same(dict(model.state_dict()), state, device, exact=False)
    torch.save(state, plain)
    want = resident(plain, device)(sample_input(device))
    model, stream = streamed(source, device)
    with stream:
        assert torch.equal(model(sample_input(device)).cpu(), want.cpu())


def test_on_the_cpu(store, state, tmp_path):
    source = store(state)
    check_ways_in(source, state, torch.device("cpu"), tmp_path / "plain.pt")
    assert_same(tensorlift.load(source, mmap=True), state)
    name = next(iter(state))
    assert (tensorlift.safe_open(source, "numpy").get_tensor(name) == state[name].numpy()).all()
    assert cli_json("load", source, "--compare")["tensors"] == len(state)
    run_cli("verify", source, "--finite")
    run_cli("diff", source, tmp_path / "plain.pt")


@pytest.mark.kinds("storage", "opaque", "directml")
def test_on_a_device(store, state, device, tmp_path):
    check_ways_in(store(state), state, device, tmp_path / "plain.pt")


def test_host_ram_stays_within_the_budget(store):
    source = store(large.state())
    with large.HostGauge() as gauge:
        got = tensorlift.load(source, dtype=torch.bfloat16, host_budget=large.BUDGET)
    assert gauge.rise_bytes < 128 * MIB + large.ALLOWED_HOST_BYTES
    large.assert_arrived(got, torch.device("cpu"), torch.bfloat16)
