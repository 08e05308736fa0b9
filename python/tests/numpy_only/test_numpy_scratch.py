"""The temporary files under `offload` and `save`, whose own tests need torch."""

import os

import numpy
import pytest
from without_torch import assert_is_sample, read, sample, written

from tensorlift import _native
from tensorlift._base import scratch
from tensorlift._base.platform import system
from tensorlift._base.progress import ProgressMeter
from tensorlift._base.settings import make_settings
from tensorlift._checkpoint.numpy_reader import NumpyReader

BUDGET = 256 << 10


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


def copies(state, offsets):
    return [
        _native.CopyOut(name, _native.cpu_device(), array.ctypes.data, array.nbytes, offset, array)
        for (name, array), offset in zip(state.items(), offsets, strict=True)
    ]


def described(state):
    return [
        _native.ArraySpec(name, _native.dtypes()[array.dtype.name], array.shape)
        for name, array in state.items()
    ]


def test_a_mapping_outlives_its_file_and_leaves_nothing(folder):
    with scratch.mapped_scratch(1 << 20) as memory:
        assert memory[:] == bytes(1 << 20)
        memory[-3:] = b"end"
        assert memory[-4:] == b"\0end"
    assert os.listdir(folder) == []


def test_lasting_scratch_starts_as_zeros_and_leaves_nothing(folder):
    before, memory = _native.scratch_count(), memoryview(scratch.reserved_scratch(1 << 20).memory())
    assert memory == bytes(1 << 20)
    memory[-3:] = b"end"
    assert memory[-4:] == b"\0end"
    assert _native.scratch_count() == before + 1
    del memory
    assert (_native.scratch_count(), os.listdir(folder)) == (before, [])


def test_a_missing_folder_is_named(folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(folder / "nowhere"))
    with pytest.raises(FileNotFoundError, match="nowhere"):
        scratch.mapped_scratch(1)


def test_what_the_core_writes_shows_in_the_mapping_and_is_read_back(folder):
    state = sample()
    *offsets, total = scratch.lay_end_to_end(array.nbytes for array in state.values())
    with scratch.temporary_file() as file, scratch.map_file(file, total) as memory:
        descriptor = system.native_descriptor(file)
        output = _native.write_descriptor(descriptor, "scratch")
        _native.copy_out(copies(state, offsets), output, BUDGET, ProgressMeter())
        for array, offset in zip(state.values(), offsets, strict=True):
            assert memory[offset : offset + array.nbytes] == array.tobytes()

        arrays = [
            _native.HostArray(spec, 0, at)
            for spec, at in zip(described(state), offsets, strict=True)
        ]
        source = _native.open_arrays(arrays, descriptor, "scratch")
        got = NumpyReader(source, make_settings(BUDGET, True)).read(list(state), ProgressMeter())
        assert_is_sample(dict(zip(state, got, strict=True)))
        del output, source
    assert os.listdir(folder) == []


def test_a_file_is_replaced_only_by_a_whole_one(folder):
    path, state = written(folder / "模型.safetensors"), {"w": numpy.arange(100_000.0)}

    def save(progress):
        output = _native.replace_file(str(path))
        output.write_safetensors(described(state), {}, copies(state, [0]), BUDGET, progress)

    def interrupt(_done_bytes):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(interrupt)
    assert_is_sample(read(path))
    save(ProgressMeter())
    numpy.testing.assert_array_equal(read(path)["w"], state["w"])
    assert os.listdir(folder) == [path.name]
