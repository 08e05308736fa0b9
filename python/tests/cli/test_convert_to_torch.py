"""tensorlift convert, to torch's format and between folders."""

import argparse
import collections
import os

import numpy as np
import pytest
import torch
from support.assemble import WRITERS, call, saved, storage, tensor, zip_file
from support.common import cli_json, large_state, noise, run_cli, sample_state, torch_load
from support.compare import assert_same
from support.saving import views
from torch.jit._script import script

import tensorlift


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}


def odd_values():
    cycle, tagged = [noise(2)], torch.nn.Parameter(torch.ones(2))
    cycle.append((cycle,))
    tagged.note = "kept"
    return {
        "views": views(),
        "module": torch.nn.Linear(2, 2),
        "sparse": torch.eye(3).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(4), 0.5, 1, torch.qint8),
        "meta": torch.empty(2, device="meta"),
        "conjugate": torch.tensor([1j]).conj(),
        "tagged": tagged,
        "cycle": cycle,
        "objects": [argparse.Namespace(lr=0.1), np.arange(3), collections.Counter("aab")],
        "plain": [None, True, -1, 70_000, -(1 << 70), 0.5, 1j, "\u20ac\ud800", b"\xff", {1}, ()],
        7: frozenset({2}),
    }


@pytest.mark.parametrize("form", WRITERS)
def test_every_format(write, tmp_path, form):
    source = write(WRITERS[form](large_state() | sample_state()), "in")
    run_cli("convert", source, tmp_path / "out.pt", "--host-budget=256KiB")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True), tensorlift.load(source))
    report = cli_json("verify", tmp_path / "out.pt")
    assert report["verified_bytes"] == report["bytes"]


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [2, 4])
def test_values_and_ties_are_kept(write, tmp_path, legacy, protocol):
    source = write(saved(odd_values(), legacy, pickle_protocol=protocol))
    run_cli("convert", source, tmp_path / "out.pth")
    assert_same(torch_load(tmp_path / "out.pth"), torch_load(source))


def test_the_pickle_is_not_run(write, tmp_path):
    planted = call("os.mkdir", str(tmp_path / "ran"))
    data = zip_file({"w": tensor(storage("0", 1), (1,)), "x": planted}, [torch.zeros(1)])
    run_cli("convert", write(data), tmp_path / "out.pt")
    assert "os.mkdir" in cli_json("inspect", tmp_path / "out.pt")["globals"]
    run_cli("convert", write(data), tmp_path / "out.pt", "--drop", "x")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True), {"w": torch.zeros(1)})
    assert not (tmp_path / "ran").exists()


def test_drop_key_and_dtype(write, tmp_path):
    state, out = training_state(), tmp_path / "out.pt"
    source = write(saved(state))
    run_cli("convert", source, out, "--drop", "optimizer")
    assert_same(torch_load(out), {"model": state["model"], "epoch": 3})
    assert len(cli_json("inspect", out)["tensors"]) == len(state["model"])
    run_cli("convert", source, out, "--key", "model", "--dtype", "bfloat16")
    assert_same(torch_load(out), tensorlift.load(source, dtype=torch.bfloat16)["model"])
    run_cli("convert", source, tmp_path / "o.safetensors", "--drop=optimizer", "--drop=model.1")
    assert sorted(tensorlift.load(tmp_path / "o.safetensors")) == ["model.0.bias", "model.0.weight"]
    assert "optimiser" in run_cli("convert", source, out, "--drop=optimiser", status=1)[1]


def test_onto_itself(write):
    state = training_state()
    path = write(saved(state))
    run_cli("convert", path, path, "--drop", "optimizer")
    assert_same(torch_load(path), {"model": state["model"], "epoch": 3})


def test_torchscript_gives_its_tensors(write, tmp_path):
    layer = torch.nn.Linear(3, 2)
    run_cli("convert", write(script(layer).save_to_buffer()), tmp_path / "out.pt")
    layer.load_state_dict(got := torch.load(tmp_path / "out.pt", weights_only=True))
    assert torch.equal(got["weight"], layer.weight)


def test_shards(write, tmp_path):
    out = tmp_path / "new" / "pytorch_model.bin"
    report = cli_json("convert", write(saved(large_state())), out, "--max-shard-size=1MB")
    assert len(report["files"]) > 2
    assert_same(tensorlift.load(out.parent), large_state())
    error = run_cli("convert", write(saved(training_state())), out, "--max-shard-size=9", status=1)
    assert "epoch" in error[1]


@pytest.mark.parametrize(
    ("name", "options", "form"),
    [
        ("out.ckpt", [], "zip"),
        ("OUT.BIN", [], "zip"),
        ("out", [], "safetensors"),
        ("out.bin", ["--format=safetensors"], "safetensors"),
        ("out", ["--format=torch"], "zip"),
    ],
)
def test_the_name_chooses_the_format(write, tmp_path, name, options, form):
    run_cli("convert", write(saved(sample_state())), tmp_path / name, *options)
    assert cli_json("inspect", tmp_path / name)["format"] == form


def test_a_failure_leaves_no_folder(write, tmp_path):
    source = write(saved(sample_state()))
    assert "cannot be written" in run_cli("convert", source, tmp_path / "a/b.gguf", status=1)[1]
    run_cli("convert", source, tmp_path / "a/b/c.pt", "--key=absent", status=1)
    assert os.listdir(tmp_path) == [source.name]


def test_a_folder_brings_its_configs(write, tmp_path):
    write(saved(sample_state()), "old/pytorch_model.bin")
    configs = ["config.json", "merges.txt", "tokenizer.model"]
    for name in (*configs, "training_args.bin", "other.bin.index.json"):
        write(name.encode(), f"old/{name}")
    report = cli_json("convert", tmp_path / "old", f"{tmp_path}/a/new/")
    new = tmp_path / "a" / "new"
    assert sorted(os.listdir(new)) == sorted([*configs, "model.safetensors"])
    assert [(new / name).read_text() for name in configs] == configs
    assert len(report["copied"]) == len(configs)
    assert_same(sorted(tensorlift.load(new).items()), sorted(sample_state().items()))


def test_a_copied_config_names_the_new_dtype(tmp_path):
    config = '{"dtype": "%s", "text": {"torch_dtype": "%s"}, "compute_dtype": "float32"}'
    (tmp_path / "config.json").write_text(config % ("float32", "float16"))
    torch.save({"w": noise(2)}, tmp_path / "pytorch_model.bin")
    run_cli("convert", tmp_path, f"{tmp_path}/out/", "--dtype=bfloat16")
    assert (tmp_path / "out/config.json").read_text() == config % ("bfloat16", "bfloat16")
