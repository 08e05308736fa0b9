"""GGUF, against the `gguf` package."""

import struct

import numpy as np
import pytest
import torch
from support.common import MIB, cli_json, diagnosis, read_bytes, run_cli
from support.compare import assert_same
from support.gguf_files import (
    BLOCK_TYPES,
    Type,
    assert_same_bits,
    blocks,
    dequantised,
    gguf,
    write_gguf,
)

import tensorlift

EVERY_TYPE = pytest.mark.parametrize("name", [*BLOCK_TYPES, "F32", "F16", "BF16"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@EVERY_TYPE
def test_random_blocks_equal_the_package(path, name):
    write_gguf(path, {"w": blocks(name, 3, 131, 1024), "row": blocks(name, 256, seed=1)})
    want = dequantised(path)
    for dtype in (None, torch.bfloat16, torch.float16, torch.float64):
        got = tensorlift.load(path, dtype=dtype, host_budget=MIB)
        assert list(got) == ["w", "row"]
        for key, values in want.items():
            assert_same_bits(got[key], values.to(dtype or torch.float32))


@EVERY_TYPE
def test_slices(path, name):
    want = dequantised(write_gguf(path, {"w": blocks(name, 40, 512)}))["w"]
    with tensorlift.safe_open(path) as file:
        rows = slice(3, 9), -1, slice(None, None, 7), slice(0)
        for index in (*rows, np.s_[:, 17:301], np.s_[2, 255:257]):
            assert_same_bits(file.get_slice("w")[index], want[index])


def test_a_slice_of_rows_reads_only_their_blocks(path):
    write_gguf(path, {"w": blocks("Q4_K", 8192, 1024)})
    with tensorlift.safe_open(path) as file:
        file.get_slice("w")[:1]
        before = read_bytes()
        file.get_slice("w")[4000:4100]
        assert 0 <= read_bytes() - before - 100 * 4 * 144 < 4096


@pytest.mark.parametrize("stored", [each for each in Type if each.name != "Q8_1"], ids=str)
def test_packed_gives_the_bytes_and_their_type(path, stored):
    data, _ = blocks(stored.name, 3, 512)
    write_gguf(path, {"w": (data, stored)})
    got = tensorlift.load(path, packed=True)["w"]
    assert np.array_equal(got.view(torch.uint8).numpy(), data)
    assert (got.dtype == torch.uint8) == (gguf.GGML_QUANT_SIZES[stored][0] > 1)
    with tensorlift.safe_open(path, "numpy", packed=True) as file:
        assert file.get_stored_type("w") == stored.name


@pytest.mark.parametrize("name", ["IQ2_XXS", "TQ1_0", "NVFP4"])
def test_another_type_is_refused_by_name(path, name):
    write_gguf(path, {"odd": blocks(name, 2, 256)})
    message = diagnosis(path, tensorlift.UnsupportedError)
    assert all(word in message for word in (name.lower(), '"odd"', "packed=true"))


def test_integers_and_float64_stay_as_they_are(path):
    arrays = {
        stored: np.arange(6, dtype=stored).reshape(2, 3)
        for stored in ("i1", "i2", "i4", "i8", "f8")
    }
    got = tensorlift.load(write_gguf(path, arrays))
    assert_same(got, {name: torch.tensor(each) for name, each in arrays.items()})


def add_keys(writer):
    writer.add_uint8("byte", 200)
    writer.add_int64("long", -(2**63))
    writer.add_uint64("large", 2**64 - 1)
    writer.add_float32("tenth", 0.1)
    writer.add_float64("whole", 2.0)
    writer.add_float32("endless", float("inf"))
    writer.add_bool("flag", True)
    writer.add_string("digits", "12")
    writer.add_array("tokens", ["a", '"\\', "\n\x00", "\u20ac\U0001f600"])
    writer.add_array("scores", [0.5, -1.25])


@pytest.mark.parametrize("order", list(gguf.GGUFEndian), ids=str)
def test_metadata_and_plain_types_in_either_byte_order(path, order):
    values = np.arange(6).reshape(2, 3)
    tensors = {stored: values.astype(stored) for stored in ("f4", "f2")}
    write_gguf(path, tensors, add_keys, endianess=order)
    fields = gguf.GGUFReader(path).fields.items()
    want = {key: field.contents() for key, field in fields if not key.startswith("GGUF.")}
    with tensorlift.safe_open(path) as file:
        assert_same(sorted(file.metadata().items()), sorted(want.items()))
        for name in tensors:
            assert_same(file.get_tensor(name), torch.tensor(values).float())


def test_a_token_that_is_not_utf8(path):
    write_gguf(path, {}, lambda writer: writer.add_array("tokens", ["@@@@"]))
    path.write_bytes(path.read_bytes().replace(b"@@@@", b"a\xff\xfeb"))
    (token,) = tensorlift.safe_open(path).metadata()["tokens"]
    assert (token[0], token[-1]) == ("a", "b")
    assert "tokens" in cli_json("inspect", path)["metadata"]


def test_a_chosen_alignment(path):
    tensors = {"a": blocks("Q8_0", 1, 32), "b": blocks("Q4_0", 3, 32)}
    write_gguf(path, tensors, lambda writer: writer.add_custom_alignment(512))
    assert_same_bits(tensorlift.load(path)["b"], dequantised(path)["b"])


def test_comfyui_s_true_shapes(path):
    def note(writer):
        writer.add_array("comfy.gguf.orig_shape.w", [16, 8, 2, 2])

    write_gguf(path, {"w": blocks("Q4_K", 2, 256)}, note)
    assert_same_bits(tensorlift.load(path)["w"], dequantised(path)["w"].view(16, 8, 2, 2))


@pytest.fixture
def parts(path):
    tensors = {f"w{i}": blocks("Q5_K", 2, 256, seed=i) for i in range(5)}
    write_gguf(path, tensors, add_keys, split_max_tensors=2)
    return sorted(path.parent.iterdir())


def test_split_files_open_through_any_of_them_or_their_folder(parts):
    want = dequantised(*parts)
    for source in (*parts, parts[0].parent):
        with tensorlift.safe_open(source) as file:
            assert (file.keys(), file.metadata()["byte"]) == (list(want), 200)
            for name, values in want.items():
                assert_same_bits(file.get_tensor(name), values)


def test_a_missing_or_foreign_split_file_is_named(parts):
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(tensorlift.CorruptError, match=r"00002-of-00003\.gguf.*not part 2"):
        tensorlift.load(parts[0])
    parts[1].unlink()
    assert '00002-of-00003.gguf" is missing' in diagnosis(parts[0])


def test_every_truncation_is_an_error(path):
    whole = write_gguf(path, {"w": blocks("Q4_0", 16, 32)}, add_keys).read_bytes()
    for size in range(4, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(tensorlift.CorruptError):
            tensorlift.load(path)


def handmade(*tensors, keys=(0, b""), version=3):
    listed = b"".join(
        struct.pack(f"<Q1sI{len(shape)}QIQ", 1, name, len(shape), *shape, stored, offset)
        for name, shape, stored, offset in tensors
    )
    head = struct.pack("<4sIQQ", b"GGUF", version, len(tensors), keys[0])
    return head + keys[1] + listed + bytes(4096)


NESTED = struct.pack("<Q1sI", 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 100


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (handmade((b"a", [16], 0, 0), (b"b", [8], 0, 32)), "Corrupt", '"b" overlaps "a"'),
        (handmade((b"a", [8], 0, 0), (b"a", [8], 0, 32)), "Corrupt", '"a": it is listed twice'),
        (handmade((b"a", [33], 2, 0)), "Corrupt", "splits a block of q4_0"),
        (handmade((b"a", [8], 0, 2**40)), "Corrupt", 'tensor "a"'),
        (handmade((b"a", [2**40, 2**40], 0, 0)), "Corrupt", 'tensor "a"'),
        (handmade((b"a", [32], 999, 0)), "Unsupported", "number 999"),
        (handmade(version=1), "Unsupported", "version 1"),
        (handmade(keys=(2**40, b"")), "Limit", "limit"),
        (handmade(keys=(1, NESTED)), "Limit", "nested"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_header(write, data, error, words):
    assert words in diagnosis(write(data, "model.gguf"), getattr(tensorlift, f"{error}Error"))


def test_the_command_converts_it(path, tmp_path):
    values = np.linspace(-1, 1, 2048, dtype="f4").reshape(8, 256)
    write_gguf(path, {"w": (gguf.quantize(values, Type.Q8_0), Type.Q8_0)}, add_keys)
    report = cli_json("inspect", path)
    assert (report["format"], report["parameters"]) == ("gguf", 2048)
    assert report["tensors"][0]["stored_type"] == "Q8_0"
    for name in ("out.safetensors", "out.pt"):
        run_cli("convert", path, tmp_path / name)
        assert_same(tensorlift.load(tmp_path / name), dequantised(path))
        run_cli("diff", path, tmp_path / name)


def test_a_refused_type_leaves_the_rest_readable(path):
    write_gguf(path, {"odd": blocks("IQ3_S", 2, 256), "w": np.ones(3, "f4")})
    assert tensorlift.load(path, keys="w")["w"].tolist() == [1, 1, 1]
    with tensorlift.safe_open(path) as file:
        assert file.get_stored_type("odd") == "IQ3_S"
        with pytest.raises(tensorlift.UnsupportedError, match=r'"odd".*IQ3_S'):
            file.get_tensor("odd")
