"""save(max_shard_size=)."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support.common import large_state, noise, sample_state
from support.compare import assert_same
from support.system import needs

import tensorlift

NAMES = pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])


def read_by_index(index):
    listed = json.loads(index.read_text())
    read = safetensors.torch.load_file if "safetensors" in index.name else torch.load
    shards = {file: read(index.parent / file) for file in set(listed["weight_map"].values())}
    state = {name: shards[file][name] for name, file in listed["weight_map"].items()}
    assert listed["metadata"]["total_size"] == sum(each.nbytes for each in state.values())
    return state, shards.values()


@NAMES
def test_shards_keep_to_the_size_but_for_a_larger_tensor(tmp_path, name):
    want, reports = large_state(), []
    tensorlift.save(
        want, tmp_path / name, max_shard_size="1KB", progress=lambda *x: reports.append(x)
    )
    state, shards = read_by_index(tmp_path / f"{name}.index.json")
    assert_same(sorted(state.items()), sorted(want.items()), exact=False)
    for shard in shards:
        assert len(shard) == 1 or sum(each.nbytes for each in shard.values()) <= 1000
    assert reports == sorted(reports)
    assert reports[-1] == (sum(each.nbytes for each in want.values()),) * 2


@NAMES
def test_a_save_replaces_the_old_checkpoint_whole(tmp_path, name):
    for size, count in (("1GB", 1), (100, 4), (150, 3), ("1GB", 1)):
        state = {f"w{i}": noise(17, seed=count + i) for i in range(3)}
        tensorlift.save(state, tmp_path / name, max_shard_size=size)
        assert len(os.listdir(tmp_path)) == count
        assert_same(tensorlift.load(tmp_path), state)


@NAMES
def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, name):
    def interrupt(done, _total):
        if done > 5_000_000:
            raise KeyboardInterrupt

    tensorlift.save(sample_state(), tmp_path / name, max_shard_size=100)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt):
        tensorlift.save(large_state(), tmp_path / name, max_shard_size="1MB", progress=interrupt)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_ties_stay_in_one_shard_of_torch_s_format(tmp_path):
    tied = noise(100)
    state = {"a": tied, "b": noise(100, seed=1), "c": tied[3:]}
    tensorlift.save(state, tmp_path / "m.bin", max_shard_size=400)
    assert_same(sorted(tensorlift.load(tmp_path).items()), sorted(state.items()))


def test_from_a_device(tmp_path, device):
    state = {f"w{i}": torch.rand(50) for i in range(3)}
    moved = {name: each.to(device) for name, each in state.items()}
    tensorlift.save(moved, tmp_path / "model.safetensors", max_shard_size=200)
    assert_same(tensorlift.load(tmp_path), state)


def test_what_shards_cannot_hold(tmp_path):
    with pytest.raises(ValueError, match="'epoch' is not one"):
        tensorlift.save({"epoch": 3}, tmp_path / "m.pt", max_shard_size=1)
    with (tmp_path / "open").open("wb") as file, pytest.raises(ValueError, match="path"):
        tensorlift.save({}, file, max_shard_size=1)
    assert os.listdir(tmp_path) == ["open"]


def test_two_saves_at_once_leave_one_of_them(tmp_path):
    def save(value):
        state = {f"w{i}": torch.full([100], value) for i in range(8)}
        tensorlift.save(state, tmp_path / "model.safetensors", max_shard_size=1600)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(15):
            list(pool.map(save, (1, 2)))
            assert len(torch.cat([*tensorlift.load(tmp_path).values()]).unique()) == 1


@needs("posix")
def test_a_private_checkpoint_stays_private(tmp_path):
    state, path = {f"w{i}": noise(100) for i in range(4)}, tmp_path / "model.safetensors"
    tensorlift.save(state, path)
    path.chmod(0o600)
    for size in (400, 800, 1600):
        tensorlift.save(state, path, max_shard_size=size)
        assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o600}
