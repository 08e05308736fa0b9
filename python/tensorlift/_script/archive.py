"""Has torch import a TorchScript archive without reading its tensor data.

torch.package's importer takes storages that are already in memory. So torch is given a small
archive in that layout: the code and the pickles, and no data.
"""

import io
import pickle
import pickletools
import re
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._compat import private

_DEVICE_LITERAL = re.compile(rb'torch\.device\("([\w:]+)"\)')
_PICKLES = {"data.pkl": "data/", "constants.pkl": "constants/"}


class Imported(NamedTuple):
    root: Any  # torch's C++ module.
    unit: Any  # The compilation unit, with the functions that methods call.


def import_module(
    records: dict[str, bytes], storages: dict[str, torch.Tensor], remap: Callable[[str], str]
) -> Imported:
    """`storages` holds CPU tensors by record name. `remap` rewrites the code's devices."""

    def replace(literal: re.Match[bytes]) -> bytes:
        return b'torch.device("%s")' % remap(literal[1].decode()).encode()

    skeleton = io.BytesIO()
    with zipfile.ZipFile(skeleton, "w") as archive:
        for name, data in records.items():
            if name in _PICKLES:
                archive.writestr(f"a/.data/ts_code/0/{name}", _relabel(data, _PICKLES[name]))
            elif name.startswith("code/"):
                code = _DEVICE_LITERAL.sub(replace, data) if name.endswith(".py") else data
                archive.writestr(f"a/.data/ts_code/{name}", code)
            elif not name.startswith("extra/"):
                archive.writestr(f"a/{name}", data)
    skeleton.seek(0)

    context = private.storage_context()
    for key, tensor in storages.items():
        context.add_storage(key, tensor)
    unit = private.compilation_unit()
    reader = private.archive_reader(skeleton)
    root = private.import_from_package(unit, reader, context, torch.device("cpu"), "0")
    return Imported(root, unit)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded


def _relabel(data: bytes, folder: str) -> bytes:
    """Puts each storage on the CPU, under its record's name: both pickles count keys from zero.

    TorchScript's pickler writes an id as "storage", class, key, device, count, TUPLE, BINPERSID.
    """
    operations = list(pickletools.genops(data))
    ends = [position for _, _, position in operations[1:]] + [len(data)]
    output: list[bytes] = []
    pushes: list[tuple[int, Any]] = []  # Where in `output` each value is pushed, and its argument.
    strings: dict[Any, str] = {}
    for (opcode, argument, start), end in zip(operations, ends, strict=True):
        code = data[start:end]
        if opcode.name in ("BINPUT", "LONG_BINPUT"):
            index, value = pushes[-1]
            if output[index].startswith(pickle.BINUNICODE):
                strings[argument] = value
            output.append(code)
            continue
        if opcode.name in ("BINGET", "LONG_BINGET") and argument in strings:
            # Spelled out, because the memo will hold a relabelled string.
            argument = strings[argument]
            code = _string(argument)
        elif opcode.name == "BINPERSID":
            (key_index, key), (device_index, _) = pushes[-4:-2]
            output[key_index] = _string(folder + str(key))
            output[device_index] = _string("cpu")
        pushes.append((len(output), argument))
        output.append(code)
    return b"".join(output)
