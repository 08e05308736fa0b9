"""Folders in the layout of DeepSpeed ZeRO."""

import pytest
import torch
from support.assemble import flipped
from support.common import noise, run_cli, torch_load
from support.compare import assert_same
from support.zero_files import share_name, write_zero, zero_contents

import tensorlift

GROUPS = [{"a": noise(5, 7, seed=1), "tiny": noise(1, seed=2)}, {"b": noise(3, 11, 2, seed=3)}]
WEIGHTS = GROUPS[0] | GROUPS[1]
EVERY_STAGE = pytest.mark.parametrize("stage", [1, 2, 3])


@EVERY_STAGE
@pytest.mark.parametrize("ranks", [1, 3, 12])
def test_weights_buffers_frozen_weights_and_ties(tmp_path, stage, ranks):
    mean, frozen = torch.arange(4).half(), {"frozen": noise(7, dtype=torch.bfloat16)}
    contents = zero_contents(stage, ranks, GROUPS, {"mean": mean}, frozen, {"head": "a"})
    want = {"mean": mean.float(), **frozen, **WEIGHTS, "head": WEIGHTS["a"]}
    assert_same(tensorlift.load(write_zero(tmp_path / "step", contents)), want)
    run_cli("convert", tmp_path / "step", tmp_path / "joined.pt")
    assert_same(torch_load(tmp_path / "joined.pt"), want)


def test_the_folder_above_stands_for_its_latest_step(tmp_path):
    write_zero(tmp_path / "step1", zero_contents(2, 2, GROUPS[:1]))
    write_zero(tmp_path / "step2", zero_contents(2, 2, GROUPS))
    (tmp_path / "latest").write_text("step2\n")
    assert_same(tensorlift.load(tmp_path), WEIGHTS)


@EVERY_STAGE
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_missing_rank(tmp_path, stage, rank):
    (write_zero(tmp_path, zero_contents(stage, 3, GROUPS)) / share_name(rank)).unlink()
    with pytest.raises(tensorlift.CorruptError, match=f'{share_name(rank)}" is missing'):
        tensorlift.load(tmp_path)


@EVERY_STAGE
@pytest.mark.parametrize(("rows", "words"), [(30, 'tensor "b": it ends at'), (1, "elements")])
def test_sizes_that_do_not_add_up(tmp_path, stage, rows, words):
    contents = zero_contents(stage, 2, GROUPS)
    next(iter(contents.values()))["param_shapes"][1]["b"] = torch.Size([rows, 11, 2])
    with pytest.raises(tensorlift.CorruptError, match=f"model_states.pt.*{words}"):
        tensorlift.load(write_zero(tmp_path, contents))


def test_files_of_two_checkpoints(tmp_path):
    write_zero(tmp_path, zero_contents(2, 3, GROUPS))
    write_zero(tmp_path, zero_contents(2, 2, GROUPS))
    with pytest.raises(tensorlift.CorruptError, match="left from another checkpoint"):
        tensorlift.load(tmp_path)


@EVERY_STAGE
def test_a_damaged_share(tmp_path, stage):
    file = write_zero(tmp_path, zero_contents(stage, 2, GROUPS)) / share_name(1)
    file.write_bytes(flipped(file.read_bytes(), WEIGHTS["b"][2]))
    with pytest.raises(tensorlift.CorruptError, match=f"{file.name}.*checksum"):
        tensorlift.load(tmp_path)


def test_a_parallel_model_is_refused(tmp_path):
    contents = zero_contents(1, 2, GROUPS)
    contents["zero_pp_rank_0_mp_rank_01_optim_states.pt"] = contents[share_name(0)]
    with pytest.raises(tensorlift.UnsupportedError, match="tensor- or pipeline-parallel"):
        tensorlift.load(write_zero(tmp_path, contents))
