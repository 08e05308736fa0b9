"""Shard indexes, and folders that hold one."""

import codecs
import json

import pytest
import torch
from support.assemble import WRITERS, as_safetensors, flipped, saved
from support.common import BOTH_MODES, cli_json, diagnosis, sample_state
from support.compare import assert_same
from support.system import needs

import tensorlift

INDEX = "model.safetensors.index.json"


def index_of(weight_map):
    return json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}, indent=2).encode()


@pytest.fixture
def shard(write):
    """Splits the sample over two shards in the folder "model", and returns the index's path."""

    def write_shards(first=as_safetensors, second=as_safetensors, index=INDEX):
        items, weight_map = list(sample_state().items()), {}
        for name, writer, part in (("one", first, items[:2]), ("two", second, items[2:])):
            write(writer(dict(part)), f"model/{name}.shard")
            weight_map |= {key: f"{name}.shard" for key, _ in part}
        return write(index_of(weight_map), f"model/{index}")

    return write_shards


@BOTH_MODES
@pytest.mark.parametrize("form", WRITERS)
def test_shards_of_any_format_make_one_dict(shard, form, weights_only):
    index = shard(WRITERS[form], saved)
    assert_same(tensorlift.load(index, weights_only=weights_only), sample_state())


@pytest.mark.parametrize("index", [INDEX, "pytorch_model.bin.index.json", "unet.index.json"])
def test_a_folder_stands_for_its_index(shard, write, index):
    write(b"{}", "model/config.json")
    assert_same(tensorlift.load(shard(index=index).parent), sample_state())


def test_an_index_in_the_current_folder(shard, monkeypatch):
    monkeypatch.chdir(shard().parent)
    assert_same(tensorlift.load(INDEX), sample_state())
    assert_same(tensorlift.load("."), sample_state())


def test_an_index_saved_on_windows(shard):
    index = shard()
    index.write_bytes(codecs.BOM_UTF8 + index.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(tensorlift.load(index), sample_state())


@needs("links")
def test_the_symlinks_of_the_hugging_face_cache(shard, tmp_path):
    snapshot = tmp_path / "snapshots" / "0123abcd"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(shard().parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert_same(tensorlift.load(snapshot), sample_state())
    assert_same(tensorlift.load(snapshot / INDEX), sample_state())


@pytest.mark.parametrize("name", ["../outside", "sub/../../outside", "{root}/outside"])
def test_an_index_cannot_leave_its_folder(write, tmp_path, name):
    write(as_safetensors({"w": torch.ones(1)}), "outside")
    write(b"", "model/sub/keep")
    index = write(index_of({"w": name.format(root=tmp_path)}), f"model/{INDEX}")
    assert "folder" in diagnosis(index, tensorlift.RefusedError)


def test_a_null_byte_does_not_cut_the_name_of_a_shard_short(write):
    write(as_safetensors({"w": torch.ones(1)}), "one")
    assert "\0" not in diagnosis(write(index_of({"w": "one\0.bin"}), INDEX), tensorlift.Error)


def test_storages_with_one_key_in_two_shards_stay_apart(write):
    base = torch.arange(4.0)
    first, second = {"a": base[:2], "b": base[1:]}, {"c": -base}
    write(saved(first), "one.bin")
    write(saved(second), "two.bin")
    index = write(index_of({"a": "one.bin", "b": "one.bin", "c": "two.bin"}), INDEX)
    assert_same(tensorlift.load(index), first | second)


def test_options_apply_across_shards(shard):
    state = sample_state()
    got = tensorlift.load(shard(), keys=["block.bias", "step"], dtype=torch.float64, mmap=True)
    assert_same(got, {"block.bias": state["block.bias"], "step": state["step"]})


def test_safe_open_and_the_cli_read_a_folder(shard):
    folder = shard().parent
    with tensorlift.safe_open(folder) as file:
        assert_same(dict(file.tensors()), sample_state())
    report = cli_json("inspect", folder)
    assert report["format"] == "sharded"
    assert [item["name"] for item in report["tensors"]] == list(sample_state())


def test_a_missing_shard_is_named(shard):
    index = shard()
    (index.parent / "two.shard").unlink()
    with pytest.raises((tensorlift.CorruptError, FileNotFoundError), match=r"two\.shard") as caught:
        tensorlift.load(index)
    assert "missing" in str(caught.value).replace(str(index.parent), "")


def test_a_tensor_that_its_shard_lacks_is_named(write):
    write(as_safetensors({"w": torch.ones(1)}), "one.shard")
    index = write(index_of({"w": "one.shard", "ghost": "one.shard"}), INDEX)
    with pytest.raises(tensorlift.CorruptError, match="ghost") as caught:
        tensorlift.load(index)
    assert "one.shard" in str(caught.value)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: as_safetensors(state)[:-1], "truncated"),
        (lambda state: flipped(saved(state), state["head"]), "checksum"),
    ],
    ids=["cut", "flip"],
)
def test_a_damaged_shard_is_named(shard, damage, cause):
    with pytest.raises(tensorlift.CorruptError, match=rf"two\.shard.*{cause}"):
        tensorlift.load(shard(second=damage))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"weight_map": []}', "weight_map"),
        (b'{"model_type": "gpt2"}', "weight_map"),
        (b'{"weight_map": {"w": 1}}', "file name"),
        (b'{"weight_map": {"w": "on', "truncated"),
    ],
)
def test_a_malformed_index(write, text, cause):
    assert cause in diagnosis(write(text, INDEX))


def test_an_index_that_names_itself(write):
    with pytest.raises(tensorlift.Error, match="index"):
        tensorlift.load(write(index_of({"w": "loop.json"}), "loop.json"))


def test_a_folder_without_a_checkpoint(write):
    with pytest.raises((tensorlift.Error, OSError), match="index"):
        tensorlift.load(write(b"{}", "model/config.json").parent)
