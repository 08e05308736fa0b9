"""A file that cannot be loaded gets one error that says what is wrong with it."""

import gzip
import pickle
import re
import struct
import zipfile

import numpy as np
import pytest
import torch
from support.assemble import (
    WRITERS,
    as_big_endian,
    as_safetensors,
    deflated,
    entry,
    flipped,
    legacy_file,
    persistent,
    raw,
    safetensors_file,
    saved,
    storage,
    tar_file,
    tensor,
    unzipped,
    zip_file,
    zipped,
)
from support.common import (
    KIB,
    diagnosis,
    large_state,
    noise,
    open_descriptors,
    run_cli,
    sample_state,
)
from support.compare import assert_same

import tensorlift
from tensorlift import CorruptError, UnsupportedError

STATE = {"first": noise(50, seed=1), "victim": noise(5000, seed=2), "last": noise(50, seed=3)}
GOOD = saved(STATE)
RECORDS = unzipped(GOOD)
FOUR = [torch.ones(4)]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 548105171\n" % 0


def victim(shape, strides=(1,), offset=0, count=4):
    return zip_file({"victim": tensor(storage("0", count), shape, strides, offset)}, FOUR)


def overlapping_records():
    """The directory says that the two small records begin at the same place."""
    data = bytearray(zipped(RECORDS))
    first, last = (data.rindex(name) - 4 for name in (b"archive/data/0", b"archive/data/2"))
    data[last : last + 4] = data[first : first + 4]
    return bytes(data)


# A file, its error, and what the message must say, as patterns.
CASES = {
    "empty": (b"", CorruptError, ["empty"]),
    "LFS pointer": (LFS_POINTER, CorruptError, ["git lfs pull", "548105171"]),
    "LFS pointer, CRLF": (LFS_POINTER.replace(b"\n", b"\r\n"), CorruptError, ["548105171"]),
    "web page": (b"\n\n<!DOCTYPE html><html>404</html>", CorruptError, ["web page", "download"]),
    "bare web page": (b"<HTML><HEAD><TITLE>Sign in</TITLE>", CorruptError, ["web page"]),
    "gzip": (gzip.compress(GOOD), UnsupportedError, ["gzip"]),
    "plain pickle": (pickle.dumps({"a": 1}), UnsupportedError, ["plain pickle"]),
    "pickled tensors": (pickle.dumps(STATE, 2), UnsupportedError, ["plain pickle"]),
    "text pickle": (pickle.dumps({"a": 1}, 0), UnsupportedError, ["plain pickle"]),
    "zip around a checkpoint": (
        zipped({"inner.pth": GOOD}, "", zipfile.ZIP_DEFLATED),
        UnsupportedError,
        ["unzip", r"inner\.pth"],
    ),
    "stored zip around one": (zipped({"inner.pth": GOOD}), UnsupportedError, [r"inner\.pth"]),
    "another zip": (zipped({"a.txt": b"a"}), CorruptError, ["not a checkpoint"]),
    "other bytes": (raw(noise(100)), CorruptError, ["not a"]),
    "unfinished download": (GOOD[:9000].ljust(len(GOOD), b"\0"), CorruptError, ["incomplete"]),
    "cut in the data": (GOOD[:9000], CorruptError, ["truncated", "9000", "data/0"]),
    "missing record": (
        zipped({name: data for name, data in RECORDS.items() if name != "data/1"}),
        CorruptError,
        ["victim", "data/1", "missing"],
    ),
    "short record": (
        zipped({**RECORDS, "data/1": bytes(12)}),
        CorruptError,
        ["victim", r"\b12\b", "20000"],
    ),
    "long record": (zipped({**RECORDS, "data/1": bytes(20004)}), CorruptError, ["victim", "20004"]),
    "overlapping records": (overlapping_records(), CorruptError, ["overlap"]),
    "newer version": (zipped({**RECORDS, "version": b"99"}), UnsupportedError, ["version", "99"]),
    "damaged data": (flipped(GOOD, STATE["victim"]), CorruptError, ["victim", "checksum"]),
    "damaged pickle": (GOOD.replace(b"victim", b"victor"), CorruptError, ["checksum"]),
    "shape past the storage": (victim((5,)), CorruptError, ["storage"]),
    "offset past the storage": (victim((2,), offset=3), CorruptError, ["storage"]),
    "stride past the storage": (victim((2,), (4,)), CorruptError, ["storage"]),
    "stride that wraps": (victim((5,), (1 << 62,)), CorruptError, ["overflow|large|storage"]),
    "negative stride": (victim((2,), (-1,), 1), CorruptError, [r"strides \[-1\]"]),
    "negative size": (victim((-1,)), CorruptError, [r"shape \[-1\]"]),
    "negative offset": (victim((1,), offset=-1), CorruptError, ["negative"]),
    "too few strides": (victim((2, 2)), CorruptError, ["strides"]),
    "count that wraps": (victim((4,), count=(1 << 62) + 4), CorruptError, ["overflow|large"]),
    "legacy count": (
        legacy_file(tensor(storage("0", 3, None), (3,)), FOUR),
        CorruptError,
        ["size|elements"],
    ),
    "legacy view past its root": (
        legacy_file(tensor(storage("0", 4, ("v", 2, 3)), (1,)), FOUR),
        CorruptError,
        ["storage"],
    ),
    "legacy storage without data": (
        legacy_file(tensor(storage("0", 4, None), (4,))),
        CorruptError,
        ["missing"],
    ),
    "tar without the tensor": (tar_file(persistent("7"), {}, {}), CorruptError, ["missing"]),
    "overlapping offsets": (
        safetensors_file({"a": entry([2], 0, 8), "victim": entry([2], 4, 12)}, bytes(12)),
        CorruptError,
        ["victim", "overlap"],
    ),
    "gap between offsets": (
        safetensors_file({"victim": entry([1], 4, 8)}, bytes(8)),
        CorruptError,
        ["victim", "offsets"],
    ),
    "shape against offsets": (
        safetensors_file({"victim": entry([3], 0, 8)}, bytes(8)),
        CorruptError,
        ["victim", "shape"],
    ),
    "shape that wraps": (
        safetensors_file({"victim": entry([1 << 32, 1 << 32], 0, 0)}),
        CorruptError,
        ["victim"],
    ),
    "bytes after the tensors": (as_safetensors(STATE) + b"x", CorruptError, ["offsets"]),
    "name used twice": (
        as_safetensors(STATE).replace(b'"first"', b'"last" '),
        CorruptError,
        ["last", "twice"],
    ),
    "unknown dtype": (
        safetensors_file({"victim": entry([1], 0, 4, "F33")}, bytes(4)),
        UnsupportedError,
        ["victim", "f33"],
    ),
    "broken JSON": (struct.pack("<Q", 24) + b"{" * 24, CorruptError, ["json"]),
}


