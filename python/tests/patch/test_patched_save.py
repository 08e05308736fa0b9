"""The patched torch.save leaves what torch's own leaves, wherever that works."""

import contextlib
import errno
import io
import os
import subprocess
import tempfile
import zipfile

import pytest
import torch
from support.assemble import saved, unzipped
from support.common import MIB, large_state, noise, run_forked, sample_state, torch_load
from support.compare import assert_same
from support.large import HostGauge
from support.models import registered
from support.saving import OLD
from support.system import needs, require

import tensorlift

LONG = OLD * 1000
BOTH = pytest.mark.parametrize("context", [contextlib.nullcontext, tensorlift.patch])


def assert_is_sample(data):
    assert OLD not in data
    assert_same(torch_load(io.BytesIO(data)), sample_state())


@BOTH
@needs("posix")
def test_open_handles_and_hard_links_see_the_result(tmp_path, context):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        os.pwrite(file.fileno(), LONG, 0)
        os.link(file.name, tmp_path / "twin")
        with context():
            torch.save(sample_state(), file.name)
        assert_is_sample(file.read())
    assert_is_sample((tmp_path / "twin").read_bytes())


@pytest.mark.parametrize("spelling", ["/proc/self/fd/{}", "/dev/fd/{}", "link"])
@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("saver", ["torch", "patch", "tensorlift"])
@needs("linux")
def test_a_path_that_names_a_descriptor(write, tmp_path, spelling, is_deleted, saver):
    with write(LONG).open("r+b") as file:
        if is_deleted:
            os.unlink(file.name)
        (tmp_path / "link").symlink_to(f"/dev/fd/{file.fileno()}")
        names = sorted(os.listdir(tmp_path))
        with tensorlift.patch() if saver == "patch" else contextlib.nullcontext():
            save = tensorlift.save if saver == "tensorlift" else torch.save
            save(sample_state(), tmp_path / spelling.format(file.fileno()))
        assert_is_sample(file.read())
    assert sorted(os.listdir(tmp_path)) == names


def test_a_failed_save_leaves_a_descriptors_file(write):
    with write(OLD).open("rb") as file:
        with pytest.raises(TypeError, match="generator"):
            tensorlift.save((x for x in ()), f"/dev/fd/{file.fileno()}")
        assert file.read() == OLD


@needs("posix")
def test_a_pipe(tmp_path):
    with (
        (tmp_path / "piped").open("wb") as piped,
        subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=piped) as cat,
        tensorlift.patch(),
    ):
        torch.save(sample_state(), f"/dev/fd/{cat.stdin.fileno()}")
    assert_is_sample((tmp_path / "piped").read_bytes())


@BOTH
def test_a_folder_that_takes_no_new_file(write, tmp_path, context):
    write(LONG).chmod(0o666)

    def job():
        os.chdir(tmp_path)
        with context():
            torch.save(sample_state(), io.BytesIO())  # Imports, while it still may.
            if os.getuid() == 0:
                os.setuid(65534)
            torch.save(sample_state(), "model.pt")

    tmp_path.chmod(0o555)
    run_forked(job)
    tmp_path.chmod(0o755)
    assert_is_sample((tmp_path / "model.pt").read_bytes())


def test_a_file_system_that_takes_writes_only_in_order(tmp_path, monkeypatch):
    def refuse(descriptor, _name):
        os.write(descriptor, LONG)
        raise OSError(errno.EINVAL, "out of order")

    monkeypatch.setattr(tensorlift._native, "write_descriptor", refuse)
    with tensorlift.patch():
        torch.save(sample_state(), tmp_path / "model.pt")
    assert_is_sample((tmp_path / "model.pt").read_bytes())


@pytest.mark.parametrize("options", [{}, {"_disable_byteorder_record": True}])
def test_a_file_object_gets_torchs_bytes_and_needs_no_temporary_file(monkeypatch, options):
    def run():
        file = io.BytesIO(LONG)
        file.seek(5)
        torch.save(sample_state(), file, **options)
        return file.tell(), file.getvalue()

    want = run()
    monkeypatch.setenv("TMPDIR", "/absent")
    with tensorlift.patch():
        assert run() == want


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("load", [tensorlift.load, torch_load], ids=["our mapping", "torch's"])
def test_saving_over_the_file_that_the_tensors_are_mapped_from(write, load, legacy):
    if load is torch_load:
        require("additions")
    path, first = write(saved(large_state())), {"first": torch.ones(999)}
    path.chmod(0o664)

    def job():
        with path.open("r+b"):  # So no lease protects the mapping.
            state = load(str(path), mmap=True)
        with tensorlift.patch():
            torch.save(first | state, path, _use_new_zipfile_serialization=not legacy)
        assert_same(state, large_state())

    run_forked(job)
    assert_same(torch_load(path), first | large_state())
    assert path.stat().st_mode & 0o777 == 0o664


@pytest.mark.parametrize("save", [torch.save, tensorlift.save], ids=["patch", "tensorlift"])
@needs("additions")
def test_a_mapped_file_that_cannot_be_replaced_is_left_alone(write, save):
    path = write(saved(large_state()))

    def job():
        state = torch_load(str(path), mmap=True)
        refused = pytest.raises(tensorlift.UnsupportedError, match="mapped")
        with path.open("rb") as file, tensorlift.patch(), refused:
            save(state, f"/dev/fd/{file.fileno()}")
        assert_same(state, large_state())

    run_forked(job)


def layout(path):
    with zipfile.ZipFile(path) as archive:
        return [(each.filename, each.CRC, each.header_offset) for each in archive.infolist()]


@pytest.mark.parametrize(
    ("option", "value"), [("compute_crc32", False), ("storage_alignment", 4096)]
)
def test_the_options_of_the_archive(tmp_path, option, value):
    config = pytest.importorskip("torch.utils.serialization.config")
    with config.patch({f"save.{option}": value}):
        torch.save(sample_state(), path := tmp_path / "model.pt")
        want = layout(path)
        with tensorlift.patch():
            torch.save(sample_state(), path)
    assert layout(path) == want


def test_a_registered_tagger_names_the_location(tmp_path):
    with registered(tagger=lambda _storage: "elsewhere"):
        want = unzipped(saved(sample_state()))["data.pkl"]
        with tensorlift.patch():
            torch.save(sample_state(), path := tmp_path / "model.pt")
    assert unzipped(path.read_bytes())["data.pkl"] == want


def test_a_device_is_saved_to_a_file_object_within_the_budget(tmp_path, device):
    values = noise(12 * MIB)
    state = {"large": values.to(device), "small": values[:5].to(device)}
    path = tmp_path / "model.pt"
    with tensorlift.patch(host_budget=4 * MIB), path.open("wb") as file, HostGauge() as gauge:
        torch.save(state, file)
    assert gauge.rise_bytes < values.nbytes / 2
    got = torch_load(path, map_location="cpu")
    assert_same(got, {"large": values, "small": values[:5].clone()}, exact=False)
