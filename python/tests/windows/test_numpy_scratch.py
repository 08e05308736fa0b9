"""The temporary files under `offload` and `save`, whose own tests need torch."""

import os

import numpy
import pytest
from without_torch import assert_is_sample, read, sample, written

from tensorlift import _native, _scratch
from tensorlift._numpy_reader import NumpyReader
from tensorlift._platform import system
from tensorlift._progress import Meter
from tensorlift._settings import make_settings

BUDGET = 256 << 10
DTYPES = [name for name, *_ in _native.DTYPES]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


def flows(state, offsets):
    return [
        (name, _native.cpu_device(), array.ctypes.data, array.nbytes, offset)
        for (name, array), offset in zip(state.items(), offsets, strict=True)
    ]


def described(state):
    return [(name, DTYPES.index(array.dtype.name), array.shape) for name, array in state.items()]


def test_a_mapping_outlives_its_file_and_leaves_nothing(folder):
    with _scratch.mapped_scratch(1 << 20) as memory:
        assert memory[:] == bytes(1 << 20)
        memory[-3:] = b"end"
        assert memory[-4:] == b"\0end"
    assert os.listdir(folder) == []


def test_a_missing_folder_is_named(folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(folder / "nowhere"))
    with pytest.raises(FileNotFoundError, match="nowhere"):
        _scratch.mapped_scratch(1)


def test_what_the_core_writes_shows_in_the_mapping_and_is_read_back(folder):
    state = sample()
    *offsets, total = _scratch.lay_end_to_end(array.nbytes for array in state.values())
    with _scratch.temporary_file() as file, _scratch.map_file(file, total) as memory:
        descriptor = system.native_descriptor(file)
        output = _native.write_descriptor(descriptor, "scratch")
        _native.drain(flows(state, offsets), output, BUDGET, Meter())
        for array, offset in zip(state.values(), offsets, strict=True):
            assert memory[offset : offset + array.nbytes] == array.tobytes()

        arrays = [(*facts, True, at) for facts, at in zip(described(state), offsets, strict=True)]
        source = _native.open_arrays(arrays, descriptor, "scratch")
        got = NumpyReader(source, make_settings(BUDGET, True)).read(list(state), Meter())
        assert_is_sample(dict(zip(state, got, strict=True)))
        del output, source
    assert os.listdir(folder) == []


def test_a_file_is_replaced_only_by_a_whole_one(folder):
    path, state = written(folder / "模型.safetensors"), {"w": numpy.arange(100_000.0)}

    def save(progress):
        output = _native.replace_file(str(path))
        output.write_safetensors(described(state), {}, flows(state, [0]), BUDGET, progress)

    def interrupt(_done_bytes):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(interrupt)
    assert_is_sample(read(path))
    save(Meter())
    numpy.testing.assert_array_equal(read(path)["w"], state["w"])
    assert os.listdir(folder) == [path.name]
