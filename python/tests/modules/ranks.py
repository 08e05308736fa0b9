"""What each rank of test_distributed.py runs, under torchrun: ranks.py FOLDER."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from modules import rank_saves
from support.assemble import WRITERS, flipped
from support.common import read_bytes
from torch import distributed, nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorlift

IS_OLD = torch.__version__ < "2.5"
dtensor = importlib.import_module(f"torch.distributed.{'_tensor' if IS_OLD else 'tensor'}")
FOLDER = Path(sys.argv[1])


def model():
    """Its sizes do not all divide by the ranks, and some leave a rank with nothing."""
    torch.manual_seed(0)
    layers = [nn.Linear(512, 1024), nn.Linear(1024, 512), nn.Linear(512, 509), nn.Linear(509, 1)]
    whole = nn.Sequential(*layers, *(nn.Linear(256, 256) for _ in range(4)))
    whole.register_buffer("table", torch.rand(300, 7))
    whole.tied = nn.Linear(512, 509)
    whole.tied.weight = whole[2].weight
    return whole


def mesh_of(*shape, names=None):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def tensor_parallel(module, mesh):
    return parallelize_module(module, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def fsdp(module, mesh):
    fully_shard(module, mesh=mesh)
    return module


def placed(module, mesh, *placements):
    for layer in list(module)[:3]:
        layer.weight = nn.Parameter(dtensor.distribute_tensor(layer.weight, mesh, placements))
    module.tied.weight = module[2].weight
    return module


def layouts(count):
    line = mesh_of(count)
    yield "columns", lambda module: placed(module, line, dtensor.Shard(1))
    yield "tensor parallel", lambda module: tensor_parallel(module, line)
    if count == 4:
        grid = mesh_of(2, 2, names=("dp", "tp"))
        yield "replicas", lambda module: placed(module, grid, dtensor.Replicate(), dtensor.Shard(0))
    if not IS_OLD:  # Before that, FSDP2 needs CUDA.
        yield "FSDP2", lambda module: fsdp(module, line)
    if not IS_OLD and count == 4:
        yield "hybrid", lambda module: fsdp(module, grid)
        yield "both", lambda module: fsdp(tensor_parallel(module, grid["tp"]), grid["dp"])


def gathered(tensor):
    return tensor.full_tensor() if isinstance(tensor, dtensor.DTensor) else tensor


def check_layout(title, shard, form, dtype, is_real):
    with torch.device("cpu" if is_real else "meta"):
        module = shard(model())
    for parameter in module.parameters():
        is_real and parameter.detach().zero_()
    identities = list(map(id, module.parameters()))
    before = read_bytes()
    path = FOLDER / form
    tensorlift.load_into(module, path, dtype=dtype, key="model" if path.is_dir() else None)
    files = path.iterdir() if path.is_dir() else [path]
    share = (read_bytes() - before) / sum(file.stat().st_size for file in files)
    assert list(map(id, module.parameters())) == identities
    for name, tensor in module.state_dict().items():
        assert torch.equal(gathered(tensor), want[name].to(dtype or torch.float32)), (title, name)
    if title == "FSDP2" and dtype is None:  # It must compute from the shards that were filled.
        module.forward = lambda x: module[0](x)
        assert torch.allclose(module(torch.ones(512)), model()[0](torch.ones(512)))
    return share


def check_failures(shard):
    last = distributed.get_world_size() - 1
    is_last = distributed.get_rank() == last
    module = shard(model())
    words = "absent" if is_last else f"rank {last} failed: FileNotFoundError"
    with pytest.raises(FileNotFoundError if is_last else tensorlift.Error, match=words):
        tensorlift.load_into(module, FOLDER / ("absent" if is_last else "zip"))
    with pytest.raises(tensorlift.CorruptError, match=r'"table".*checksum'):  # One rank reads it.
        tensorlift.load_into(module, FOLDER / "damaged")

    def interrupt(*_):
        if is_last:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt if is_last else tensorlift.Error):
        tensorlift.load_into(module, FOLDER / "zip", progress=interrupt)


distributed.init_process_group("gloo")
want = model().state_dict()
if distributed.get_rank() == 0:
    (FOLDER / "zip").write_bytes(WRITERS["zip"](want))
    (FOLDER / "safetensors").write_bytes(WRITERS["safetensors"](want))
    (FOLDER / "damaged").write_bytes(flipped(WRITERS["zip"](want), want["table"]))
distributed.barrier()
all_layouts = dict(layouts(distributed.get_world_size()))
check_failures(all_layouts["columns"])
for title, shard in all_layouts.items():
    check_layout(title, shard, "safetensors", torch.bfloat16, is_real=False)
    check_layout(title, shard, "zip", None, is_real=True)
    share = check_layout(title, shard, "zip", None, is_real=False)
    (FOLDER / f"{title}.{distributed.get_rank()}.share").write_text(str(share))
    rank_saves.check_torch_wrote(shard(model()), FOLDER / f"by {title}")
    share = check_layout(title, shard, f"by {title}", None, is_real=False)
    (FOLDER / f"{title}, distributed.{distributed.get_rank()}.share").write_text(str(share))
    check_layout(title, shard, "by columns", torch.float16, is_real=False)
    rank_saves.check_saves(shard(model()), want, FOLDER / f"saved {title}")
rank_saves.check_failed_saves(all_layouts["columns"](model()), FOLDER / "saved columns")
rank_saves.check_ranks_that_differ(all_layouts["columns"](model()), want, FOLDER)
line = mesh_of(distributed.get_world_size())
rank_saves.check_no_rank_holds_the_model(
    lambda tensor: dtensor.distribute_tensor(tensor, line, [dtensor.Shard(1)]), FOLDER
)
distributed.destroy_process_group()
