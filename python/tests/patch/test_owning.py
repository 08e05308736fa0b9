"""What a patched load or constructor puts on the CPU is the program's own, as under torch."""

import gc
import os

import pytest
import safetensors
import torch
from support.assemble import WRITERS, saved
from support.common import KIB, MIB, large_state, noise, open_descriptors, run_forked
from support.compare import assert_same
from support.system import needs
from torch import nn

import tensorlift
from tensorlift import _native
from tensorlift._compat import private

BUDGETS = pytest.mark.parametrize("budget", [256 * KIB, None], ids=["large", "small"])


def patched_load(path, budget=256 * KIB, **options):
    with tensorlift.patch(host_budget=budget):
        return torch.load(path, **options)


def is_mapped(path):
    with open("/proc/self/maps") as maps:
        return str(path) in maps.read()


@BUDGETS
@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("place", [None, lambda storage, _: storage], ids=["plain", "callable"])
def test_nothing_ties_the_tensors_to_their_file(write, form, budget, place):
    path = write(WRITERS[form](large_state()))
    state = patched_load(path, budget, map_location=place)
    assert not is_mapped(path)
    assert all(os.path.realpath(f"/proc/self/fd/{n}") != str(path) for n in open_descriptors())
    path.write_bytes(b"")
    assert_same(dict(sorted(state.items())), dict(sorted(large_state().items())), exact=False)


def test_nor_those_of_safe_open(write):
    path = write(WRITERS["safetensors"](large_state()))
    with tensorlift.patch(host_budget=256 * KIB), safetensors.safe_open(path, "pt") as file:
        whole, part = file.get_tensor("b"), file.get_slice("b")[500:]
    path.write_bytes(b"")
    assert_same([whole, part], [large_state()["b"], large_state()["b"][500:]], exact=False)


def test_a_load_within_the_budget_is_in_ordinary_ram(write):
    gc.collect()
    before, tensor = _native.scratch_count(), patched_load(write(saved(noise(MIB))), None)
    assert _native.scratch_count() == before
    assert tensor.untyped_storage().resizable()


def loaded(path, _device):
    return patched_load(path)


def loaded_for_a_device(path, device):
    with tensorlift.patch(device, host_budget=256 * KIB):
        return torch.load(path)


def constructed(_path, device):
    with tensorlift.patch(device):
        return nn.Linear(1024, 1024).weight.detach().view(-1).fill_(1)


def offloaded(_path, device):
    layer = nn.Linear(1024, 1024)
    tensorlift.offload(layer, "disk")
    return layer.weight.detach().view(-1).fill_(1)


@pytest.mark.kinds("storage")
@pytest.mark.parametrize("make", [loaded, loaded_for_a_device, constructed, offloaded])
def test_a_fork_and_its_parent_do_not_see_each_others_writes(write, device, make):
    tensor = make(write(saved(torch.ones(MIB))), device)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        tensor[: MIB // 2].numpy().fill(2)
        os.read(reader, 1)
        os._exit(int(tensor[MIB // 2 :].numpy().max() != 1 or tensor[-1] != 1))
    tensor[MIB // 2 :] = 3
    half = tensor[: MIB // 2].clone()
    del tensor  # Nor may freeing it take the child's bytes away.
    gc.collect()
    os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert half.eq(1).all()
    os.close(reader)
    os.close(writer)


def test_a_child_that_frees_its_tensors_leaves_the_parents(write):
    held = [patched_load(write(saved(torch.ones(MIB))))]
    run_forked(held.clear)
    assert held[0].eq(1).all()


@pytest.mark.kinds("storage")
def test_a_change_on_disk_after_a_fork_is_restored(device):
    layer = nn.Linear(300, 300).to(device)
    tensorlift.offload(layer, "disk")
    run_forked(lambda: layer.weight.data.fill_(5))
    layer.weight.data[0] = 7
    want = layer.weight.detach().clone()
    tensorlift.restore(layer)
    assert layer.weight.cpu().equal(want)
    assert want[1:].max() < 5


@pytest.mark.kinds("storage")
@pytest.mark.parametrize("make", [loaded, constructed])
@pytest.mark.parametrize(
    "grow", [lambda t: t.resize_(2, MIB), lambda t: t.resize_as_(torch.empty(2, MIB))], ids="ab"
)
def test_a_tensor_can_grow_even_after_the_patch(write, device, make, grow):
    tensor = make(write(saved(torch.ones(MIB))), device).data
    assert grow(tensor) is tensor
    assert tensor[0].eq(1).all()
    assert tensor[1].fill_(2).sum() == 2 * MIB


@pytest.mark.skipif(
    not private.swap_storage_memory.find(), reason="this torch cannot; see the docs"
)
def test_a_storage_can_be_resized_under_all_its_views(write):
    tensor = patched_load(write(saved(torch.ones(MIB))))
    view, storage = tensor[5:], tensor.untyped_storage()
    assert storage.resize_(8 * MIB).nbytes() == 8 * MIB
    tensor[5] = 2
    assert view[:2].tolist() == [2, 1]
    assert patched_load(write(saved(tensor))).untyped_storage().resize_(0).nbytes() == 0


def test_a_shared_tensor_that_an_older_torch_cannot_grow_stays_whole(write, monkeypatch):
    monkeypatch.setattr(private.swap_storage_memory, "attribute", "_gone")
    tensor = patched_load(write(saved(torch.ones(MIB))))
    view = tensor[5:]
    with pytest.raises(tensorlift.UnsupportedError, match="clone"):
        tensor.resize_(2 * MIB)
    assert (tensor.shape, view.data_ptr()) == ((MIB,), tensor[5:].data_ptr())


def test_torch_gets_resize_back_with_the_last_such_tensor(write):
    gc.collect()
    tensor = patched_load(write(saved(torch.ones(MIB))))
    assert "resize_" in vars(torch.Tensor)
    del tensor
    assert "resize_" not in vars(torch.Tensor)


@needs("additions")
def test_many_tensors_share_a_descriptor_and_give_their_room_back(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    path, before = write(saved(torch.ones(MIB // 8))), set(open_descriptors())
    with tensorlift.patch(host_budget=256 * KIB):
        kept = [torch.load(path) for _ in range(200)]
    links = [f"/proc/self/fd/{number}" for number in open_descriptors()]
    (file,) = (link for link in links if os.path.realpath(link).startswith(str(tmp_path)))
    assert os.stat(file).st_blocks * 512 >= 100 * MIB
    del kept[1:]
    assert os.stat(file).st_blocks * 512 < MIB
    assert kept.pop().eq(1).all()
    assert set(open_descriptors()) == before


def test_with_no_room_for_a_copy_the_load_goes_to_ram(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="absent.*RAM"):
        assert_same(patched_load(write(saved(large_state()))), large_state())


@pytest.mark.kinds("opaque", "directml", "storage")
def test_a_map_location_that_calls_cuda_on_the_storage(write, device):
    with tensorlift.patch(device):
        got = torch.load(write(saved(torch.ones(3))), lambda storage, _: storage.cuda())
    assert (got.device, got.cpu().tolist()) == (device, [1, 1, 1])
