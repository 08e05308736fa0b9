"""Beyond the tensors themselves, a load takes no more RAM than its budget."""

import io
import os
import threading

import pytest
import torch
from support.assemble import WRITERS
from support.common import MIB, cli_json, run_forked
from support.system import needs

import tensorlift

BUDGET = 4 * MIB
ALLOWED = BUDGET + 12 * MIB  # For threads, the interpreter, and rounding up to huge pages.
COUNT = 12 * MIB
SIZE = 4 * COUNT


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One tensor that is far larger than the budget, in every format."""
    folder, state = tmp_path_factory.mktemp("large"), {"w": torch.full((COUNT,), 1.5)}
    for form, writer in WRITERS.items():
        (folder / form).write_bytes(writer(state))
    yield folder
    for form in WRITERS:
        (folder / form).unlink()


def excess(open_source, dtype=torch.float32, **options):
    """The RAM that a load takes at its peak, beyond that of its result."""

    def job():
        values = tensorlift.load(open_source(), host_budget=BUDGET, dtype=dtype, **options)["w"]
        assert [float(x) for x in values.aminmax()] == [1.5, 1.5]

    return run_forked(job) - COUNT * dtype.itemsize


def test_the_gauge_notices_a_second_copy(files):
    assert excess(lambda: io.BytesIO((files / "zip").read_bytes())) > ALLOWED


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["as saved", "cast"])
@pytest.mark.parametrize("form", WRITERS)
def test_every_format(files, form, dtype):
    assert excess(lambda: files / form, dtype) < ALLOWED


@pytest.mark.parametrize("form", ["zip", "legacy", "tar"])
def test_the_unsafe_mode(files, form):
    assert excess(lambda: files / form, weights_only=False) < ALLOWED


def test_a_file_object_that_can_only_read(files):
    class Opaque:
        def __init__(self):
            self.file = (files / "zip").open("rb")
            self.read, self.seek, self.tell = self.file.read, self.file.seek, self.file.tell

    assert excess(Opaque) < ALLOWED


def test_a_pipe_is_spooled_to_disk(files):
    data = (files / "zip").read_bytes()

    def open_pipe():
        reader, writer = os.pipe()

        def feed():
            with open(writer, "wb") as file:
                file.write(data)

        threading.Thread(target=feed).start()
        return open(reader, "rb")

    assert excess(open_pipe) < ALLOWED


def test_a_stream_of_tensors_holds_few_at_a_time(write):
    path = write(WRITERS["zip"]({str(index): torch.ones(MIB // 4) for index in range(128)}))

    def job():
        with tensorlift.safe_open(path, host_budget=BUDGET) as file:
            assert sum(float(values.sum()) for _, values in file.tensors()) == 32 * MIB

    assert run_forked(job) < 2 * ALLOWED  # malloc keeps some of what the loop frees.


def test_a_slice_does_not_cost_its_whole_tensor(files):
    def job():
        with tensorlift.safe_open(files / "safetensors", host_budget=BUDGET) as file:
            assert file.get_slice("w")[-2:].tolist() == [1.5, 1.5]

    assert run_forked(job) < ALLOWED


@pytest.mark.parametrize("form", WRITERS)
@needs("additions")
def test_the_cli(files, form):
    report = cli_json("load", files / form, "--device", "cpu", "--host-budget", "4MiB")
    assert report["bytes"] == SIZE
    assert report["peak_host_bytes"] < SIZE + ALLOWED
