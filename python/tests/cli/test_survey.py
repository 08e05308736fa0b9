"""What the command says of a checkpoint's contents: inspect, diff and verify --finite."""

import argparse
import subprocess
import sys

import pytest
import torch
from support.assemble import WRITERS, flipped, saved
from support.common import PLAIN_DTYPES, cli_json, large_state, noise, run_cli, sample_state

NAN, INF = float("nan"), float("inf")


def test_inspect_gives_values_and_totals(write):
    weight = torch.ones(3, 4)
    state = {
        "model": {"w": weight, "tied": weight, "b": torch.ones(5).half()},
        "ema": {"w": torch.ones(2)},
        "epoch": 3,
        "config": {"name": "x\x1b[2J", "sizes": [1, 2]},
        "args": argparse.Namespace(lr=0.5),
    }
    path = write(saved(state))
    report = cli_json("inspect", path)
    assert report["parameters"] == 19
    assert report["by_dtype"] == {
        "float16": {"tensors": 1, "parameters": 5, "size_bytes": 10},
        "float32": {"tensors": 2, "parameters": 14, "size_bytes": 56},
    }
    assert {key: each["parameters"] for key, each in report["by_key"].items()} == {
        "ema": 2,
        "model": 17,
    }
    assert report["values"] == {"epoch": 3, "config": state["config"], "args": {"lr": 0.5}}
    text = run_cli("inspect", path)[0]
    assert '"epoch" = 3' in text
    assert "\x1b" not in text
    chosen = cli_json("inspect", path, "--key=ema", "--key=epoch")
    assert ([each["name"] for each in chosen["tensors"]], chosen["values"]) == (
        ["ema.w"],
        {"epoch": 3},
    )


def test_inspect_of_values_that_repeat_or_cycle(write):
    doubled, cycle = [1], []
    for _ in range(60):
        doubled = [doubled, doubled]
    cycle.append(cycle)
    assert len(run_cli("inspect", write(saved([doubled, cycle, NAN])), "--json")[0]) < 1 << 24


@pytest.mark.parametrize("form", WRITERS)
def test_diff_finds_formats_equal(write, form):
    state = large_state() | sample_state()
    report = cli_json("diff", write(saved(state), "a"), write(WRITERS[form](state), "b"))
    assert (report["equal"], report["different"]) == (len(state), [])


def test_diff_names_each_difference(write):
    wide = torch.rand(700, 900)
    changed = wide.t().contiguous().t()
    changed[650, 3] += 2
    pairs = {
        "strides": (wide, wide.t().contiguous().t()),
        "values": (wide, changed),
        "dtype": (torch.ones(2), torch.ones(2).half()),
        "both": (torch.tensor([1.5]), torch.tensor([1])),
        "shape": (torch.ones(2, 3), torch.ones(3, 2)),
        "nan": (torch.tensor([NAN, 1]), torch.tensor([NAN, NAN])),
        "long": (torch.tensor([2**62]), torch.tensor([2**62 + 1])),
    }
    a, b = ({name: pair[i] for name, pair in pairs.items()} | {f"own{i}": wide} for i in (0, 1))
    paths = write(saved(a), "a"), write(saved(b), "b")
    report = cli_json("diff", *paths, status=1)
    assert {each["name"]: each["largest_difference"] for each in report["different"]} == {
        "values": (changed.double() - wide).max().item(),
        "dtype": 0,
        "both": 0.5,
        "shape": None,
        "nan": "inf",
        "long": 1,
    }
    assert (report["equal"], report["only_in_a"], report["only_in_b"]) == (1, ["own0"], ["own1"])
    assert "float32 against float16; equal values" in run_cli("diff", *paths, status=1)[0]


@pytest.mark.parametrize("dtype", PLAIN_DTYPES, ids=str)
def test_diff_of_every_dtype(write, dtype):
    a, b = (write(saved({"w": noise(64, dtype=dtype, seed=i)}), f"{i}.pt") for i in (1, 2))
    run_cli("diff", a, a)
    assert [each["name"] for each in cli_json("diff", a, b, status=1)["different"]] == ["w"]


def test_diff_reports_damage(write):
    state = large_state()
    paths = write(saved(state), "a"), write(flipped(saved(state), state["d"]), "b")
    assert "checksum" in run_cli("diff", *paths, status=1)[1]


@pytest.mark.parametrize(
    "name", ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"]
)
def test_finite_counts_as_torch_does(write, name):
    values = noise(1009, 601, dtype=getattr(torch, name))
    values[0, 0] = torch.tensor(INF).to(values.dtype)
    state = {"all": values, "part": values[:, ::2], "fine": torch.ones(2), "n": torch.tensor(-1)}
    path = write(saved(state))
    run_cli("verify", path)
    wide = {key: state[key].double() for key in ("all", "part")}
    assert cli_json("verify", path, "--finite", status=1)["not_finite"] == [
        {"name": key, "nans": each.isnan().sum().item(), "infinities": each.isinf().sum().item()}
        for key, each in wide.items()
    ]
    assert "all values are finite" in run_cli("verify", write(saved(state["fine"])), "--finite")[0]


def through_python(*words):
    command = [sys.executable, "-m", "tensorlift", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_two_programs_point_to_each_other(write):
    path = write(saved(sample_state()))
    for words in (["app.py"], ["--device", "dml", "app.py"], ["-m", "app"]):
        assert "python -m tensorlift" in run_cli(*words, status=2)[1]
    assert "python -m tensorlift inspect URL" in run_cli("inspect", "https://a/b.pt", status=1)[1]
    assert "tensorlift load --help" in through_python("--device=cpu", "load", path).stderr
    assert through_python("inspect", path).stdout == run_cli("inspect", path)[0]
    assert through_python("diff", path, write(saved({}), "b")).returncode == 1
    failed = through_python("verify", path.parent / "absent")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)


def test_diff_of_tensors_that_are_not_plain(write):
    def state(value):
        quantized = torch.quantize_per_tensor(torch.full([4], value), 0.5, 1, torch.qint8)
        return saved({"quantized": quantized, "conjugate": torch.tensor([value * 1j]).conj()})

    one, two = write(state(1.0), "one"), write(state(2.0), "two")
    assert cli_json("diff", one, one)["uncompared"] == ["quantized", "conjugate"]
    found = cli_json("diff", one, two, status=1)["different"]
    assert [each["name"] for each in found] == ["quantized", "conjugate"]


def test_a_file_url_is_known_for_the_file(write):
    path = write(saved({"model": {"w": noise(2)}, "optimizer": noise(2)}), "in.pt")
    before = path.read_bytes()
    result = through_python("convert", path.as_uri(), path, "--key", "model")
    assert "onto itself" in result.stderr
    assert path.read_bytes() == before
