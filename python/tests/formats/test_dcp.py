"""Folders of torch.distributed.checkpoint. modules/ranks.py has those that many ranks write."""

import os
import pickle
import random

import pytest
import torch
from support.assemble import flipped
from support.common import MIB, noise, read_bytes, run_cli, torch_load
from support.compare import assert_same
from support.dcp_files import dcp, halves, joined_by_torch, save_dcp, write_chunks

import tensorlift

W = noise(6, 10)


def training_state():
    return {
        "model": {"a.weight": W, "half": noise(3, dtype=torch.bfloat16), "none": torch.ones(0, 2)},
        "optimizer": {
            "state": {"a.weight": {"step": torch.tensor(4.0), "turned": noise(300, 400).t()}},
            "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["a.weight"]}],
        },
        "epoch": 3,
        "list": [noise(2, seed=1), "text", noise(2, 3, 4, 5).to(memory_format=torch.channels_last)],
    }


def in_order(value):
    """torch's result has its keys in the order of its requests."""
    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value)}
    return list(map(in_order, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("options", [{}, {"single_file_per_rank": False}, {"thread_count": 2}])
def test_nesting_and_values_equal_torch_s(tmp_path, options):
    save_dcp(training_state(), tmp_path, **options)
    want = in_order(joined_by_torch(tmp_path))
    for source in (tmp_path, tmp_path / ".metadata"):
        assert_same(in_order(tensorlift.load(source)), want, exact=False)


def test_chunks_in_safetensors(tmp_path):
    forms = getattr(dcp.filesystem, "SerializationFormat", None)
    if forms is None:
        pytest.skip("this torch writes no such chunks")
    state = {"a": W, "b": noise(7, dtype=torch.float16), "epoch": 3}
    save_dcp(state, tmp_path, serialization_format=forms.SAFETENSORS)
    assert_same(in_order(tensorlift.load(tmp_path)), state)


def random_boxes(box, chance, depth=4):
    axis = chance.randrange(len(box))
    if depth == 0 or box[axis][1] - box[axis][0] < 2:
        return [box]
    cut = chance.randrange(box[axis][0] + 1, box[axis][1])
    parts = [
        (*box[:axis], ends, *box[axis + 1 :]) for ends in ((box[axis][0], cut), (cut, box[axis][1]))
    ]
    return [each for part in parts for each in random_boxes(part, chance, depth - 1)]


@pytest.mark.parametrize("seed", range(12))
def test_any_tiling(tmp_path, seed):
    chance = random.Random(seed)
    shape = [(700_001,), (613, 1201), (37, 41, 433), (5, 3, 2, 7)][seed % 4]
    want = noise(*shape, dtype=chance.choice([torch.uint8, torch.float16, torch.int64]), seed=seed)
    boxes = random_boxes(tuple((0, size) for size in shape), chance)
    chance.shuffle(boxes)
    write_chunks(tmp_path, {"w": (want, boxes)})
    assert_same(tensorlift.load(tmp_path, host_budget=MIB), {"w": want})
    assert_same(joined_by_torch(tmp_path), {"w": want})
    index = tuple(slice(size // 3, size - 1) for size in shape)
    assert_same(tensorlift.safe_open(tmp_path).get_slice("w")[index], want[index], exact=False)


def test_a_slice_reads_only_its_chunks(tmp_path):
    want = noise(1024, 1024)
    write_chunks(tmp_path, {"w": (want, halves(want, 0))})
    before = read_bytes()
    tensorlift.safe_open(tmp_path).get_slice("w")[600:700]
    assert read_bytes() - before < MIB


def refusal(folder, kind=tensorlift.CorruptError):
    with pytest.raises(kind) as caught:
        tensorlift.load(folder)
    assert str(folder) in str(caught.value)
    assert '"w"' in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("boxes", "words"),
    [
        ([((0, 3), (0, 10))], "gap"),
        ([((0, 4), (0, 10)), ((3, 6), (0, 10))], "overlap"),
        ([((0, 4), (0, 10)), ((3, 5), (0, 10))], "overlap"),  # Their sizes add up.
        ([((0, 6), (0, 4)), ((0, 3), (4, 10)), ((3, 6), (5, 10))], "gap"),
    ],
)
def test_chunks_that_do_not_tile(tmp_path, boxes, words):
    assert words in refusal(write_chunks(tmp_path, {"w": (W, boxes)}))


def test_chunks_that_are_not_as_described(tmp_path):
    def shrink(described):
        described.state_dict_metadata["w"].size = torch.Size([5, 10])

    def retype(described):
        described.state_dict_metadata["w"].properties.dtype = torch.int32

    assert "[5, 10]" in refusal(write_chunks(tmp_path / "a", {"w": (W, halves(W, 0))}, shrink))
    assert "int32" in refusal(write_chunks(tmp_path / "b", {"w": (W, halves(W, 0))}, retype))


def test_a_rank_s_file_that_is_damaged_short_or_missing(tmp_path):
    file = write_chunks(tmp_path, {"w": (W, halves(W, 0))}) / "__1_0.distcp"
    file.write_bytes(flipped(file.read_bytes(), W[3:]))
    assert all(word in refusal(tmp_path) for word in ("checksum", file.name))
    assert torch.equal(tensorlift.load(tmp_path, verify=False)["w"][0], W[0])
    os.truncate(file, 100)
    assert file.name in refusal(tmp_path)
    file.unlink()
    assert f'"{file.name}", which holds a part of it, is missing' in refusal(tmp_path)


def test_a_file_outside_the_folder_is_refused(tmp_path):
    def escape(described):
        for place in described.storage_data.values():
            place.relative_path = f"../inner/{place.relative_path}"

    folder = write_chunks(tmp_path / "inner", {"w": (W, halves(W, 0))}, escape)
    assert "outside" in refusal(folder, tensorlift.Error)


class Settings:
    rate = 1


class Planted:
    def __reduce__(self):
        return pytest.fail, ("the metadata was unpickled",)


def test_no_pickle_is_run(tmp_path):
    save_dcp({"w": W, "settings": Settings()}, tmp_path)
    described = pickle.loads((tmp_path / ".metadata").read_bytes())
    described.planted = Planted()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(described))
    with pytest.raises(pickle.UnpicklingError, match="Settings"):
        tensorlift.load(tmp_path)
    assert_same(tensorlift.load(tmp_path, keys=["w"]), {"w": W})
    assert isinstance(tensorlift.load(tmp_path, weights_only=False)["settings"], Settings)


def test_the_command_joins_it(tmp_path):
    save_dcp(training_state(), tmp_path / "step")
    run_cli("convert", tmp_path / "step", tmp_path / "all.pt")
    want = in_order(joined_by_torch(tmp_path / "step"))
    assert_same(in_order(torch_load(tmp_path / "all.pt")), want, exact=False)
    run_cli("convert", tmp_path / "step", tmp_path / "model.safetensors", "--key", "model")
    assert_same(in_order(tensorlift.load(tmp_path / "model.safetensors")), want["model"])
