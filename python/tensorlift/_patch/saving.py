"""torch.save, which writes into the file that it is given and never renames another over it."""

import errno
import inspect
import os
import pickle
import stat
import sys
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .._base.errors import UnsupportedError, releasing_on_error
from .._base.platform import system
from .._base.progress import ProgressMeter
from .._checkpoint.save import check_not_mapped
from .._compat import private
from .._compat.lookup import require
from .._compat.queries import computes_checksums, layout_records, storage_alignment
from .._io.sources import name_of
from .._objects.pickling import pickle_without_data
from .._transfer.copy_out import host_copy, plan_copies
from .._transfer.storage_groups import StorageGroup
from . import state
from .edits import Edits
from .errors import also
from .load_settings import wants_no_data

_ENGINE_ALIGNMENT = 64
_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _save(original: Any, /, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    f = given["f"]
    path = os.fsdecode(f) if isinstance(f, str | bytes | os.PathLike) else None
    if path is None and not hasattr(f, "write"):
        message = f"cannot save to {type(f).__name__}; give a path or a binary file object"
        raise also(TypeError(message), AttributeError)
    if wants_no_data() or not given.get("_use_new_zipfile_serialization", True):
        if path is not None:
            _spare_mappings(path)
        original(*args, **kwargs)
        return

    def run() -> int:
        module, protocol = given.get("pickle_module", pickle), given.get("pickle_protocol", 2)
        try:
            pickled, groups = pickle_without_data(given["obj"], module, protocol)
        except UnsupportedError as error:
            raise also(error, NotImplementedError) from error.__cause__
        states_order = not given.get("_disable_byteorder_record", False)
        if path is None:
            _write_in_order(f, pickled, groups, states_order)
        else:
            _write_path(path, pickled, groups, states_order)
        return sum(group.size_bytes for group in groups)

    with releasing_on_error(), state.report.timing("save", name_of(f)) as row:
        row.add("file", run())


def _write_path(
    path: str, pickled: bytes, groups: Sequence[StorageGroup], states_order: bool
) -> None:
    if not _spare_mappings(path):
        check_not_mapped(path, groups)
    is_regular = os.path.isfile(path) or not os.path.exists(path)
    is_usual = states_order and computes_checksums() and storage_alignment() == _ENGINE_ALIGNMENT
    try:
        if is_regular and not is_usual:
            _write_in_order(path, pickled, groups, states_order)
        elif not (is_regular and _write_by_engine(path, pickled, groups)):
            with open(path, "wb") as file:  # Given a path, torch 2.16's writer may seek.
                _write_in_order(file, pickled, groups, states_order)
    except OSError as error:
        raise also(error, RuntimeError) from error.__cause__


def _spare_mappings(path: str) -> bool:
    """Leaves a file that this process has mapped to its mappings, and puts a new one in its place.

    To empty it would destroy the tensors that lie in it. False if that cannot be helped.
    """
    if not system.mappings_of(path):
        return True
    if system.names_descriptor(path) or not os.access(path, os.W_OK):
        return False
    target = os.path.realpath(path)
    old = os.stat(target)
    try:
        os.unlink(target)
    except OSError:
        return False
    os.close(os.open(target, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(old.st_mode)))
    system.copy_ownership(old, target)
    return True


def _write_by_engine(path: str, pickled: bytes, groups: Sequence[StorageGroup]) -> bool:
    """False if the file system takes writes only in order, as those over object stores do."""
    copies, budget = plan_copies(groups), state.options.settings.host_budget
    file = open(path, "wb", buffering=0)  # noqa: SIM115 (an error of `close` counts as a write's)
    try:
        with file:
            descriptor = system.native_descriptor(file)
            _native.write_descriptor(descriptor, path).write_zip(
                pickled, copies, budget, ProgressMeter()
            )
    except OSError as error:
        if error.errno in _IS_FULL:
            raise
        return False
    return True


def _write_in_order(
    f: Any, pickled: bytes, groups: Sequence[StorageGroup], states_order: bool
) -> None:
    """By torch's own writer, which follows its settings, and needs no more than `write`."""
    records = {"data.pkl": pickled, **layout_records()}
    if states_order:
        records["byteorder"] = sys.byteorder.encode()
    with private.open_archive_writer(f) as archive:
        for name, data in records.items():
            archive.write_record(name, data, len(data))
        for key, group in enumerate(groups):
            base = group.base
            if not base.is_cpu:
                base = host_copy(group.label, base, state.options.settings)
            archive.write_record(f"data/{key}", base.untyped_storage(), group.size_bytes)


def install(edits: Edits) -> None:
    require(private.open_archive_writer)
    edits.reroute(torch.serialization.save, _save)
