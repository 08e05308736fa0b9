"""Which GPUs get a context, and when. Each test runs in a fork where CUDA has yet to start."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import cuda_substitute
from support.assemble import saved
from support.common import KIB, large_state, run_forked
from support.compare import assert_same
from support.net import STATE, Net, assert_equals
from support.offloading import loaded
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

import tensorlift


def contexts():
    return [index for index in range(2) if cuda_substitute.has_context(index)]


def test_a_patch_for_any_gpu_starts_none(write):
    def job():
        with tensorlift.patch("cuda") as patch:
            assert patch.device == torch.device("cuda", 0)
            torch.load(write(saved(torch.nn.Linear(999, 999).state_dict())))
            assert not torch.cuda.is_initialized()
            assert contexts() == []
            torch.cuda.set_device(1)
            assert torch.ones(1).cuda().device == patch.device == torch.device("cuda", 1)
        assert contexts() == [1]

    run_forked(job)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its DeviceMesh ignores LOCAL_RANK")
def test_under_the_patch_a_mesh_selects_its_ranks_gpu():
    def job():
        os.environ.update(LOCAL_RANK="1", GLOO_SOCKET_IFNAME="lo")
        with tensorlift.patch("cuda"):
            distributed.init_process_group(
                "cuda:gloo", store=distributed.HashStore(), rank=0, world_size=1
            )
            init_device_mesh("cuda", (1,))
            assert torch.ones(1, device="cuda").device.index == 1

    run_forked(job)


@pytest.mark.parametrize("index", [0, 1])
def test_a_storage_follows_a_patch_for_one_gpu(write, index):
    def job():
        with tensorlift.patch(f"cuda:{index}"):
            got = torch.load(write(saved(torch.ones(3))), lambda storage, _: storage.cuda())
            assert torch.ones(3).untyped_storage().cuda(0).device.index == index
        assert_same(got, torch.ones(3), f"cuda:{index}")
        assert contexts() == [index]

    run_forked(job)


def test_a_patch_for_one_gpu_makes_it_current_in_every_thread():
    def seen():
        streams = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.current_stream(0)
        with torch.cuda.device(0):
            inner = torch.cuda.current_device()
        torch.cuda.set_device(0)
        torch.cuda.synchronize()
        return {inner, torch.cuda.current_device(), *(each.device.index for each in streams)}

    def job():
        with tensorlift.patch("cuda:1"), ThreadPoolExecutor(1) as pool:
            assert seen() == pool.submit(seen).result() == {1}
            held = torch.ones(KIB, device="cuda")
            assert torch.cuda.memory_allocated(0) == torch.cuda.memory_allocated() >= held.nbytes
        assert contexts() == [1]
        assert torch.cuda.current_device() == 0
        assert torch.cuda.current_stream(0).device.index == 0

    run_forked(job)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("is_current", [True, False], ids=["current", "by name"])
def test_work_on_one_gpu_leaves_the_other_alone(write, is_current):
    def job():
        state = large_state()
        if is_current:
            torch.cuda.set_device(1)
        with tensorlift.safe_open(write(saved(state)), device="cuda:1", host_budget="1MiB") as file:
            got = dict(file.tensors())
        assert contexts() == [1], "read-ahead"
        tensorlift.save(got, io.BytesIO())
        net = loaded(write(saved(STATE), "net.pt"), "cuda:1")
        for place, pin in (("source", False), ("cpu", False), ("cpu", True), ("disk", False)):
            tensorlift.offload(net, place, pin=pin)
            tensorlift.restore(net, background=True)
            tensorlift.restore(net)
            assert contexts() == [1], (place, pin)
        assert_same(got, state, "cuda:1")
        assert_equals(net, Net(), "cuda:1")

    run_forked(job)
