"""safe_open without torch: formats, parts, threads and errors."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from numpy.testing import assert_array_equal
from without_torch import WRITERS, as_zip, assert_is_sample, output_of, read, sample, written

import tensorlift


@pytest.mark.parametrize("host_budget", [None, "256KiB"])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_format(tmp_path, kind, host_budget):
    path = written(tmp_path / "model.pt", WRITERS[kind](sample()))
    assert_is_sample(read(path, host_budget=host_budget))


def test_shards_with_names_outside_ascii(tmp_path):
    folder = tmp_path / "模型"
    folder.mkdir()
    for name, array in sample().items():
        written(folder / f"{name}-é.bin", as_zip({name: array}))
    index = {"weight_map": {name: f"{name}-é.bin" for name in sample()}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_is_sample(read(folder))


@pytest.mark.parametrize("index", [7, numpy.s_[500:], numpy.s_[3:400:5, -2]], ids=str)
def test_a_slice(tmp_path, index):
    with tensorlift.safe_open(written(tmp_path / "model.pt"), "numpy") as file:
        assert_array_equal(file.get_slice("large")[index], sample()["large"][index], strict=True)


def test_a_cast(tmp_path):
    got = read(written(tmp_path / "model.pt"), dtype="float16")
    assert_array_equal(got["large"], sample()["large"].astype("float16"), strict=True)
    assert_array_equal(got["step"], sample()["step"], strict=True)


def test_dlpack(tmp_path):
    with tensorlift.safe_open(written(tmp_path / "model.pt"), "dlpack") as file:
        got = {name: numpy.from_dlpack(array) for name, array in file.tensors()}
    assert_is_sample(got)


def test_threads_share_a_file(tmp_path):
    path = written(tmp_path / "model.pt")
    with tensorlift.safe_open(path, "numpy") as file, ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: file.get_tensors(), range(8)):
            assert_is_sample(got)


def test_a_changed_bit_is_found(tmp_path):
    data = bytearray(as_zip(sample()))
    data[len(data) // 2] ^= 1
    with pytest.raises(tensorlift.CorruptError, match=r"(?i)model\.pt.*(crc|checksum)"):
        read(written(tmp_path / "model.pt", data))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_file_is_found(tmp_path, kind):
    with pytest.raises(tensorlift.CorruptError, match="truncated"):
        read(written(tmp_path / "model.pt", WRITERS[kind](sample())[:-5000]))


def test_a_process_needs_no_torch_and_ends_with_a_file_open(tmp_path):
    program = """
import sys, tensorlift
file = tensorlift.safe_open(sys.argv[1], "numpy", host_budget="256KiB")
print(file.get_tensors()["step"], "torch" in sys.modules)
"""
    path = written(tmp_path / "model.pt")
    assert output_of(sys.executable, "-c", program, path) == f"{1 << 40} False\n"


def test_a_process_ends_cleanly_while_daemon_threads_read(tmp_path):
    program = """
import sys, threading, time, tensorlift
def repeat():
    while True:
        list(tensorlift.safe_open(sys.argv[1], "numpy").tensors())
for _ in range(6):
    threading.Thread(target=repeat, daemon=True).start()
time.sleep(0.5)
"""
    state = {str(at): numpy.zeros(8 << 20, "uint8") for at in range(12)}
    path = written(tmp_path / "model.pt", as_zip(state))
    for _ in range(3):
        assert output_of(sys.executable, "-c", program, path) == ""


def test_without_torch_the_package_has_help_and_says_what_needs_it(tmp_path):
    program = """
import pydoc, sys
sys.modules["torch"] = None
import tensorlift
assert "safe_open" in pydoc.render_doc(tensorlift)
for use in (lambda: tensorlift.load, lambda: tensorlift.safe_open(sys.argv[1])):
    try:
        use()
    except ModuleNotFoundError as error:
        print(error.name, "tensorlift[torch]" in str(error))
"""
    path = written(tmp_path / "model.pt")
    assert output_of(sys.executable, "-c", program, path) == "torch True\n" * 2
