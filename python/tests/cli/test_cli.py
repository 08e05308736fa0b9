"""The native command that the wheel installs."""

import contextlib
import os
import re
import subprocess
import unicodedata

import pytest
import safetensors.torch
import torch
from support.assemble import WRITERS, Op, flipped, retagged, saved, zip_file
from support.common import CLI, HANG_SECONDS, cli_json, large_state, noise, run_cli, sample_state
from support.system import needs

import tensorlift

STATE = sample_state()
SIZE = sum(values.nbytes for values in STATE.values())
FORMATS = {form: form for form in WRITERS} | {"deflated": "zip", "big-endian": "zip"}
HOSTILE = "a\x1b[2J\x07\r\n\x7f\x9b\u202e\0z"


@pytest.fixture
def path(write):
    return write(saved(STATE))


@pytest.fixture
def damaged(write):
    return write(flipped(saved(STATE), STATE["head"]))


def assert_is_text(output):
    assert {c for c in output if unicodedata.category(c) in ("Cc", "Cf")} <= {"\n"}


def test_it_is_a_native_program_of_the_same_version():
    with CLI.open("rb") as file:
        assert file.read(4).startswith((b"\x7fELF", b"MZ", b"\xcf\xfa\xed\xfe"))
    assert tensorlift.__version__ in run_cli("--version", env={})[0]


@pytest.mark.parametrize("form", WRITERS)
def test_inspect_as_json(write, form):
    path = write(WRITERS[form](STATE))
    report = cli_json("inspect", path)
    assert (report["file"], report["format"]) == (str(path), FORMATS[form])
    assert (report["data_bytes"], report["saved_devices"]) == (SIZE, ["cpu"])
    storages = {item.pop("storage") for item in report["tensors"]}
    assert len(storages) == len(STATE)
    assert report["tensors"] == [
        {
            "name": name,
            "dtype": str(values.dtype).removeprefix("torch."),
            "shape": list(values.shape),
            "device": "cpu",
            "size_bytes": values.nbytes,
        }
        for name, values in STATE.items()
    ]


def test_inspect_as_text(write):
    output = run_cli("inspect", write(retagged(saved(STATE), "cuda:3")))[0]
    (line,) = [line for line in output.splitlines() if "block.weight" in line]
    assert [word for word in ("float32", "5", "7", "cuda:3", "140") if word not in line] == []


def test_inspect_counts_a_shared_storage_once(write):
    base = torch.ones(10)
    report = cli_json("inspect", write(saved({"a": base[:2], "b": base[5:]})))
    first, second = report["tensors"]
    assert first["storage"] == second["storage"]
    assert report["data_bytes"] == base.nbytes


def test_inspect_shows_metadata(write):
    path = write(safetensors.torch.save(STATE, {"licence": "none"}))
    assert cli_json("inspect", path)["metadata"] == {"licence": "none"}
    assert "licence" in run_cli("inspect", path)[0]


def test_inspect_reads_no_tensor_data(damaged):
    assert len(cli_json("inspect", damaged)["tensors"]) == len(STATE)


def test_load_reports_what_it_did(path):
    report = cli_json("load", path, "--device", "cpu")
    assert (report["devices"], report["tensors"]) == (["cpu"], len(STATE))
    assert report["bytes"] == report["verified_bytes"] == SIZE
    assert report["bytes_per_second"] == pytest.approx(SIZE / report["seconds"], rel=0.01)
    assert report["peak_host_bytes"] > 0
    output, errors = run_cli("load", path, "--device", "cpu")
    assert [word for word in ("cpu", "B/s", "RAM") if word not in output] == []
    assert errors == ""


def test_load_selects_keys(path):
    report = cli_json("load", path, "--key", "block", "--key", "step", "--dtype", "bfloat16")
    assert report["tensors"] == 3


def test_load_maps_devices(write):
    path = write(retagged(saved(STATE), "cuda:99"))
    assert cli_json("load", path, "--map", "cuda:99=cpu")["devices"] == ["cpu"]
    assert "cuda:99" in run_cli("load", path, status=1)[1]


def test_load_verifies_unless_told_not_to(damaged):
    assert "checksum" in run_cli("load", damaged, status=1)[1]
    assert cli_json("load", damaged, "--no-verify")["verified_bytes"] == 0


