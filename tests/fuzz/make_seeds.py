"""Writes small checkpoints of every kind, as the fuzzers' starting corpus."""

import argparse
import collections
import io
import pickle
import struct
import tarfile
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from support import dcp_files, gguf_files, zero_files
from torch.jit._script import script
from torch.jit._serialization import save as save_script

# exercise.cpp surrounds a pickle with records of this size.
STORAGE_BYTES = 48

Seed = tuple[str, str, bytes]


def vector(dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.arange(STORAGE_BYTES, dtype=torch.uint8).view(dtype)


def dense_tensors() -> dict[str, torch.Tensor]:
    names = ["float64", "bfloat16", "int64", "uint16", "complex64", "float8_e4m3fn"]
    return {name: vector(getattr(torch, name)) for name in names}


def objects() -> dict[str, object]:
    base = vector()
    matrix = torch.eye(6)
    tagged = vector()
    tagged.note = "an attribute"
    cycle: list[object] = [base]
    cycle.append(cycle)
    scales, zeros = torch.ones(6, dtype=torch.float64), torch.zeros(6, dtype=torch.int64)
    return {
        "dtypes": dense_tensors(),
        "views": [base, base[2:8:2], base.view(3, 4).t(), base[0].expand(2, 2), base[:0]],
        "parameters": (torch.nn.Parameter(base), tagged, vector(torch.complex64).conj()),
        "module": torch.nn.Sequential(torch.nn.Linear(1, 12), torch.nn.LayerNorm(12)),
        "state_dict": torch.nn.BatchNorm1d(12).state_dict(),
        "optimizer": {"state": {0: {"step": base[0], "exp_avg": vector()}}},
        "coo": torch.sparse_coo_tensor(torch.arange(6)[None], vector(torch.float64), (6,)),
        "csr": matrix.to_sparse_csr(),
        "per_tensor": torch.quantize_per_tensor(torch.ones(48), 0.5, 1, torch.qint8),
        "packed": torch.quantize_per_tensor(torch.ones(96), 0.5, 1, torch.quint4x2),
        "per_channel": torch.quantize_per_channel(torch.ones(6, 8), scales, zeros, 0, torch.qint8),
        "nested": torch.nested.nested_tensor([base[:4], base[4:]]),
        "meta": torch.empty(2, 3, device="meta"),
        "storage": base.untyped_storage(),
        "numpy": [np.float64(1.5), np.arange(3)],
        "cycle": cycle,
        "values": plain_values(),
    }


def plain_values() -> list[object]:
    scalars = [None, True, -1, 70000, 1 << 70, 0.5, 1j, "\u20ac\n", b"\xff", bytearray(2)]
    return [*scalars, {1}, frozenset({2}), (1, 2, 3, 4), collections.OrderedDict(a=1)]


def saved(value: object, **options: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def members(archive: bytes) -> dict[str, bytes]:
    """The records of a torch archive, by their names below its root folder."""
    with zipfile.ZipFile(io.BytesIO(archive)) as reader:
        return {name.split("/", 1)[1]: reader.read(name) for name in reader.namelist()}


def zipped(records: dict[str, bytes], method: int = zipfile.ZIP_STORED) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as writer:
        for name, data in records.items():
            writer.writestr(name, data)
    return file.getvalue()


def torchscript() -> bytes:
    file = io.BytesIO()
    save_script(script(torch.nn.Sequential(torch.nn.Linear(1, 12))), file)
    return file.getvalue()


def tar() -> bytes:
    """The format of torch 0.1, which no current torch writes."""

    def dump(*values: object) -> bytes:
        return b"".join(pickle.dumps(value, 2) for value in values)

    storage = dump(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q12f", 12, *range(12))
    geometry = struct.pack("<i4x5q", 2, 2, 3, 3, 1, 0)
    parts = {
        "storages": storage + dump([(2, 1, 4, 8)]),
        "tensors": dump(1, (3, 2, torch.FloatTensor)) + geometry,
        "pickle": b"\x80\x02}U\x01wU\x013Qs.",  # {"w": the tensor with key 3}
    }
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as writer:
        for name, data in parts.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            info.mtime = 0.5  # A fraction needs an extended header, as torch's files have.
            writer.addfile(info, io.BytesIO(data))
        end = file.tell() + 2 * tarfile.BLOCKSIZE
    return file.getvalue()[:end]


def seeds() -> Iterator[Seed]:
    for name, value in objects().items():
        for protocol in (2, 4):
            archive = saved(value, pickle_protocol=protocol)
            yield "pickle", f"{name}_{protocol}", members(archive)["data.pkl"]
        yield "zip", name, saved(value)
        yield "legacy", name, saved(value, _use_new_zipfile_serialization=False)
    for protocol in range(6):
        yield "pickle", f"plain_{protocol}", pickle.dumps(plain_values(), protocol)

    records = members(saved(dense_tensors()))
    yield "zip", "deflated", zipped(records, zipfile.ZIP_DEFLATED)
    yield "zip", "big_endian", zipped(records | {"byteorder": b"big"})
    module = torchscript()
    yield "zip", "torchscript", module
    # Stored, so that mutations reach the parser of the code.
    yield "zip", "torchscript_stored", zipped(members(module))
    yield "pickle", "torchscript", members(module)["data.pkl"]
    yield "legacy", "tar", tar()

    yield "safetensors", "dtypes", safetensors.torch.save(dense_tensors(), {"format": "pt"})
    shapes = {"scalar": torch.tensor(1.0), "empty": torch.ones(0, 3), "\u20ac": torch.eye(2)}
    yield "safetensors", "shapes", safetensors.torch.save(shapes)


def packed(files: dict[str, bytes]) -> bytes:
    """As `unpack` in exercise.cpp takes them."""
    parts = [part for name, data in files.items() for part in (name.encode(), data)]
    return b"\n--8<--\n".join(parts)


def written(write: Callable[[Path], object]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        return packed({path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())})


def gguf_seeds() -> Iterator[Seed]:
    def add_keys(writer: gguf_files.gguf.GGUFWriter) -> None:
        writer.add_array("comfy.gguf.orig_shape.w", [16, 16])
        writer.add_array("tokens", ["a", '"\n'])
        writer.add_array("nested", [[0.5], [1.0]])
        writer.add_custom_alignment(8)

    def write(tensors: dict[str, object], **options: object) -> bytes:
        return written(lambda f: gguf_files.write_gguf(f / "m.gguf", tensors, add_keys, **options))

    for name in (*gguf_files.BLOCK_TYPES, "BF16", "TQ1_0"):
        yield "gguf", name, write({"w": gguf_files.blocks(name, 1, 256)})
    plain = {kind: np.ones((2, 3), kind) for kind in ("f2", "f4", "i8")}
    yield "gguf", "split", write(plain, split_max_tensors=2)
    yield "gguf", "big_endian", write(plain, endianess=gguf_files.gguf.GGUFEndian.BIG)


def dcp_seeds() -> Iterator[Seed]:
    matrix = vector().view(3, 4)
    state = {"a": {"w": matrix.t(), "list": [vector()[0], "text"]}}
    yield "dcp", "nested", written(lambda folder: dcp_files.save_dcp(state, folder))
    form = {"serialization_format": dcp_files.dcp.filesystem.SerializationFormat.SAFETENSORS}
    yield "dcp", "safetensors", written(lambda folder: dcp_files.save_dcp(state, folder, **form))
    for axis in (0, 1):
        tensors = {"w": (matrix, dcp_files.halves(matrix, axis))}
        data = written(lambda folder, tensors=tensors: dcp_files.write_chunks(folder, tensors))
        yield "dcp", f"axis_{axis}", data
    yield "dcp", "of_rank", data.replace(b".metadata\n", b"__0.metadata\n")


def zero_seeds() -> Iterator[Seed]:
    """Each rank's share of anything has the size of STORAGE_BYTES."""
    for stage in (2, 3):
        for ranks in (1, 2):
            groups = [{"a": torch.ones(ranks, 8), "b": torch.ones(4 * ranks)}]
            frozen = {"frozen": torch.ones(12 * ranks if stage == 3 else 12)}
            buffers = {"mean": vector(torch.float16)}
            files = zero_files.zero_contents(stage, ranks, groups, buffers, frozen, {"c": "a"})
            pickles = {name: members(saved(value))["data.pkl"] for name, value in files.items()}
            yield "zero", f"stage_{stage}_on_{ranks}", packed(pickles)


def pt2_seeds() -> Iterator[Seed]:
    file = io.BytesIO()
    torch.export.save(torch.export.export(torch.nn.Linear(3, 4), (torch.ones(3),)), file)
    records = {f"a/{name}": data for name, data in members(file.getvalue()).items()}
    yield "pt2", "listed", packed({k: data for k, data in records.items() if "/weights/" in k})
    yield "pt2", "pickled", packed({"a/data/weights/model.pt": saved({"w": vector()})})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="gets one folder for each fuzzer")
    out = parser.parse_args().out
    warnings.simplefilter("ignore")  # Several of these kinds are deprecated or in beta.
    for fuzzer, name, data in (*seeds(), *gguf_seeds(), *dcp_seeds(), *zero_seeds(), *pt2_seeds()):
        (out / fuzzer).mkdir(parents=True, exist_ok=True)
        (out / fuzzer / name).write_bytes(data)


if __name__ == "__main__":
    main()