@pytest.mark.parametrize("weights_only", [None, False], ids=["safe", "unsafe"])
@pytest.mark.parametrize("case", CASES)
def test_the_message_names_the_cause(write, case, weights_only):
    data, kind, patterns = CASES[case]
    path, descriptors = write(data), open_descriptors()
    message = diagnosis(path, kind, weights_only=weights_only)
    assert [pattern for pattern in patterns if not re.search(pattern, message)] == [], message
    assert open_descriptors() == descriptors


@pytest.mark.parametrize("case", CASES)
def test_the_cli_says_the_same(write, case):
    data, kind, _ = CASES[case]
    path = write(data)
    with pytest.raises(kind) as caught:
        tensorlift.load(path)
    output, errors = run_cli("load", path, status=1)
    assert output == ""
    assert len(errors.splitlines()) == 1
    assert str(caught.value) in errors


@pytest.mark.parametrize("form", WRITERS)
def test_a_truncated_file_gives_the_bytes_present(write, form):
    assert re.search(r"truncated.*\b10001\b", diagnosis(write(WRITERS[form](STATE)[:10001])))


def test_a_file_object_is_named_in_its_errors(write):
    path = write(GOOD[:100])
    with path.open("rb") as file, pytest.raises(CorruptError, match=r"model\.pt"):
        tensorlift.load(file)


@pytest.mark.parametrize("position", [0, 300 * KIB, -1])
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
def test_a_checksum_covers_every_piece_of_a_large_tensor(write, position, dtype):
    state = large_state()
    data, values = bytearray(saved(state)), raw(state["b"])
    data[data.index(values) + position % len(values)] ^= 0x80
    assert re.search(r'"b".*checksum', diagnosis(write(data), dtype=dtype, host_budget=256 * KIB))


def test_checksums_of_deflated_and_big_endian_records(write):
    data = bytearray(deflated(GOOD))
    data[len(data) // 2] ^= 1
    assert "victim" in diagnosis(write(data))
    data = bytearray(as_big_endian(STATE))
    data[len(data) // 2] ^= 1
    assert re.search("victim.*checksum", diagnosis(write(data)))


def test_verify_false_loads_the_bytes_as_they_are(write):
    got = tensorlift.load(write(flipped(GOOD, STATE["victim"])), verify=False)
    assert raw(got["victim"]) == flipped(raw(STATE["victim"]), STATE["victim"])


def test_a_file_saved_without_checksums(write):
    data = bytearray(saved(sample_state()))
    for header in re.finditer(b"PK\1\2", bytes(data)):
        data[header.start() + 16 : header.start() + 20] = bytes(4)
    assert_same(tensorlift.load(write(data)), sample_state())


def test_onnx_and_npz_are_named(write, tmp_path):
    model = b"\x08\x08\x12\x07pytorch\x1a\x052.4.1:\x00B\x02\x10\x11"
    assert "onnx model" in diagnosis(write(model), tensorlift.UnsupportedError)
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "arrays.npz", w=np.ones(3))
        assert "numpy.load" in diagnosis(tmp_path / "arrays.npz", tensorlift.UnsupportedError)
