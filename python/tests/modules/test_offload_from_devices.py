"""offload, restore and on_device: the device is freed, and no failure costs the module."""

import contextlib
import gc
import os
import re
import runpy
import sys
import threading

import pytest
import torch
from support.assemble import saved
from support.common import HANG_SECONDS, MIB, anonymous_bytes, open_descriptors
from support.kinds import EVERY_KIND, NET_BYTES, ONE_OF_EACH_ROUTE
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
from support.offloading import full_disk, loaded
from support.system import needs, require

import tensorlift

PLACES = pytest.mark.parametrize("to", ["cpu", "disk", "source"])
WORKING_PLACES = pytest.mark.parametrize("to", ["cpu", "disk"])
pytestmark = ONE_OF_EACH_ROUTE


@pytest.fixture
def net(write, device, panel):
    return loaded(write(saved(STATE)), device)


@contextlib.contextmanager
def stays_whole(net, device, panel):
    """A failed offload must leave the module at work on its device."""
    before = panel.live_bytes, open_descriptors()
    yield
    assert (panel.live_bytes, open_descriptors()) == before
    assert_equals(net, Net(), device)


def assert_cycles(net, to, device):
    tensorlift.offload(net, to)
    tensorlift.restore(net)
    assert_equals(net, Net(), device)


@PLACES
@EVERY_KIND
def test_a_cycle_frees_the_device_and_keeps_identity(net, device, panel, to):
    tensors, before = tensors_of(net), panel.live_bytes
    panel.capacity_bytes = before
    tensorlift.offload(net, to, host_budget=BUDGET)
    assert before - panel.live_bytes == NET_BYTES
    assert_identical(tensors_of(net), tensors)
    tensorlift.restore(net, host_budget=BUDGET)
    assert_identical(tensors_of(net), tensors)
    assert_equals(net, Net(), device)
    panel.reset()
    assert_runs_like(net, Net(), device)


@WORKING_PLACES
def test_an_offloaded_module_works_on_the_cpu_and_keeps_its_changes(net, device, to):
    reference = Net()
    tensorlift.offload(net, to)
    assert_equals(net, reference)
    assert_runs_like(net, reference)
    for each in (net, reference):
        each.table[-3:] = 1
        each.head.bias.data = torch.ones(4)
    tensorlift.restore(net)
    assert_equals(net, reference, device)


@needs("guards")
def test_source_keeps_what_was_changed_through_data(net, device):
    reference = Net()
    reference.table[-1] = 1
    net.table.data.copy_(reference.table)
    tensorlift.offload(net, "source")
    assert (net.weight.is_meta, net.table.is_meta) == (True, False)
    with pytest.raises(tensorlift.Error, match="restore"):
        net(INPUT)
    tensorlift.restore(net)
    assert_equals(net, reference, device)


@PLACES
def test_on_device(net, device, panel, to):
    if to == "source":
        require("guards")
    tensorlift.offload(net, to)
    before = panel.live_bytes
    for _ in range(2):
        with tensorlift.on_device(net):
            with tensorlift.on_device(net):
                assert_equals(net, Net(), device)
            assert_runs_like(net, Net(), device)
        assert panel.live_bytes == before
        assert net.table.is_meta == (to == "source")


@PLACES
@EVERY_KIND
def test_each_tensor_returns_to_its_own_device(net, device, other_device, to):
    net.shift, net.mask = Net().shift.to(other_device), Net().mask
    tensorlift.offload(net, to)
    tensorlift.restore(net)
    assert [x.device for x in (net.weight, net.shift)] == [device, other_device]
    assert net.mask.is_cpu


@WORKING_PLACES
@pytest.mark.kinds("storage")
def test_views_keep_their_storage_and_strides(net, panel, to):
    net.shift = net.table.detach()[8:16:2]
    before = panel.live_bytes
    tensorlift.offload(net, to)
    tensorlift.restore(net)
    assert panel.live_bytes == before
    assert (net.shift.data_ptr(), net.shift.stride()) == (net.table[8:].data_ptr(), (2,))


@PLACES
@pytest.mark.kinds("renamed")
def test_training_goes_on_with_the_same_optimizer(net, device, panel, to):
    reference = Net()
    for each, place in ((net, device), (reference, "cpu")):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01, foreach=False)
        for _ in range(2):
            loss = each(INPUT.to(place)).sum()  # Its graph lives on, as in any training loop.
            loss.backward()
            if each is net:
                before = panel.live_bytes
                tensorlift.offload(net, to)
                grad_bytes = net.weight.nbytes + net.head.bias.nbytes
                assert before - panel.live_bytes == NET_BYTES + grad_bytes
                tensorlift.restore(net)
            optimizer.step()
    assert_runs_like(net, reference, device)