@needs("additions")
def test_threads_respect_cpu_affinity(write):
    path, cpu = write(saved(large_state())), min(os.sched_getaffinity(0))
    report = cli_json("load", path, preexec_fn=lambda: os.sched_setaffinity(0, {cpu}))
    assert report["threads"] == 1


@needs("posix")
def test_load_reads_a_pipe():
    assert cli_json("load", "/dev/stdin", input=saved(STATE))["verified_bytes"] == SIZE


@needs("posix")
def test_load_draws_a_bar_on_a_terminal(path):
    ours, theirs = os.openpty()
    subprocess.run([CLI, "load", path], stderr=theirs, check=True, timeout=HANG_SECONDS)
    os.close(theirs)
    drawn = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while piece := terminal.read(1024):  # Ends in EIO, as the other side is closed.
            drawn += piece
    assert re.search(rb"\r\[#+\]", drawn)


@pytest.mark.parametrize(("form", "verified"), [("zip", SIZE), ("deflated", SIZE), ("legacy", 0)])
def test_verify_says_how_much_had_a_checksum(write, form, verified):
    report = cli_json("verify", write(WRITERS[form](STATE)))
    assert (report["bytes"], report["verified_bytes"]) == (SIZE, verified)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_verify_names_the_damaged_tensor(damaged, options):
    output, errors = run_cli("verify", damaged, *options, status=1)
    assert output == ""
    assert [word for word in (damaged.name, "head", "checksum") if word not in errors] == []


def test_devices_lists_each_back_end_or_why_it_is_absent():
    backends = {item["name"]: item for item in cli_json("devices")["backends"]}
    assert [device["name"] for device in backends["cpu"]["devices"]] == ["cpu"]
    assert bool(backends["cuda"]["devices"]) != bool(backends["cuda"]["unavailable_reason"])
    assert "cuda" in run_cli("devices")[0]


@pytest.mark.parametrize("command", ["inspect", "load", "verify"])
def test_an_absent_file(tmp_path, command):
    assert "absent.pt" in run_cli(command, tmp_path / "absent.pt", status=1)[1]


@pytest.mark.parametrize(
    "arguments", [[], ["frobnicate"], ["inspect"], ["load", "x", "--nonsense"]], ids=str
)
def test_wrong_usage_has_its_own_status(arguments):
    output, errors = run_cli(*arguments, status=2)
    assert output == ""
    assert errors != ""


def test_output_that_cannot_be_written_is_a_failure(path):
    with open("/dev/full", "wb") as full:
        assert subprocess.run([CLI, "inspect", path], stdout=full).returncode == 1


@needs("posix")
def test_control_characters_in_names_stay_text(write):
    values = noise(9)
    data = retagged(saved({HOSTILE: values}), HOSTILE)
    path = write(data, "\x1b[31m\n.pt")
    assert_is_text(run_cli("inspect", path)[0])
    assert_is_text(run_cli("verify", path)[0])
    assert_is_text(run_cli("load", path, "--device", "cpu")[0])
    assert_is_text(run_cli("inspect", path, "--json")[0])
    assert cli_json("inspect", path)["tensors"][0]["name"] == HOSTILE
    for arguments in (["load", path], ["verify", write(flipped(data, values))]):
        errors = run_cli(*arguments, status=1)[1]
        assert_is_text(errors)
        assert errors.count("\n") == 1


def test_control_characters_in_globals_and_metadata_stay_text(write):
    path = write(zip_file(Op(b"\x93", HOSTILE, HOSTILE)))
    assert_is_text(run_cli("inspect", path)[0])
    with pytest.raises(tensorlift.RefusedError) as caught:
        tensorlift.load(path)
    assert_is_text(str(caught.value))
    assert_is_text(run_cli("inspect", write(safetensors.torch.save({}, {HOSTILE: HOSTILE})))[0])


@needs("linux")
def test_names_that_are_not_utf8_give_valid_json(write):
    path = write(saved({"a\udc80z": torch.ones(1)}), os.fsdecode(b"\xff.pt"))
    (item,) = cli_json("inspect", path)["tensors"]
    assert item["name"][0] + item["name"][-1] == "az"
