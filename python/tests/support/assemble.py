"""Writes the checkpoints that a current torch.save cannot: old, foreign and damaged ones."""

import io
import json
import pickle
import struct
import tarfile
import zipfile

import torch

from support.compare import element_bytes

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

# The storage class and the safetensors name of each dtype that every format can hold.
SPELLINGS = {
    torch.float64: ("Double", "F64"),
    torch.float32: ("Float", "F32"),
    torch.float16: ("Half", "F16"),
    torch.int64: ("Long", "I64"),
    torch.int16: ("Short", "I16"),
    torch.uint8: ("Byte", "U8"),
}


class Op:
    """Pickles as its operands followed by the raw opcodes in `code`."""

    def __init__(self, code, *operands):
        self.code, self.operands = code, operands


class _Pickler(pickle._Pickler):
    def save(self, obj, save_persistent_id=True):
        if not isinstance(obj, Op):
            return super().save(obj, save_persistent_id)
        for operand in obj.operands:
            self.save(operand)
        self.write(obj.code)


def dumps(value):
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=2).dump(value)
    return buffer.getvalue()


def named(name):
    return Op(pickle.GLOBAL + "\n".join(name.rsplit(".", 1)).encode() + b"\n")


def call(name, *args):
    return Op(pickle.REDUCE, named(name), args)


def with_state(value, state):
    return Op(pickle.BUILD, value, state)


def python2_str(data):
    return Op(pickle.BINSTRING + struct.pack("<i", len(data)) + data)


def persistent(identifier):
    return Op(pickle.BINPERSID, identifier)


def storage(key, count, *view, kind="Float", location="cpu"):
    """A reference to a storage. The legacy format needs `view`, if only None."""
    return persistent(("storage", named(f"torch.{kind}Storage"), key, location, count, *view))


def tensor(data, shape, strides=(1,), offset=0):
    hooks = call("collections.OrderedDict")
    return call("torch._utils._rebuild_tensor_v2", data, offset, shape, strides, False, hooks)


def raw(values):
    return element_bytes(values).numpy().tobytes()


def counted(values):
    return struct.pack("<q", values.numel()) + raw(values)


def saved(value, legacy=False, **options):
    """What torch.save writes."""
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=not legacy, **options)
    return buffer.getvalue()


def unzipped(data):
    """The records of an archive, by their names below its root folder."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}


def zipped(records, root="archive/", method=zipfile.ZIP_STORED, zip64=False, comment=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as archive:
        archive.comment = comment
        for name, data in records.items():
            with archive.open(root + name, "w", force_zip64=zip64) as member:
                member.write(data)
    return buffer.getvalue()


def deflated(data):
    return zipped(unzipped(data), method=zipfile.ZIP_DEFLATED)


def zip_file(graph, storages=(), **options):
    """An archive of `graph`, whose storages "0", "1"... hold the given tensors."""
    data = {f"data/{key}": raw(values) for key, values in enumerate(storages)}
    return zipped({"data.pkl": dumps(graph), **data, "version": b"3\n"}, **options)


def legacy_file(graph, storages=()):
    keys = [str(key) for key in range(len(storages))]
    pickles = (LEGACY_MAGIC, 1001, {"little_endian": True}, graph, keys)
    return b"".join([*map(dumps, pickles), *map(counted, storages)])


def tar_file(graph, storages, tensors, views=()):
    """`storages` maps keys to data, and `tensors` keys to (storage, shape, strides, offset)."""
    members = {"storages": [dumps(len(storages))], "tensors": [dumps(len(tensors))]}
    for key, values in storages.items():
        kind = named(f"torch.{SPELLINGS[values.dtype][0]}Storage")
        members["storages"] += [dumps((key, "cpu", kind)), counted(values)]
    members["storages"].append(dumps(list(views)))
    for key, (owner, shape, strides, offset) in tensors.items():
        members["tensors"] += [
            dumps((key, owner, named("torch.FloatTensor"))),
            struct.pack(f"<i4x{2 * len(shape) + 1}q", len(shape), *shape, *strides, offset),
        ]
    members = {"sys_info": [dumps({"little_endian": True})], "pickle": [dumps(graph)], **members}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, parts in members.items():
            data = b"".join(parts)
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def safetensors_file(header, data=b"", misalign=0):
    text = json.dumps(header).encode()
    text += b" " * ((misalign - len(text)) % 8)
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


def as_safetensors(state, misalign=0):
    header, begin = {}, 0
    for name, values in state.items():
        end = begin + values.nbytes
        header[name] = entry(values.shape, begin, end, SPELLINGS[values.dtype][1])
        begin = end
    return safetensors_file(header, b"".join(map(raw, state.values())), misalign)


def as_tar(state):
    storages = dict(enumerate(state.values()))
    tensors = {len(state) + key: (key, x.shape, x.stride(), 0) for key, x in storages.items()}
    graph = {name: persistent(str(key)) for name, key in zip(state, tensors, strict=True)}
    return tar_file(graph, storages, tensors)


def as_big_endian(state, **options):
    records = {**unzipped(saved(state)), "byteorder": b"big"}
    for key, values in enumerate(state.values()):
        width = values.element_size() // (2 if values.is_complex() else 1)
        swapped = element_bytes(values).reshape(-1, width).flip(1)
        records[f"data/{key}"] = swapped.numpy().tobytes()
    return zipped(records, **options)


# Each makes a file from a flat dict of contiguous tensors that share nothing.
WRITERS = {
    "zip": saved,
    "legacy": lambda state: saved(state, legacy=True),
    "tar": as_tar,
    "deflated": lambda state: deflated(saved(state)),
    "big-endian": as_big_endian,
    "safetensors": as_safetensors,
}


def retagged(data, location):
    """An archive as if its storages had been saved from another device."""
    records = unzipped(data)
    old, new = (b"X" + struct.pack("<I", len(x)) + x for x in (b"cpu", location.encode()))
    assert old in records["data.pkl"]
    return zipped({**records, "data.pkl": records["data.pkl"].replace(old, new)})


def flipped(data, values):
    """A file with one bit changed where it holds `values`."""
    changed = bytearray(data)
    changed[data.index(raw(values)) + values.nbytes // 2] ^= 1
    return bytes(changed)
