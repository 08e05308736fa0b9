"""Ranks whose process group has only a GPU back end, as under NCCL."""

import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context

import pytest
import torch
from support.assemble import saved
from support.common import MIB
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

import tensorlift

dtensor = pytest.importorskip("torch.distributed.tensor", reason="this torch has no DTensor")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.5", reason="DTensor is elsewhere")


def run_rank(rank, folder):
    """Returns what each of two loads gave: one with rank 1's GPU full, and one with room."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        "cuda:gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=30)
    )
    mesh = init_device_mesh("cuda", (2,))
    layer = torch.nn.Linear(1, 1, bias=False)
    shard = torch.empty(MIB // 2, 1, device="meta")
    layer.weight = torch.nn.Parameter(
        dtensor.DTensor.from_local(shard, mesh, [dtensor.Shard(0)], run_check=False)
    )
    outcomes = []
    for fraction in (1e-9, 1.0):
        torch.cuda.set_per_process_memory_fraction(fraction if rank == 1 else 1.0)
        try:
            tensorlift.load_into(layer, folder / "model.pt")
            outcomes.append(layer.weight.to_local().detach().cpu()[0].item())
        except RuntimeError as error:
            outcomes.append(str(error))
    return outcomes


def test_a_rank_with_a_full_gpu_can_still_tell_the_others(write, tmp_path):
    write(saved({"weight": torch.arange(float(MIB)).view(-1, 1)}))
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        first, second = pool.map(run_rank, range(2), [tmp_path] * 2)
    assert "out of memory" in second[0]
    assert first[0].startswith("rank 1 failed")
    assert "out of memory" in first[0]
    assert (first[1], second[1]) == (0, MIB // 2)
