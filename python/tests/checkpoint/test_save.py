"""tensorlift.save from the CPU: torch and safetensors read the result, and a path is never torn."""

import collections
import io
import multiprocessing
import os
import pickle
import signal
import stat
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from support.assemble import saved
from support.common import (
    HANG_SECONDS,
    MIB,
    PLAIN_DTYPES,
    large_state,
    noise,
    open_descriptors,
    run_forked,
    sample_state,
    torch_load,
)
from support.compare import assert_same
from support.net import BUDGET, Net, interrupt
from support.offloading import full_disk
from support.saving import NAMES, OLD, assert_untouched, read_back, views
from support.system import has, needs

import tensorlift

OBJECTS = {
    "large": large_state,
    "dtypes": lambda: [noise(3, 2, dtype=dtype) for dtype in PLAIN_DTYPES],
    "views": views,
    "conjugate": lambda: noise(5, dtype=torch.complex64).conj(),
    "state dict": lambda: Net().state_dict(),
    "module": Net,
    "sparse": lambda: [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
    "quantized": lambda: torch.quantize_per_tensor(torch.rand(5), 0.1, 3, torch.qint8),
    "meta": lambda: torch.empty(3, device="meta"),
    "storage": lambda: noise(5).untyped_storage(),
    "no tensors": lambda: collections.OrderedDict(é=(1, None, {2.5}), array=np.arange(3)),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_the_result_reads_as_that_of_torch_save(tmp_path, name):
    value, path = OBJECTS[name](), tmp_path / "model.pt"
    tensorlift.save(value, path, host_budget=BUDGET)
    want = torch_load(io.BytesIO(saved(value)))
    assert_same(torch_load(path), want)
    assert_same(tensorlift.load(path, weights_only=False), want)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_torch_can_map_the_result_aligned(tmp_path):
    path = tmp_path / "model.pt"
    tensorlift.save(large_state(), path)
    got = torch_load(str(path), mmap=True)
    assert_same(got, large_state())
    assert {values.data_ptr() % 64 for values in got.values()} == {0}


def test_the_callers_pickler_and_protocol(tmp_path):
    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            return (int, (7,)) if value is Ellipsis else NotImplemented

    path, module = tmp_path / "model.pt", types.ModuleType("custom")
    module.Pickler = Pickler
    tensorlift.save([..., noise(3)], path, pickle_module=module, pickle_protocol=4)
    assert_same(torch_load(path), [7, noise(3)])
    assert pickle.PROTO + b"\x04" in path.read_bytes()[:256]


def test_safetensors_takes_strided_and_tied_tensors(tmp_path):
    state, path = views() | sample_state() | large_state(), tmp_path / "model.safetensors"
    state |= {"twin": state["all"], "wide": state["b"].t(), "zeros": torch.zeros(1).expand(3, 2)}
    tensorlift.save(state, path, metadata={"note": 'é "x"'}, host_budget=BUDGET)
    want = {name: state[name].clone() for name in sorted(state)}
    assert_same(read_back(path), want, exact=False)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["note"] == 'é "x"'


def test_safetensors_holds_the_values_of_a_negated_view(tmp_path):
    values, path = torch.tensor([1 + 2j, 3 - 4j]).conj().imag, tmp_path / "model.safetensors"
    tensorlift.save({"w": values}, path)
    assert read_back(path)["w"].tolist() == [-2, 4]


@pytest.mark.parametrize(
    "value",
    [{"w": torch.ones(1)}, 3, torch.eye(2).to_sparse(), torch.empty(2, device="meta")],
    ids=["nested", "number", "sparse", "meta"],
)
def test_safetensors_names_what_it_cannot_hold(tmp_path, value):
    with pytest.raises((tensorlift.Error, TypeError), match="culprit"):
        tensorlift.save({"fine": torch.ones(1), "culprit": value}, tmp_path / "model.safetensors")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("form", "name"), [("torch", "a.pt"), ("safetensors", "a.safetensors")])
def test_a_file_object_that_can_only_write(write, form, name):
    buffer = io.BytesIO()
    sink = types.SimpleNamespace(write=buffer.write, flush=buffer.flush)
    tensorlift.save(large_state(), sink, format=form, host_budget=BUDGET)
    assert_same(read_back(write(buffer.getvalue(), name)), large_state(), exact=False)


def test_an_open_file_is_written_from_its_position(tmp_path):
    path = tmp_path / "bundle"
    with path.open("wb") as file:
        file.write(b"head")
        tensorlift.save(large_state(), file)
        file.write(b"tail")
    data = path.read_bytes()
    assert data[:4] + data[-4:] == b"headtail"
    assert_same(torch_load(io.BytesIO(data[4:-4])), large_state())


def test_an_unknown_format(tmp_path):
    with pytest.raises(tensorlift.ArgumentError, match="safetensors"):
        tensorlift.save({}, tmp_path / "model.pt", format="onnx")


def test_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        tensorlift.save({}, tmp_path / "absent" / "model.pt")


@NAMES
@pytest.mark.parametrize("is_strided", [False, True], ids=["contiguous", "strided"])
def test_host_ram_stays_within_the_budget(tmp_path, name, is_strided):
    values = torch.ones(4096, 3072)
    state = {"w": values.t() if is_strided else values}
    rise = run_forked(lambda: tensorlift.save(state, tmp_path / name, host_budget=4 * MIB))
    assert rise < values.nbytes / 2


@pytest.mark.parametrize("load", [tensorlift.load, torch_load], ids=["our mapping", "torch's"])
def test_saving_over_the_file_that_the_tensors_are_mapped_from(write, load):
    path = write(saved(large_state()))

    def job():
        state = load(str(path), mmap=True)
        tensorlift.save({"first": torch.ones(999)} | state, path)
        assert_same(state, large_state())

    run_forked(job)
    assert_same(torch_load(path), {"first": torch.ones(999)} | large_state())


@needs("links")
def test_a_replaced_file_keeps_its_mode_and_its_links(write, tmp_path):
    path, link = write(OLD), tmp_path / "latest.pt"
    path.chmod(0o640)
    link.symlink_to(path.name)
    tensorlift.save(sample_state(), link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert_same(torch_load(path), sample_state())


def test_a_new_file_has_the_usual_mode(write, tmp_path):
    tensorlift.save({}, tmp_path / "new.pt")
    assert (tmp_path / "new.pt").stat().st_mode == write(OLD).stat().st_mode


@NAMES
def test_a_failed_save_leaves_the_old_file_and_a_retry_works(write, name):
    path, state, descriptors = write(OLD, name), large_state(), open_descriptors()
    with full_disk(), pytest.raises(OSError, match=name):
        tensorlift.save(state, path)
    assert_untouched(path)
    with pytest.raises(KeyboardInterrupt):
        tensorlift.save(state, path, host_budget=BUDGET, progress=interrupt)
    assert_untouched(path)
    assert open_descriptors() == descriptors

    reports = []
    tensorlift.save(state, path, progress=lambda *report: reports.append(report))
    assert_same(read_back(path), state, exact=False)
    assert reports == sorted(reports)
    assert reports[-1] == (sum(values.nbytes for values in state.values()),) * 2


def test_an_object_that_cannot_be_pickled_leaves_the_old_file(write):
    path = write(OLD)
    with pytest.raises(TypeError, match="generator"):
        tensorlift.save([noise(3), (x for x in ())], path)
    assert_untouched(path)


@NAMES
@needs("posix")
def test_a_killed_save_leaves_the_old_file(write, name):
    def die(done, total):
        if done:
            signal.raise_signal(signal.SIGKILL)

    path = write(OLD, name)
    child = multiprocessing.get_context("fork").Process(
        target=tensorlift.save,
        args=(large_state(), path),
        kwargs={"host_budget": BUDGET, "progress": die},
    )
    child.start()
    child.join(HANG_SECONDS)
    assert child.exitcode == -signal.SIGKILL
    if not has("additions"):  # Only Linux has files without a name.
        (left,) = path.parent.glob(".tensorlift-*.tmp")
        left.unlink()
    assert_untouched(path)