@PLACES
def test_gradients_move_with_their_parameters(net, device, panel, to):
    reference = Net()
    reference.weight.grad = torch.ones(4, 4)
    before = panel.live_bytes
    net.weight.grad = reference.weight.grad.to(device)
    tensorlift.offload(net, to)
    assert before - panel.live_bytes == NET_BYTES
    tensorlift.restore(net)
    assert_equals(net, reference, device)


@PLACES
@pytest.mark.parametrize("wait", ["restore", "call"])
def test_a_restore_in_the_background(net, write, device, to, wait):
    def hold(done, total):
        assert computed.wait(HANG_SECONDS)

    computed, other = threading.Event(), loaded(write(saved(STATE), "other.pt"), device)
    tensorlift.offload(net, to)
    tensorlift.restore(net, background=True, progress=hold)
    assert_runs_like(other, Net(), device)
    computed.set()
    if wait == "restore":
        tensorlift.restore(net)
    else:
        assert_runs_like(net, Net(), device)
    assert_equals(net, Net(), device)


@PLACES
@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_a_restore_onto_a_full_device(net, device, panel, to, background):
    tensorlift.offload(net, to)
    before = panel.live_bytes
    panel.capacity_bytes = before + NET_BYTES - 1
    if background:
        tensorlift.restore(net, background=True)
    with pytest.raises(tensorlift.OutOfMemoryError) as caught:
        tensorlift.restore(net)
    assert panel.live_bytes == before, f"held by the traceback of: {caught.value}"
    panel.capacity_bytes += 1
    tensorlift.restore(net)
    assert_equals(net, Net(), device)


@pytest.mark.parametrize("to", ["disk", "source"])
def test_an_offload_onto_a_full_disk(net, write, device, panel, to):
    tensorlift.load_into(net, write(saved(Net(1).state_dict()), "other.pt"))
    net.load_state_dict(STATE)  # Now nothing matches the source, so all of it needs the disk.
    with stays_whole(net, device, panel), full_disk(), pytest.raises(OSError, match="too large"):
        tensorlift.offload(net, to)
    assert_cycles(net, to, device)


@PLACES
def test_ctrl_c(net, device, panel, to):
    with stays_whole(net, device, panel), pytest.raises(KeyboardInterrupt):
        tensorlift.offload(net, to, host_budget=BUDGET, progress=interrupt)
    tensorlift.offload(net, to)
    before = panel.live_bytes
    with pytest.raises(KeyboardInterrupt):
        tensorlift.restore(net, host_budget=BUDGET, progress=interrupt)
    assert panel.live_bytes == before
    tensorlift.restore(net)
    assert_equals(net, Net(), device)


@PLACES
def test_each_copy_may_fail(net, device, panel, to):
    def copies_of(move, *arguments):
        panel.reset()
        move(net, *arguments)
        return range(1, panel.copies + 1)

    assert_cycles(net, to, device)  # Leaves any probing of the device out of the counts.
    downloads, uploads = copies_of(tensorlift.offload, to), copies_of(tensorlift.restore)
    assert downloads
    assert uploads
    for failing in downloads:
        panel.copies, panel.failing_copy = 0, failing
        with stays_whole(net, device, panel), pytest.raises(tensorlift.DeviceError):
            tensorlift.offload(net, to)
    copies_of(tensorlift.offload, to)
    before = panel.live_bytes
    for failing in uploads:
        panel.copies, panel.failing_copy = 0, failing
        with pytest.raises(tensorlift.DeviceError, match="unplugged"):
            tensorlift.restore(net)
        assert panel.live_bytes == before
    copies_of(tensorlift.restore)
    assert_equals(net, Net(), device)


def test_pinning_is_harmless_on_a_device_that_has_none(net, device):
    for _ in range(2):
        tensorlift.offload(net, pin=True)
        tensorlift.restore(net)
    assert_equals(net, Net(), device)


@PLACES
@pytest.mark.kinds("storage")
def test_200_cycles_leak_nothing(net, device, panel, to):
    def held_after(cycles):
        for _ in range(cycles):
            tensorlift.offload(net, to)
            tensorlift.restore(net)
        gc.collect()
        with open("/proc/self/maps") as maps:
            unlinked = maps.read().count("(deleted)")
        threads = len(os.listdir("/proc/self/task"))
        return anonymous_bytes(), (panel.live_bytes, open_descriptors(), threads, unlinked)

    (ram_before, before), (ram_after, after) = held_after(10), held_after(200)
    assert after == before
    assert ram_after - ram_before < 4 * MIB  # A leak of the model would be 150 MiB.
    assert_equals(net, Net(), device)


@pytest.mark.kinds("storage", "directml")
def test_the_example_runs_three_models_in_the_room_of_one(request, device, panel, capsys):
    example, before = request.config.rootpath / "examples" / "three_models.py", panel.live_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(example), "--device", str(device)])
        runpy.run_path(str(example), run_name="__main__")
    model_bytes = int(re.search(r"of (\d+) MiB each", capsys.readouterr().out)[1]) * MIB
    assert model_bytes <= panel.peak_bytes - before < 1.5 * model_bytes
