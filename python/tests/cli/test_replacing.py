"""tensorlift convert, where a checkpoint already has the output's name."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.assemble import saved
from support.common import CLI, run_cli
from support.system import has, needs

import tensorlift

INDEX = "model.safetensors.index.json"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.safetensors"


@pytest.fixture
def convert(write):
    """Writes a model whose elements all have one value, in that many shards."""

    def run(path, value, shards, **options):
        source = write(saved({f"w{at}": torch.full((4,), float(value)) for at in range(shards)}))
        return run_cli("convert", source, path, "--max-shard-size", "16", **options)

    return run


def values(path, **options):
    return {float(tensor[0]) for tensor in tensorlift.load(path, **options).values()}


def names(shards):
    if shards == 1:
        return ["model.safetensors"]
    return [*(f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)), INDEX]


@pytest.mark.parametrize(("old", "new"), [(3, 1), (1, 3), (3, 2), (2, 3), (3, 3)])
def test_nothing_of_the_old_checkpoint_is_left(convert, out, old, new):
    convert(out, 1, old)
    report, _ = convert(out, 2, new)
    assert sorted(os.listdir(out.parent)) == names(new)
    assert values(out.parent) == {2}
    assert all(name in report for name in names(old))


def test_only_the_old_checkpoints_own_files_are_removed(convert, out):
    convert(out, 1, 3)
    first, second, third, _ = names(3)
    kept = ["notes.bin", "../outside.bin", "model-00009-of-00009.safetensors"]
    for name in kept:
        shutil.copy(out.with_name(first), out.parent / name)
    listed = dict(zip("abcde", [first, second, third, *kept[:2]], strict=True))
    out.with_name(INDEX).write_text(json.dumps({"weight_map": listed}))
    out.with_name("mine.index.json").write_text(json.dumps({"weight_map": {"w1": second}}))
    linked = out.with_name(third).rename(out.parent / "blob")
    out.with_name(third).symlink_to(linked)
    convert(out, 2, 1)
    exist = [(out.parent / name).exists() for name in (first, third, INDEX, second, "blob", *kept)]
    assert exist == [False] * 3 + [True] * 5


def test_a_file_that_only_has_the_name_of_an_index_stays(convert, out):
    out.with_name(INDEX).write_text('{"notes": 1}')
    convert(out, 1, 1)
    assert out.with_name(INDEX).exists()


def test_a_variant_is_a_checkpoint_of_its_own(convert, out):
    half = out.with_name("model.fp16.safetensors")
    convert(out, 1, 2)
    convert(half, 2, 2)
    assert values(out.with_name("model.safetensors.index.fp16.json")) == {2}
    assert values(out.with_name("model.fp16.safetensors.index.json")) == {2}
    convert(half, 3, 1)
    assert sorted(os.listdir(out.parent)) == sorted([*names(2), half.name])
    assert (values(out.parent), values(out.parent, variant="fp16")) == ({1}, {3})


def test_a_file_that_will_be_loaded_instead_is_a_warning(convert, out):
    assert convert(out, 1, 1)[1] == ""
    assert "model.safetensors" in convert(out.with_name("pytorch_model.bin"), 2, 1)[1]


def test_more_shards_than_descriptors(convert, out):
    resource = pytest.importorskip("resource")

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (280, 280))

    convert(out, 1, 300, preexec_fn=limit)
    assert sorted(os.listdir(out.parent)) == names(300)


@pytest.mark.parametrize(
    ("extra", "options", "dropped"),
    [
        ({"epoch": 3}, [], "epoch"),
        ({"epoch": 3}, ["--max-shard-size", "4"], "epoch"),
        ({"history": [torch.ones(1), 0.5]}, [], "history"),
        ({"layer": torch.nn.Linear(1, 1)}, [], "layer"),
        ({"ema": {"w": torch.ones(1)}}, ["--key", "model"], "ema.w"),
    ],
)
def test_converting_onto_itself_drops_nothing(out, extra, options, dropped):
    data = saved({"model": {"w": torch.ones(2), "b": torch.ones(2)}, **extra})
    out.write_bytes(data)
    link = out.parent.with_name("link.pt")
    (link.symlink_to if has("links") else link.hardlink_to)(out)
    for source in (out, link, out.parent):
        assert dropped in run_cli("convert", source, out, *options, status=1)[1]
    assert out.read_bytes() == data
    assert os.listdir(out.parent) == [out.name]


def test_a_state_dict_can_be_converted_onto_itself(out):
    out.write_bytes(saved(torch.nn.Sequential(torch.nn.Linear(1, 1)).state_dict()))
    run_cli("convert", out, out)
    assert list(tensorlift.load(out)) == ["0.weight", "0.bias"]


def test_a_part_does_not_replace_its_whole(convert, out):
    convert(out, 1, 2)
    assert "part" in run_cli("convert", out.with_name(names(2)[0]), out, status=1)[1]
    assert "w1" in run_cli("convert", out.parent, out, "--key", "w0", status=1)[1]
    assert sorted(os.listdir(out.parent)) == names(2)


@needs("links")
def test_a_dangling_link_is_followed(write, tmp_path):
    source = write(saved({"w": torch.ones(1)}))
    (tmp_path / "disk").mkdir()
    (tmp_path / "first").symlink_to("disk/second")
    (tmp_path / "disk/second").symlink_to("real")
    for store in (
        lambda path: run_cli("convert", source, path),
        lambda path: tensorlift.save({"w": torch.ones(1)}, path),
    ):
        store(tmp_path / "first")
        assert values(tmp_path / "disk/real") == {1}
        assert (tmp_path / "first").is_symlink()
        (tmp_path / "disk/real").unlink()


def test_nor_a_checkpoint_that_follows_in_the_same_file(out):
    out.write_bytes(data := saved({"w": torch.ones(1)}, legacy=True) * 2)
    assert "follows" in run_cli("convert", out, out, status=1)[1]
    assert out.read_bytes() == data


def test_nor_the_notes_in_its_index(convert, out):
    convert(out, 1, 2)
    index = json.loads(out.with_name(INDEX).read_text())
    index["metadata"].update(total_parameters=8, note='a "b"')
    out.with_name(INDEX).write_text(json.dumps(index))
    run_cli("convert", out.parent, out, "--max-shard-size", "16")
    assert json.loads(out.with_name(INDEX).read_text()) == index


@pytest.mark.parametrize(
    ("other", "text", "options"),
    [
        ("config.json", {"transformers_weights": "a.safetensors"}, ["--max-shard-size", "4"]),
        (INDEX, {"weight_map": {"m.w": "a.safetensors"}}, ["--max-shard-size", "4"]),
        (INDEX, {"weight_map": {"m.w": "a.safetensors"}}, ["--key", "m"]),
    ],
)
def test_a_file_that_another_names_keeps_its_tensors(out, other, text, options):
    tensorlift.save({"m.w": torch.ones(1), "m.b": torch.ones(1)}, file := out.with_stem("a"))
    out.with_name(other).write_text(json.dumps(text))
    assert other in run_cli("convert", file, file, *options, status=1)[1]
    assert sorted(tensorlift.load(out.parent)) == ["m.b", "m.w"]


def test_a_load_beside_a_convert_gets_one_model_or_an_error(convert, out):
    convert(out, 1, 100)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [convert(out, value, 100) for value in range(2, 8)])
        while not writing.done():
            with contextlib.suppress(tensorlift.CorruptError):
                assert len(values(out.parent)) == 1
    assert len(writing.result()) == 6
    assert values(out.parent) == {7}


@needs("posix")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interruption_leaves_one_model_and_no_hidden_file(convert, write, out, name):
    convert(out, 1, 1)
    source = write(saved({f"w{at}": torch.full((4,), 2.0) for at in range(2000)}))
    number = signal.Signals[name]
    with subprocess.Popen([CLI, "convert", source, out, "--max-shard-size", "16"]) as child:
        while child.poll() is None and len(os.listdir(out.parent)) == 1:
            pass  # Past 256 shards, new files have names on every system.
        child.send_signal(number)
    assert child.returncode in (-number, 0)
    assert sorted(os.listdir(out.parent)) in (names(1), names(2000))
