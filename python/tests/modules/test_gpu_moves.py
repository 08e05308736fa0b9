"""load_into, offload, restore and save on a GPU or on the substitute."""

import contextlib

import pytest
import torch
from support.assemble import saved
from support.common import MIB, large_state, noise, torch_load
from support.compare import assert_same
from support.gpus import BUSY_CYCLES, TWO_GPUS, allocated
from support.net import (
    BUDGET,
    INPUT,
    STATE,
    Net,
    assert_equals,
    assert_identical,
    assert_runs_like,
    interrupt,
    tensors_of,
)
from support.offloading import loaded
from support.saving import NAMES, read_back, views

import tensorlift

PLACES = pytest.mark.parametrize(
    ("to", "pin"), [("cpu", False), ("cpu", True), ("disk", False), ("source", False)]
)


@pytest.fixture
def net(write):
    return loaded(write(saved(STATE)), "cuda")


@contextlib.contextmanager
def late_fill(tensor, value):
    """Runs its block on a side stream, where a fill of `tensor` is still queued."""
    tensor.clone().fill_(0)  # The first launch of a kernel can wait for the whole device.
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        tensor.fill_(value)
        assert not stream.query(), "the stream must still be busy"
        yield
    torch.cuda.synchronize()


def test_a_refill_takes_no_memory_and_waits_for_the_stream(net, write):
    path, before = write(saved(Net(1).state_dict()), "other.pt"), allocated()
    with late_fill(net.table, 7):
        torch.cuda.reset_peak_memory_stats()
        tensorlift.load_into(net, path, host_budget=BUDGET)
    assert torch.cuda.max_memory_allocated() == before
    assert_equals(net, Net(1), "cuda:0")


@PLACES
def test_cycles_free_the_gpu_and_keep_identity(write, to, pin):
    before = allocated()
    net = loaded(write(saved(STATE)), "cuda")
    tensors = tensors_of(net)
    for budget in (None, BUDGET):
        tensorlift.offload(net, to, pin=pin, host_budget=budget)
        assert allocated() == before
        tensorlift.restore(net, host_budget=budget)
        assert_equals(net, Net(), "cuda:0")
    assert_identical(tensors_of(net), tensors)
    assert_runs_like(net, Net(), "cuda")


def test_pinned_memory_is_kept_between_cycles(net):
    tensorlift.offload(net, pin=True)
    address = net.table.data_ptr()
    assert net.table.is_pinned()
    with tensorlift.on_device(net):
        net.table.fill_(3)
    assert net.table.data_ptr() == address
    assert net.table.eq(3).all()


@PLACES
def test_an_offload_waits_for_the_stream(net, to, pin):
    with late_fill(net.table, 7):
        tensorlift.offload(net, to, pin=pin)
    tensorlift.restore(net)
    assert net.table.eq(7).all()


@PLACES
def test_a_restore_in_the_background_while_the_gpu_is_busy(net, to, pin):
    other = torch.zeros(MIB, device="cuda")
    tensorlift.offload(net, to, pin=pin)
    with late_fill(other, 7):
        tensorlift.restore(net, background=True)
        assert_runs_like(net, Net(), "cuda")
    assert_equals(net, Net(), "cuda:0")
    assert other.eq(7).all()


@PLACES
def test_training_goes_on(net, to, pin):
    reference = Net().cuda()
    reference.shift, reference.extras = net.shift.clone(), {"scales": [0.5]}
    for each in (net, reference):
        optimizer = torch.optim.Adam(each.parameters())
        for _ in range(2):
            each(INPUT.cuda()).sum().backward()
            if each is net:
                tensorlift.offload(net, to, pin=pin)
                tensorlift.restore(net)
            optimizer.step()
    assert_same(net.weight, reference.weight, "cuda:0")


@PLACES
def test_a_full_gpu_and_ctrl_c_leave_the_module_whole(net, to, pin):
    values = noise(32 * MIB)
    net.shift = values.cuda()
    with pytest.raises(KeyboardInterrupt):
        tensorlift.offload(net, to, pin=pin, progress=interrupt)
    assert tensorlift.misplaced(net, "cuda") == []
    tensorlift.offload(net, to, pin=pin)
    before = allocated()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 64 * MIB) / total)
    try:
        with pytest.raises(tensorlift.OutOfMemoryError):
            tensorlift.restore(net)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert allocated() == before
    tensorlift.restore(net)
    assert_same(net.shift, values, "cuda:0")


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_save_keeps_tags_and_views(write, budget):
    path = write(saved(large_state() | views()))
    state = torch_load(path, map_location="cuda")
    state["host"] = noise(5)
    tensorlift.save(state, path, host_budget=budget)
    assert_same(torch_load(path), state, device=None)
    assert_same(tensorlift.load(path), state, device=None)


def test_safetensors_of_strided_tensors(tmp_path):
    path, base = tmp_path / "model.safetensors", noise(1021, 1031)
    tensorlift.save({"t": base.cuda().t(), "w": base.cuda()[5:]}, path, host_budget=BUDGET)
    assert_same(read_back(path), {"t": base.t(), "w": base[5:]}, exact=False)


@NAMES
def test_a_save_waits_for_the_stream(tmp_path, name):
    values = torch.zeros(MIB, device="cuda")
    with late_fill(values, 7):
        tensorlift.save({"w": values}, tmp_path / name)
    assert read_back(tmp_path / name)["w"].eq(7).all()


@TWO_GPUS
@PLACES
def test_a_module_on_two_gpus(net, to, pin):
    net.shift = net.shift.cuda(1)
    tensorlift.offload(net, to, pin=pin)
    tensorlift.restore(net)
    assert tensorlift.misplaced(net, "cuda:0") == ["shift"]
    assert_same(net.shift, Net().shift, "cuda:1")
