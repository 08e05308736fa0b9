"""tensorlift convert: any checkpoint becomes safetensors."""

import json
import os
import subprocess

import pytest
import torch
from support.assemble import WRITERS, call, flipped, retagged, saved, storage, tensor, zip_file
from support.common import (
    CLI,
    MIB,
    anonymous_bytes,
    cli_json,
    large_state,
    noise,
    run_cli,
    sample_state,
)
from support.compare import assert_same
from support.offloading import full_disk
from support.saving import OLD, read_back, views
from torch.jit._script import script

import tensorlift


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.safetensors"


def assert_holds(path, state):
    want = {name: state[name].detach().clone() for name in sorted(state)}
    assert_same(read_back(path), want, exact=False)


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_with_no_python_in_reach(write, out, form):
    state = large_state() | sample_state()
    path = write(WRITERS[form](state))
    report = cli_json("convert", path, out, "--host-budget", "256KiB", env={})
    assert_holds(out, state)
    size = sum(values.nbytes for values in state.values())
    assert report == {"files": [str(out)], "tensors": len(state), "bytes": size, "copied": []}


def test_torchscript(write, out):
    layer = torch.nn.Linear(3, 2)
    run_cli("convert", write(script(layer).save_to_buffer()), out)
    assert_holds(out, layer.state_dict())


@pytest.mark.parametrize("form", ["zip", "deflated"])
def test_strided_and_tied_tensors_saved_from_a_gpu(write, out, form):
    state = views() | {"wide": noise(521, 523).t(), "same": noise(1).expand(3, 2)}
    state["twin"] = state["all"]
    data = WRITERS[form](state)
    path = write(retagged(data, "cuda:3") if form == "zip" else data)
    run_cli("convert", path, out, "--host-budget", "256KiB")
    assert_holds(out, state)


def test_a_negated_view_is_not_written_with_the_wrong_sign(write, out):
    path = write(saved({"flipped": torch._neg_view(torch.ones(2))}))
    result = subprocess.run([CLI, "convert", path, out], capture_output=True, text=True)
    if result.returncode:
        assert "flipped" in result.stderr
    else:
        assert read_back(out)["flipped"].tolist() == [-1, -1]


def test_a_cast(write, out):
    values, count = torch.linspace(-9, 9, 300_000).view(500, 600), torch.arange(3)
    path = write(saved({"w": values, "t": values.t(), "count": count}))
    run_cli("convert", path, out, "--dtype", "bfloat16")
    assert_holds(out, {"w": values.bfloat16(), "t": values.t().bfloat16(), "count": count})


def test_nested_names_and_a_key(write, out):
    path = write(saved({"epoch": 3, "model": {"w": noise(3)}, "model_ema": [noise(2)]}))
    run_cli("convert", path, out)
    assert_holds(out, {"model.w": noise(3), "model_ema.0": noise(2)})
    run_cli("convert", path, out, "--key", "model")
    assert_holds(out, {"w": noise(3)})
    assert "absent" in run_cli("convert", path, out, "--key", "absent", status=1)[1]


def test_shards(write, out):
    counts = {"a": 100, "b": 100, "c": 100, "larger than a shard": 1000, "z": 10}
    state = {name: noise(counts[name], seed=seed) for seed, name in enumerate(counts)}
    report = cli_json("convert", write(saved(state)), out, "--max-shard-size", "1KiB")
    names = [f"model-{number:05}-of-00004.safetensors" for number in range(1, 5)]
    assert sorted(os.listdir(out.parent)) == [*names, "model.safetensors.index.json"]
    assert {str(out.with_name(name)) for name in names} <= set(report["files"])
    index = json.loads(out.with_name("model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == report["bytes"] == 4 * sum(counts.values())
    assert index["weight_map"] == dict(zip(state, [names[0], *names], strict=True))
    for name in names:
        part = {key: state[key] for key, shard in index["weight_map"].items() if shard == name}
        assert_holds(out.with_name(name), part)

    run_cli("convert", out.parent, out, "--max-shard-size", "1MiB")
    assert_holds(out, state)


def test_a_file_can_be_converted_onto_itself(out):
    values = torch.linspace(-9, 9, 300_000)
    tensorlift.save({"w": values}, out)
    run_cli("convert", out, out, "--dtype", "float16")
    assert_holds(out, {"w": values.half()})


def test_the_pickle_is_not_run(write, out, tmp_path):
    graph = {"w": tensor(storage("0", 3), (3,)), "x": call("os.mkdir", str(tmp_path / "ran"))}
    run_cli("convert", write(zip_file(graph, [noise(3)])), out)
    assert_holds(out, {"w": noise(3)})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("options", [[], ["--max-shard-size", "1MiB"]], ids=["whole", "shards"])
def test_a_failure_leaves_the_old_output(write, out, options):
    state = large_state()
    good, damaged = write(saved(state)), write(flipped(saved(state), state["d"]), "damaged.pt")
    out.write_bytes(OLD)
    assert "checksum" in run_cli("convert", damaged, out, *options, status=1)[1]
    with full_disk():  # A disk that is really full sends no SIGXFSZ, so that stays ignored.
        error = run_cli("convert", good, out, *options, status=1, restore_signals=False)[1]
    assert str(out.parent) in error
    assert out.read_bytes() == OLD
    assert os.listdir(out.parent) == [out.name]


@pytest.mark.parametrize("is_strided", [False, True], ids=["contiguous", "strided"])
def test_ram_is_bounded(write, out, is_strided):
    values = torch.ones(4096, 4096)
    path = write(saved({"w": values.t() if is_strided else values}))
    peak = 0
    with subprocess.Popen([CLI, "convert", path, out, "--host-budget", "4MiB"]) as child:
        while child.poll() is None:
            peak = max(peak, anonymous_bytes(child.pid))
    assert child.returncode == 0
    assert 0 < peak < 16 * MIB
