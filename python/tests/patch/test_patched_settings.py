"""What a program has set in torch.serialization holds under the patch."""

import contextlib
import io
import mmap
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import safetensors.torch
import torch
from support.assemble import (
    as_big_endian,
    as_safetensors,
    flipped,
    retagged,
    saved,
    unzipped,
    zipped,
)
from support.common import HANG_SECONDS, sample_state, torch_load
from support.compare import assert_same
from support.models import registered
from support.system import needs
from torch._subclasses import FakeTensorMode

import tensorlift

serialization = torch.serialization


def as_without_the_patch(run):
    want = run()
    with tensorlift.patch():
        assert_same(run(), want)
    return want


def assert_is_ours(write, **options):
    """Only tensorlift checks a checksum."""
    state = sample_state()
    with tensorlift.patch(), pytest.raises(tensorlift.CorruptError, match="--no-verify"):
        torch_load(write(flipped(saved(state), state["head"])), **options)


@needs("posix")
def test_a_shared_mapping_takes_writes_to_the_file(write):
    def run():
        path = str(write(saved(torch.zeros(5000))))
        torch_load(path, mmap=True).fill_(1)
        return torch_load(path).sum().item()

    serialization.set_default_mmap_options(mmap.MAP_SHARED)
    try:
        assert as_without_the_patch(run) == 5000
    finally:
        serialization.set_default_mmap_options(mmap.MAP_PRIVATE)
    assert_is_ours(write)


def test_the_default_endianness_serves_a_file_that_states_none(write):
    records = unzipped(as_big_endian(sample_state()))
    del records["byteorder"]
    serialization.set_default_load_endianness(serialization.LoadEndianness.BIG)
    try:
        got = as_without_the_patch(lambda: torch_load(io.BytesIO(zipped(records))))
        assert_is_ours(write)
    finally:
        serialization.set_default_load_endianness(None)
    assert_same(got, sample_state())


@pytest.mark.skipif(torch.__version__ < "2.7", reason="no load may run inside skip_data")
def test_skip_data_reads_none(write):
    values = torch.arange(1.0, 5000)
    path = write(flipped(saved(values), values))
    with serialization.skip_data():
        as_without_the_patch(lambda: torch_load(path).shape)


@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_a_fake_mode(write, form):
    path = write({"torch": saved, "safetensors": as_safetensors}[form]({"w": torch.ones(5000)}))

    def run():
        with FakeTensorMode(allow_non_fake_inputs=True):
            try:
                load = torch_load if form == "torch" else safetensors.torch.load_file
                return type(load(path)["w"]).__name__
            except (RuntimeError, ValueError) as error:  # Some releases of safetensors cannot.
                return str(error)

    as_without_the_patch(run)


@pytest.mark.parametrize("place", [None, "mine", {"theirs": "mine"}, lambda *_: None], ids=str)
def test_a_registered_deserializer_is_asked(place):
    data = retagged(saved(torch.ones(3)), "theirs")

    def run():
        asked = []
        with registered(deserializer=lambda storage, tag: asked.append(tag) or storage):
            return torch_load(io.BytesIO(data), map_location=place), asked

    assert as_without_the_patch(run)[1]


def test_a_deserializer_that_torch_would_not_reach_changes_nothing(write, monkeypatch):
    late = 99, lambda _storage: None, lambda _storage, _tag: None
    registry = [*serialization._package_registry, late]
    monkeypatch.setattr(serialization, "_package_registry", registry)
    assert_is_ours(write)


def test_a_replaced_default_restore_location(monkeypatch):
    data = retagged(saved(torch.ones(3)), "cuda:9")
    monkeypatch.setattr(serialization, "default_restore_location", lambda storage, _tag: storage)
    as_without_the_patch(lambda: torch_load(io.BytesIO(data)))


@pytest.mark.parametrize("is_enabled", [False, True])
def test_sparse_indices_are_checked_when_torch_checks_them(is_enabled):
    data = saved(torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False))

    def is_loaded():
        checks = torch.sparse.check_sparse_tensor_invariants(is_enabled)
        with checks, contextlib.suppress(RuntimeError):
            return torch_load(io.BytesIO(data)).is_sparse
        return False

    assert not (as_without_the_patch(is_loaded) and is_enabled)


class Edited(torch.nn.Module):
    edition = "second"


@pytest.mark.parametrize("edition", [b"second", b"former"])
@pytest.mark.parametrize("dumps_patches", [False, True])
def test_the_warning_for_a_changed_class(tmp_path, monkeypatch, edition, dumps_patches):
    data = saved(Edited(), legacy=True).replace(b'"second"', b'"%s"' % edition)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Edited, "dump_patches", dumps_patches)

    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch_load(io.BytesIO(data))
        files = [(path.name, path.read_text(), path.unlink()) for path in tmp_path.iterdir()]
        return sum(each.category is serialization.SourceChangeWarning for each in caught), files

    assert as_without_the_patch(run)[0] == (edition == b"former")


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch blocks no modules")
def test_a_blocked_module_cannot_be_allowed(allow):
    allow(os.getpid)
    for context in (contextlib.nullcontext, tensorlift.patch):
        with context(), pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
            torch.load(io.BytesIO(saved(os.getpid)), weights_only=True)


def test_without_verification_an_edited_record_loads(write):
    state = sample_state()
    path = write(flipped(saved(state), state["head"]))
    want = torch_load(path)
    with tensorlift.patch(verify=False):
        assert_same(torch_load(path), want)
        assert_same(safetensors.safe_open(path, "pt").get_tensor("head"), want["head"])
    script = write(b"import sys, torch; torch.load(sys.argv[1])", "program.py")
    command = [sys.executable, "-m", "tensorlift", "--no-verify", script, path]
    subprocess.run(command, check=True, timeout=HANG_SECONDS)
