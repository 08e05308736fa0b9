"""offload, restore and on_device for modules on the CPU, and what becomes of a source file."""

import contextlib
import io
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from support.assemble import WRITERS, saved
from support.common import MIB, anonymous_bytes, open_descriptors, run_forked
from support.compare import assert_same
from support.net import INPUT, STATE, Net, assert_equals, assert_runs_like
from support.offloading import loaded
from support.system import needs, require
from torch import nn

import tensorlift
from tensorlift._modules.swap import replace_all

PLACES = pytest.mark.parametrize("to", ["disk", "source"])


@pytest.fixture
def path(write):
    return write(saved(STATE))


@pytest.fixture
def net(path):
    return loaded(path)


@PLACES
def test_the_ram_is_released(write, to):
    with tensorlift.deferred():
        layer = nn.Linear(4096, 4096, bias=False)
    tensorlift.load_into(layer, write(saved({"weight": torch.full((4096, 4096), 1.5)})))
    before = anonymous_bytes()
    tensorlift.offload(layer, to, host_budget=MIB)
    assert before - anonymous_bytes() > 48 * MIB
    tensorlift.restore(layer)
    assert layer.weight.min() == layer.weight.max() == 1.5


def test_the_temporary_file_has_no_name_and_goes_with_its_tensors(tmp_path, monkeypatch):
    def is_in_use():
        links = [os.path.realpath(f"/proc/self/fd/{number}") for number in open_descriptors()]
        return f"{tmp_path}/" in "".join(links) + Path("/proc/self/maps").read_text()

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    net = Net()
    tensorlift.offload(net, "disk")
    assert is_in_use()
    assert os.listdir(tmp_path) == []
    tensorlift.restore(net)
    assert not is_in_use()
    tensorlift.offload(net, "disk")
    del net
    assert not is_in_use()


@pytest.mark.parametrize("form", WRITERS)
@needs("guards")
def test_a_source_of_any_format(write, form):
    net = loaded(write(WRITERS[form]({name: values.clone() for name, values in STATE.items()})))
    tensorlift.offload(net, "source")
    assert all(parameter.is_meta for parameter in net.parameters())
    tensorlift.restore(net)
    assert_equals(net, Net())


@needs("guards")
def test_a_source_that_was_cast_and_renamed(write):
    reference = nn.Linear(40, 30)
    path = write(saved({"model": {"fc": reference.state_dict()}}))
    layer = nn.Linear(40, 30, device="meta")
    tensorlift.load_into(layer, path, key="model", rename={"fc": ""}, dtype=torch.bfloat16)
    tensorlift.offload(layer, "source")
    assert layer.weight.is_meta
    tensorlift.restore(layer)
    assert_same(layer.state_dict(), reference.bfloat16().state_dict())


def test_a_file_object_that_was_closed_does_not_cost_the_model():
    with io.BytesIO(saved(STATE)) as file:
        net = loaded(file)
    with contextlib.suppress(tensorlift.ArgumentError):
        tensorlift.offload(net, "source")
    tensorlift.restore(net)
    assert_equals(net, Net())


