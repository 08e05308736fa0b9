"""Checkpoints made and compared with NumPy alone.

The tests of this folder run on every system, under Wine and qemu too.
"""

import io
import json
import os
import pickle
import struct
import subprocess
import zipfile

import numpy

import tensorlift

_STORAGES = {"float32": "Float", "float16": "Half", "int64": "Long", "uint8": "Byte"}
_CODES = {"float32": "F32", "float16": "F16", "int64": "I64", "uint8": "U8"}


def sample():
    """With a tensor that is several times the smallest host budget."""
    random = numpy.random.default_rng(0)
    return {
        "empty": numpy.zeros(0, "float32"),
        "half": random.random((3, 5)).astype("float16"),
        "large": random.random((521, 509), "float32"),
        "step": numpy.array(1 << 40, "int64"),
        # What a file in text mode would change, or take for its end.
        "text": numpy.frombuffer(b"\r\n\n\x1a\r", "uint8"),
    }


def _operand(value):
    return pickle.dumps(value, 2)[2:-1]


def _pickled(state, *view):
    """As torch pickles a dict of tensors. Each storage has its tensor's name as its key."""
    parts = [pickle.PROTO, b"\2", pickle.EMPTY_DICT]
    for name, array in state.items():
        kind = f"ctorch\n{_STORAGES[array.dtype.name]}Storage\n".encode()
        strides = tuple(stride // array.itemsize for stride in array.strides)
        parts += [_operand(name), b"ctorch._utils\n_rebuild_tensor_v2\n", pickle.MARK]
        parts += [pickle.MARK, _operand("storage"), kind]
        parts += [*map(_operand, (name, "cpu", array.size, *view)), pickle.TUPLE, pickle.BINPERSID]
        parts += [*map(_operand, (0, array.shape, strides, False, {}))]
        parts += [pickle.TUPLE, pickle.REDUCE, pickle.SETITEM]
    return b"".join([*parts, pickle.STOP])


def as_zip(state, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", _pickled(state))
        for name, array in state.items():
            archive.writestr(f"archive/data/{name}", array.tobytes())
        archive.writestr("archive/version", "3\n")
    return buffer.getvalue()


def as_legacy(state):
    header = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})
    parts = [pickle.dumps(value, 2) for value in header]
    parts += [_pickled(state, None), pickle.dumps(list(state), 2)]
    parts += [struct.pack("<q", array.size) + array.tobytes() for array in state.values()]
    return b"".join(parts)


def as_safetensors(state):
    """The safetensors package needs a DLL that Wine 8 lacks."""
    header, data = {}, b""
    for name, array in state.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": span,
        }
        data += array.tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


WRITERS = {
    "zip": as_zip,
    "deflated": lambda state: as_zip(state, zipfile.ZIP_DEFLATED),
    "legacy": as_legacy,
    "safetensors": as_safetensors,
}


def written(path, data=None):
    path.write_bytes(as_zip(sample()) if data is None else data)
    return path


def read(source, **options):
    with tensorlift.safe_open(source, "numpy", **options) as file:
        return file.get_tensors()


def assert_is_sample(got):
    want = sample()
    assert sorted(got) == sorted(want)
    for name, array in want.items():
        numpy.testing.assert_array_equal(got[name], array, name, strict=True)


def output_of(*command):
    """Runs a program of this Python's platform, which must succeed."""
    emulator = os.environ.get("TENSORLIFT_TEST_EMULATOR")
    command = [emulator, *command] if emulator else command
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout
