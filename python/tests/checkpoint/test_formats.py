"""Every container format, as torch and other writers produce it."""

import io
import pickle
import struct
import zipfile

import pytest
import safetensors.torch
import torch
from support import assemble
from support.assemble import (
    WRITERS,
    as_big_endian,
    as_safetensors,
    call,
    entry,
    legacy_file,
    persistent,
    python2_str,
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
    BOTH_MODES,
    GIB,
    PLAIN_DTYPES,
    assert_loads_like_torch,
    cli_json,
    diagnosis,
    noise,
    sample_state,
    torch_load,
)
from support.compare import assert_same

import tensorlift

BASE = torch.arange(12.0)


@pytest.mark.parametrize("form", [form for form in WRITERS if form != "safetensors"])
def test_torch_agrees_with_the_writers_of_these_tests(write, form):
    assert_same(torch_load(write(WRITERS[form](sample_state()))), sample_state())


@BOTH_MODES
@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("name", ["model.pt", "model.ckpt", "model.safetensors", "model.json", "m"])
def test_a_format_is_recognised_by_content(write, form, name, weights_only):
    path = write(WRITERS[form](sample_state()), name)
    assert_same(tensorlift.load(path, weights_only=weights_only), sample_state())


@BOTH_MODES
@pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_pickle_protocols(write, protocol, legacy, weights_only):
    state = {
        "model": torch.nn.BatchNorm1d(2).state_dict(),
        "views": (BASE[2:], BASE[:5]),
        "plain": [None, True, -1, 2**40, 1.5, "é\n", b"\xff", bytearray(b"a"), {1}, 2j, ()],
        "frames": ["x" * 40_000 + str(index) for index in range(4)],
    }
    assert_loads_like_torch(write(saved(state, legacy, pickle_protocol=protocol)), weights_only)


def streamed(records):
    """As written to a pipe: sizes and checksums follow the data, in descriptors."""

    class Unseekable(io.BytesIO):
        def seek(self, *_):
            raise OSError

    buffer = Unseekable()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in records.items():
            archive.writestr(f"archive/{name}", data)
    return buffer.getvalue()


def with_strays(records):
    strays = {"__MACOSX/model/._data.pkl": b"\0\5", ".DS_Store": b"\0", "README.txt": b"hello"}
    return zipped({**strays, **{f"model/{name}": x for name, x in records.items()}}, root="")


def with_appended_member(records):
    buffer = io.BytesIO(saved(sample_state()))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("archive/metadata/provenance.json", "{}")
    return buffer.getvalue()


REZIPPED = {
    "unaligned": lambda records: zipped(records, root="odd/"),
    "streamed": streamed,
    "zip64": lambda records: zipped(records, zip64=True),
    "zip64 deflated": lambda records: zipped(records, method=zipfile.ZIP_DEFLATED, zip64=True),
    "reversed": lambda records: zipped(dict(reversed(records.items()))),
    "folder entries": lambda records: zipped({"": b"", "data/": b"", **records}),
    "comment": lambda records: zipped(records, comment=b"a remark " * 7000),
    "flat": lambda records: zipped(records, root=""),
    "non-ASCII root": lambda records: zipped(records, root="模型 v1.2/"),
    "upper case": lambda records: zipped({name.upper(): x for name, x in records.items()}),
    "strays": with_strays,
    "appended member": with_appended_member,
}


@BOTH_MODES
@pytest.mark.parametrize("variant", REZIPPED)
def test_an_archive_from_another_zip_writer(write, variant, weights_only):
    path = write(REZIPPED[variant](unzipped(saved(sample_state()))))
    assert_same(tensorlift.load(path, weights_only=weights_only), sample_state())


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA], ids=["bzip2", "lzma"])
def test_other_compression_is_unsupported(write, method):
    path = write(zipped(unzipped(saved(sample_state())), method=method))
    assert "compress" in diagnosis(path, tensorlift.UnsupportedError)


def test_more_records_than_a_classic_zip_can_count(write):
    records = {f"extra/{index}": b"" for index in range(1 << 16)}
    path = write(zipped({**records, **unzipped(saved(sample_state()))}))
    assert_same(tensorlift.load(path), sample_state())


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_big_endian_data_is_swapped_by_dtype(write, method):
    state = {str(dtype): noise(1001, dtype=dtype) for dtype in PLAIN_DTYPES}
    assert_same(tensorlift.load(write(as_big_endian(state, method=method))), state)


def test_an_unknown_byte_order_is_an_error(write):
    path = write(zipped({**unzipped(saved(BASE)), "byteorder": b"middle"}))
    assert "middle" in diagnosis(path, tensorlift.Error)


def assert_views_alias(got):
    """`view` is elements 5 to 7 of `root`, by way of a storage that starts at element 4."""
    got["root"][5] = -1
    assert got["view"].tolist() == [-1, 6, 7]


@BOTH_MODES
def test_legacy_storage_views(write, weights_only):
    graph = {
        "root": tensor(storage("0", 12, None), (12,)),
        "view": tensor(storage("0", 12, ("v", 4, 6)), (3,), offset=1),
    }
    path = write(legacy_file(graph, [BASE]))
    got = tensorlift.load(path, weights_only=weights_only)
    assert_same(got, torch_load(path), exact=False)
    assert_views_alias(got)


@BOTH_MODES
def test_tar_storage_views(write, weights_only):
    graph = {"root": persistent("3"), "view": persistent("4"), "strided": persistent("5")}
    tensors = {3: (1, (12,), (1,), 0), 4: (2, (3,), (1,), 1), 5: (1, (2, 3), (1, 4), 2)}
    path = write(tar_file(graph, {1: BASE}, tensors, views=[(2, 1, 4, 6)]))
    got = tensorlift.load(path, weights_only=weights_only)
    assert_same(got, torch_load(path), exact=False)
    assert got["strided"].stride() == (1, 4)
    assert_views_alias(got)


@BOTH_MODES
def test_a_python2_state_dict(write, weights_only):
    kind, key, location = map(python2_str, (b"storage", b"0", b"cpu"))
    data = persistent((kind, assemble.named("torch.FloatStorage"), key, location, 12, None))
    weight = call("torch._utils._rebuild_tensor", data, 0, (3, 4), (4, 1))
    graph = {
        python2_str(b"state"): call("collections.OrderedDict", [[python2_str(b"w"), weight]]),
        "text": python2_str("café".encode()),
        "set": call("__builtin__.set", [1]),
        "long": assemble.Op(pickle.LONG + b"12L\n"),
        "quoted": assemble.Op(pickle.STRING + b"'a\\n\\x41'\n"),
    }
    got = assert_loads_like_torch(write(legacy_file(graph, [BASE])), weights_only)
    assert got["text"] == "café"


def test_gpu_storage_classes_of_old_files(write):
    data = storage("0", 12, None, kind="cuda.Float", location="cuda:0")
    path = write(legacy_file(tensor(data, (12,)), [BASE]))
    assert_loads_like_torch(path, map_location="cpu")


def test_storage_keys_that_are_addresses(write):
    records = unzipped(zip_file(tensor(storage("94081729", 12), (12,)), [BASE]))
    records["data/94081729"] = records.pop("data/0")
    assert_loads_like_torch(write(zipped(records)))


def test_a_file_of_the_safetensors_library(write):
    dtypes = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32"
    dtypes += " float64 complex64 float8_e4m3fn float8_e5m2"
    state = {name: noise(3, 2, dtype=getattr(torch, name)) for name in dtypes.split()}
    state |= {'a "quoted"\n名前😀': torch.tensor(1.0), "empty": torch.zeros(2, 0)}
    path = write(safetensors.torch.save(state, {"format": "pt"}), "model.safetensors")
    assert_same(tensorlift.load(path), safetensors.torch.load_file(path), exact=False)


def test_safetensors_without_tensors(write):
    assert tensorlift.load(write(safetensors.torch.save({}))) == {}


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no float4")
def test_safetensors_counts_float4_in_nibbles(write):
    want = noise(2, 3, dtype=torch.float4_e2m1fn_x2)
    path = write(safetensors_file({"w": entry((2, 6), 0, 6, "F4")}, raw(want)))
    assert_same(tensorlift.load(path), {"w": want})


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("misalign", [1, 2, 4])
def test_misaligned_safetensors_give_aligned_tensors(write, misalign, mmap):
    got = tensorlift.load(write(as_safetensors(sample_state(), misalign)), mmap=mmap)
    assert_same(got, sample_state())
    assert {values.data_ptr() % values.element_size() for values in got.values()} == {0}


HUGE = 4 * GIB + 64


def sparse_zip(file):
    graph = {
        "huge": tensor(storage("0", HUGE, kind="Byte"), (HUGE,)),
        "after": tensor(storage("1", 12), (12,)),
    }
    with zipfile.ZipFile(file, "w") as archive:
        # The huge record is declared, then skipped over, which leaves a hole and no checksum.
        info = zipfile.ZipInfo("archive/data/0")
        info.file_size = info.compress_size = HUGE
        info.CRC = info.header_offset = 0
        file.write(info.FileHeader(zip64=True))
        file.seek(HUGE - 4, io.SEEK_CUR)
        file.write(b"tail")
        archive.filelist.append(info)
        archive.start_dir = file.tell()
        archive.writestr("archive/data/1", raw(BASE))
        archive.writestr("archive/data.pkl", assemble.dumps(graph))
        archive.writestr("archive/version", "3\n")


def sparse_safetensors(file):
    header = {"huge": entry([HUGE], 0, HUGE, "U8"), "after": entry([12], HUGE, HUGE + 48)}
    file.write(safetensors_file(header))
    file.seek(HUGE - 4, io.SEEK_CUR)
    file.write(b"tail" + raw(BASE))


def sparse_legacy(file):
    graph = {
        "huge": tensor(storage("0", HUGE, None, kind="Byte"), (HUGE,)),
        "after": tensor(storage("1", 12, None), (12,)),
    }
    file.write(legacy_file(graph, [torch.zeros(0)] * 2)[:-16] + struct.pack("<q", HUGE))
    file.seek(HUGE - 4, io.SEEK_CUR)
    file.write(b"tail" + assemble.counted(BASE))


@pytest.mark.parametrize("writer", [sparse_zip, sparse_safetensors, sparse_legacy])
def test_sizes_and_offsets_beyond_4_gib(tmp_path, writer):
    path = tmp_path / "huge"
    with path.open("wb") as file:
        writer(file)
    assert cli_json("inspect", path)["data_bytes"] == HUGE + BASE.nbytes
    assert_same(tensorlift.load(path, keys="after"), {"after": BASE})
    mapped = tensorlift.load(path, mmap=True)["huge"]
    assert mapped.shape == (HUGE,)
    assert bytes(mapped[-5:].tolist()) == b"\0tail"
