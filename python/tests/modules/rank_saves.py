"""What ranks.py checks of the checkpoints that several ranks write."""

import argparse
import os
import signal
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.common import MIB, torch_load
from support.compare import assert_same
from support.dcp_files import joined_by_torch
from support.large import HostGauge
from torch import distributed

import tensorlift


def check_torch_wrote(module, folder, **options):
    dcp.save({"model": module.state_dict(), "run": {"epoch": 3}}, checkpoint_id=folder, **options)
    if distributed.get_rank() == 0:
        got = tensorlift.load(folder)
        assert_same(sorted(got["model"].items()), sorted(model_in(folder).items()), exact=False)
        assert got["run"] == {"epoch": 3}
    distributed.barrier()


def model_in(folder):
    return joined_by_torch(folder)["model"]


def check_saves(module, want, folder):
    state, want = module.state_dict(), {name: each.clone() for name, each in want.items()}
    folder.mkdir(exist_ok=True)
    tensorlift.save({"model": state, "epoch": 3}, folder / "all.pt", host_budget=MIB)
    tensorlift.save(state, folder / "all.safetensors")
    tensorlift.save(state, folder / "model.safetensors", max_shard_size="3MB")
    whole = torch.load(folder / "all.pt", weights_only=True)
    assert whole["epoch"] == 3
    flat = safetensors.torch.load_file(folder / "all.safetensors")
    assert len(list(folder.glob("model-*"))) > 1
    for got in (whole["model"], flat, tensorlift.load(folder)):
        assert_same(sorted(got.items()), sorted(want.items()), exact=False)


def check_ranks_that_differ(module, want, folder):
    state, rank, path = module.state_dict(), distributed.get_rank(), folder / "differ.pt"
    spelled = os.path.relpath(path) if rank else path
    held = argparse.Namespace(state=state)
    tensorlift.save(held, spelled, host_budget=MIB // 4 if rank else 4 * MIB)
    got = torch_load(path).state
    want = {name: each.clone() for name, each in want.items()}
    assert_same(sorted(got.items()), sorted(want.items()), exact=False)
    if distributed.get_world_size() > 2:
        with pytest.raises(tensorlift.ArgumentError, match="some ranks give the same path"):
            tensorlift.save(state, folder / f"{min(rank, 1)}.pt")


class Doubling:
    def __init__(self, tensor):
        self.tensor = tensor

    def __getstate__(self):
        return {"tensor": self.tensor * 2}


def check_failed_saves(module, folder):
    state, rank, path = module.state_dict(), distributed.get_rank(), folder / "kept.pt"
    tensorlift.save(state, path)
    before = path.read_bytes(), sorted(os.listdir(folder))

    def interrupt(done, _total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(tensorlift.Error if rank else KeyboardInterrupt):
        tensorlift.save(state, path, progress=interrupt)
    with pytest.raises(tensorlift.Error if rank else FileNotFoundError, match="absent"):
        tensorlift.save(state, folder / "absent" / "model.pt")
    with pytest.raises(tensorlift.ArgumentError, match=r'disagree on tensor "extra"'):
        tensorlift.save(state | ({"extra": state["0.weight"] * 2} if rank else {}), path)
    with pytest.raises(tensorlift.Error, match="makes a new DTensor"):
        tensorlift.save(Doubling(state["0.weight"]), path)

    def interrupted_send(*arguments, send=distributed.send):
        if rank == 1:
            signal.raise_signal(signal.SIGINT)
        send(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        mock.patch.object(distributed, "send", interrupted_send),
        pytest.raises(KeyboardInterrupt if rank == 1 else tensorlift.Error),
    ):
        tensorlift.save(state, path)
    distributed.barrier()  # Rank 0 removes its temporary file after the others have heard.
    assert (path.read_bytes(), sorted(os.listdir(folder))) == before
    distributed.barrier()
    tensorlift.save(state, folder / f"own{rank}.pt")
    assert type(torch_load(folder / f"own{rank}.pt")["0.weight"]) is type(state["0.weight"])


def check_no_rank_holds_the_model(spread, folder):
    large = spread(torch.ones(4096, 8192))
    with HostGauge() as gauge:
        tensorlift.save({"w": large}, folder / "large.pt", host_budget=8 * MIB)
    assert gauge.rise_bytes < 32 * MIB, gauge.rise_bytes
    assert (folder / "large.pt").stat().st_size > 128 * MIB
