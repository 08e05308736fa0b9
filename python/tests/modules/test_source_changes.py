"""A "source" offload restores the bytes that it dropped, or raises, whatever its file's date."""

import json
import os

import pytest
import torch
from support.assemble import WRITERS, as_safetensors, saved
from support.common import run_forked
from support.net import Net, assert_equals
from support.offloading import loaded
from support.system import needs, require
from torch import nn

import tensorlift


def contents(form, seed=0):
    return WRITERS[form]({name: value.clone() for name, value in Net(seed).state_dict().items()})


def offload(net):
    tensorlift.offload(net, "source")
    assert net.table.is_meta
    return net


HARMLESS = {
    "a new date": lambda path: os.utime(path, (1, 1)),
    "a new mode": lambda path: path.chmod(0o400),
    "a new link": lambda path: os.link(path, path.with_name("link")),
    "the same bytes": lambda path: path.write_bytes(path.read_bytes()),
}


@pytest.mark.parametrize("form", ["zip", "safetensors"])
@pytest.mark.parametrize("change", HARMLESS)
@needs("guards")
def test_intact_bytes_are_restored_with_and_without_a_lease(write, form, change):
    if change == "the same bytes":
        require("leases")
    path = write(contents(form))
    net = offload(loaded(path))

    def restore_twice():
        tensorlift.restore(net)
        tensorlift.restore(offload(net))
        assert_equals(net, Net())

    HARMLESS[change](path)
    run_forked(restore_twice)
    restore_twice()


@pytest.mark.parametrize("form", WRITERS)
@needs("guards")
def test_other_bytes_under_the_old_date_are_an_error_in_a_child(write, form):
    right, wrong = contents(form), contents(form, 1)
    path = write(right)
    net, status = offload(loaded(path)), path.stat()

    def job():
        path.write_bytes(wrong)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(tensorlift.CorruptError, match=path.name):
            tensorlift.restore(net)
        path.write_bytes(right)
        tensorlift.restore(net)
        assert_equals(net, Net())
        path.write_bytes(wrong)

    run_forked(job)
    tensorlift.restore(net)
    assert_equals(net, Net())


@needs("guards")
def test_part_of_a_storage_is_checked_too(write):
    path = write(saved({"weight": torch.arange(9.0)[3:7].view(2, 2)}))
    layer = nn.Linear(2, 2, bias=False)
    tensorlift.load_into(layer, path)
    tensorlift.offload(layer, "source")

    def job():
        path.write_bytes(saved({"weight": torch.zeros(9)[3:7].view(2, 2)}))
        with pytest.raises(tensorlift.CorruptError):
            tensorlift.restore(layer)

    run_forked(job)
    tensorlift.restore(layer)
    assert layer.weight.tolist() == [[3, 4], [5, 6]]


@pytest.fixture
def index(write):
    """Of more shards than the descriptors that `limit_descriptors` leaves."""
    names = {str(at): f"{at}.safetensors" for at in range(300)}
    for name, file in names.items():
        write(as_safetensors({name: torch.full((2,), float(name))}), file)
    return write(json.dumps({"weight_map": names}).encode(), "model.safetensors.index.json")


def limit_descriptors():
    resource = pytest.importorskip("resource")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


@needs("guards")
def test_many_shards_can_be_deleted_under_an_offload(index):
    def job():
        limit_descriptors()
        module = nn.ParameterList(torch.zeros(2) for _ in range(300))
        tensorlift.load_into(module, index)
        tensorlift.offload(module, "source")
        assert module[0].is_meta
        for path in index.parent.iterdir():
            path.unlink()
        tensorlift.restore(module)
        assert [value.tolist() for value in module] == [[at, at] for at in range(300)]

    run_forked(job)


@pytest.mark.parametrize("is_replaced", [False, True], ids=["rewritten", "replaced"])
def test_a_shard_that_is_not_held_open_cannot_change_unnoticed(index, is_replaced):
    path = index.with_name("299.safetensors")
    status = path.stat()

    def job():
        limit_descriptors()
        os.chdir(index.parent)
        with tensorlift.safe_open(index.name) as file:
            os.chdir("/")
            assert file.get_tensor("299").tolist() == [299, 299]
            if is_replaced:
                path.unlink()
            path.write_bytes(as_safetensors({"299": torch.zeros(2)}))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            with pytest.raises(tensorlift.CorruptError, match=r"299\.safetensors.*changed"):
                file.get_tensor("299")

    run_forked(job)


@needs("guards")
def test_a_write_to_a_dropped_weight_is_reported(write):
    model = nn.Linear(3, 3)
    tensorlift.load_into(model, write(saved(model.state_dict())))
    tensorlift.offload(model, "source")
    nn.init.zeros_(model.weight)
    with pytest.warns(UserWarning, match='^"weight" had no data'):
        tensorlift.restore(model)


def test_memory_that_other_processes_share_stays_shared():
    model = nn.Linear(3, 3).share_memory()
    tensorlift.offload(model, "disk")
    tensorlift.restore(model)
    assert model.weight.is_shared()