CHANGES = {
    "in place": lambda net: net.table[-1:].fill_(1),
    "through .data": lambda net: net.table.data[100_000:100_001].fill_(1),
    "through NumPy": lambda net: net.table.numpy()[:1].fill(1),
    "new data": lambda net: setattr(net.table, "data", torch.ones_like(net.table)),
    "new shape": lambda net: setattr(net.table, "data", torch.ones(3)),
    "new parameter": lambda net: setattr(net, "table", nn.Parameter(torch.ones(200_003))),
    "transposed": lambda net: net.weight.t_(),
    "new dtype": lambda net: net.double(),
    "a buffer": lambda net: net.count.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_since_the_load_are_kept(net, change):
    reference = Net()
    with torch.no_grad():
        CHANGES[change](net)
        CHANGES[change](reference)
    for _ in range(2):
        tensorlift.offload(net, "source")
        tensorlift.restore(net)
        assert_equals(net, reference)


@needs("guards")
def test_only_what_differs_from_the_file_stays(write):
    layer = nn.Linear(2, 2)
    state = {"weight": torch.full((2, 2), torch.nan), "bias": torch.zeros(2)}
    tensorlift.load_into(layer, write(saved(state)))
    layer.bias.data.neg_()  # As numbers, -0 equals 0 and NaN differs from itself.
    tensorlift.offload(layer, "source")
    assert (layer.weight.is_meta, layer.bias.is_meta) == (True, False)
    tensorlift.restore(layer)
    assert layer.bias.signbit().all()


def test_a_later_load_overrides_part_of_an_earlier_one(net, write):
    reference, patch = Net(), {"table": Net(1).table}
    reference.load_state_dict(patch, strict=False)
    tensorlift.load_into(net, write(saved(patch), "patch.pt"), strict=False)
    tensorlift.offload(net, "source")
    tensorlift.restore(net)
    assert_equals(net, reference)


FATES = {
    "deleted": Path.unlink,
    "replaced": lambda path: tensorlift.save(Net(1).state_dict(), path),
    "overwritten": lambda path: path.write_bytes(saved(dict(Net(1).state_dict()))),
    "emptied": lambda path: os.truncate(path, 0),
}


@pytest.mark.parametrize("is_offloaded", [False, True], ids=["before", "while offloaded"])
@pytest.mark.parametrize("fate", FATES)
def test_the_model_outlives_its_file(net, path, fate, is_offloaded):
    if is_offloaded:
        tensorlift.offload(net, "source")
    with contextlib.suppress(PermissionError if os.name == "nt" else ()):  # It refuses the writer.
        FATES[fate](path)
    tensorlift.restore(net)
    tensorlift.offload(net, "source")
    tensorlift.restore(net)
    assert_equals(net, Net())


def test_a_file_that_a_writer_had_open_does_not_cost_the_model(path):
    with path.open("r+b", buffering=0) as writer:  # The kernel grants no lease on such a file.
        net = loaded(path)
        tensorlift.offload(net, "source")
        writer.write(saved(dict(Net(1).state_dict())))
    tensorlift.restore(net)
    assert_equals(net, Net())


@needs("guards")
def test_a_model_without_its_weights_says_so(net):
    tensorlift.offload(net, "source")
    with pytest.raises(tensorlift.Error, match="restore"):
        net(INPUT)
    tensorlift.restore(net)
    assert_runs_like(net, Net())


@needs("guards")
def test_a_part_without_its_weights_says_so(write):
    model = nn.Sequential(nn.Linear(4, 4))
    tensorlift.load_into(model, write(saved(model.state_dict())))
    tensorlift.offload(model, "source")
    with pytest.raises(tensorlift.Error, match="restore"):
        model[0](INPUT)


@PLACES
def test_a_restored_module_can_be_saved_whole(net, to):
    tensorlift.offload(net, to)
    tensorlift.restore(net)
    assert_equals(torch.load(io.BytesIO(saved(net)), weights_only=False), Net())


@PLACES
def test_views_of_one_storage_stay_so(net, to):
    net.shift = net.table.detach()[8:12]
    tensorlift.offload(net, to)
    tensorlift.restore(net)
    net.shift.fill_(3)
    assert net.table[8:12].tolist() == [3] * 4


@PLACES
def test_sparse_and_empty_tensors_survive(net, to):
    reference = Net()
    for each in (net, reference):
        each.register_buffer("heads", torch.eye(3).to_sparse())
        each.register_buffer("nothing", torch.zeros(0, 3))
    tensorlift.offload(net, to)
    tensorlift.restore(net)
    assert_equals(net, reference)


@PLACES
def test_on_device_offloads_again_after_an_error(net, to):
    if to == "source":
        require("guards")

    def work():
        with tensorlift.on_device(net):
            net.count += 1
            raise LookupError

    tensorlift.offload(net, to)
    with pytest.raises(LookupError):
        work()
    assert net.table.is_meta == (to == "source")
    with pytest.raises(tensorlift.ArgumentError, match="offloaded"):
        tensorlift.offload(net, to)
    tensorlift.restore(net)
    assert net.count == STATE["count"] + 1


def test_a_part_of_an_offloaded_module_is_not_restored_alone(net):
    tensorlift.offload(net, "disk")
    with pytest.raises(tensorlift.ArgumentError, match="part of"):
        tensorlift.restore(net.head)


def test_a_module_that_is_not_offloaded_is_left_alone(net):
    address = net.table.data_ptr()
    tensorlift.restore(net)
    with tensorlift.on_device(net):
        assert_runs_like(net, Net())
    assert net.table.data_ptr() == address


@pytest.mark.parametrize(("to", "hint"), [("source", "load_into"), ("tape", "disk")])
def test_a_place_that_cannot_serve(to, hint):
    net = Net()
    with pytest.raises(tensorlift.ArgumentError, match=hint):
        tensorlift.offload(net, to)
    assert_equals(net, Net())


def test_a_cast_while_the_weights_are_in_their_source_loses_no_buffer(write):
    model = nn.BatchNorm1d(4)
    model.running_mean.uniform_()
    model.register_buffer("twin", model.running_mean)
    want = {name: value.clone() for name, value in model.state_dict().items()}
    tensorlift.load_into(model, write(saved(model.state_dict())))
    tensorlift.offload(model, "source")
    tensorlift.restore(model.half())
    for name, value in model.state_dict().items():
        assert torch.equal(value, want[name].to(value.dtype)), name
    assert model.running_mean.dtype == torch.float16


@PLACES
def test_a_child_forked_during_a_restore_does_its_own(net, to):
    tensorlift.offload(net, to)
    forked = threading.Event()
    tensorlift.restore(net, background=True, progress=lambda *_: forked.wait())
    try:
        run_forked(lambda: assert_runs_like(net, Net()))
    finally:
        forked.set()
    assert_runs_like(net, Net())


@needs("guards")
def test_any_signal_that_raises_waits_until_the_module_is_whole(net, monkeypatch):
    def job():
        def replace_when_signalled(pairs):
            signal.raise_signal(signal.SIGTERM)
            replace_all(pairs)

        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        monkeypatch.setattr("tensorlift._modules.offload.replace_all", replace_when_signalled)
        with pytest.raises(SystemExit):
            tensorlift.offload(net, "source")
        monkeypatch.undo()
        assert net.table.is_meta
        tensorlift.restore(net)
        assert_equals(net, Net())

    run_forked(job)


@pytest.mark.parametrize("other", [{"unrelated": torch.ones(1)}, dict(Net(1).state_dict()), b"no"])
def test_a_program_can_replace_the_file_that_it_resumed_from(net, path, write, other):
    os.replace(write(other if isinstance(other, bytes) else saved(other), "next.pt"), path)
    tensorlift.offload(net, "source")
    tensorlift.restore(net)
    assert_equals(net, Net())
