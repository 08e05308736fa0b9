"""Paths, file objects and pipes."""

import bz2
import contextlib
import errno
import gzip
import io
import itertools
import lzma
import mmap
import os
import tarfile
import tempfile
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from support.assemble import WRITERS, saved, zipped
from support.common import BOTH_MODES, KIB, large_state, open_descriptors, sample_state, torch_load
from support.compare import assert_same
from support.system import needs, require

import tensorlift


class Minimal:
    """Only the methods that torch.load documents."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.readline = file.read, file.readline
        self.seek, self.tell = file.seek, file.tell


class Raw(io.RawIOBase):
    """A file object without a descriptor, which reads through `readinto(file, buffer)`."""

    def __init__(self, data, readinto):
        file = io.BytesIO(data)
        self.readinto = lambda buffer: readinto(file, memoryview(buffer))
        self.seek, self.tell = file.seek, file.tell
        self.readable = self.seekable = lambda: True


@contextlib.contextmanager
def feeding(target, data):
    """Writes `data` to a pipe, given by path or descriptor, from another thread."""

    def feed():
        with open(target, "wb") as file:
            file.write(data)

    thread = threading.Thread(target=feed, daemon=True)
    thread.start()
    yield
    thread.join()


@pytest.mark.parametrize("spell", [str, os.fsencode, Path], ids=["str", "bytes", "Path"])
@pytest.mark.parametrize(
    "name",
    ["a b.pt", "名前😀.pt", "line\nbreak", "-", "{0}%s", "\udcff\udcfe.pt", "n" * 255],
    ids=["space", "unicode", "newline", "dash", "format", "not UTF-8", "long"],
)
def test_any_path_that_python_opens(write, monkeypatch, name, spell):
    if not name.isprintable():
        require("linux")
    monkeypatch.chdir(write(saved(sample_state()), name).parent)
    assert_same(tensorlift.load(spell(name)), sample_state())


@needs("linux")
def test_an_error_about_a_path_that_is_not_utf8(write):
    with pytest.raises(tensorlift.CorruptError, match="empty"):
        tensorlift.load(write(b"", os.fsdecode(b"\xff.pt")))


def test_a_path_like_object(write):
    (entry,) = os.scandir(write(saved(sample_state())).parent)
    assert_same(tensorlift.load(entry), sample_state())


def test_a_null_byte_does_not_cut_a_path_short(write):
    with pytest.raises(ValueError, match="null"):
        tensorlift.load(f"{write(saved(1))}\0.txt")


def test_system_errors_are_the_usual_ones(write, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pt") as caught:
        tensorlift.load(tmp_path / "absent.pt")
    assert caught.value.errno == errno.ENOENT
    below = write(b"") / "below.pt"
    with pytest.raises((NotADirectoryError, FileNotFoundError)) as usual:  # Windows has the second.
        below.open()
    with pytest.raises(usual.type):
        tensorlift.load(below)


@pytest.mark.parametrize(("source", "word"), [(None, "None"), (1.5, "float"), ({}, "dict")])
def test_what_is_not_a_file_is_a_type_error(source, word):
    with pytest.raises(TypeError, match=word):
        tensorlift.load(source)


def test_a_file_in_text_mode_is_a_type_error(write):
    with write(saved(1)).open() as file, pytest.raises(TypeError, match="text mode"):
        tensorlift.load(file)


OPENERS = {
    "buffered": lambda path: path.open("rb"),
    "unbuffered": lambda path: path.open("rb", buffering=0),
    "BytesIO": lambda path: io.BytesIO(path.read_bytes()),
}


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("prefix", [b"", b"a header of its own"], ids=["start", "middle"])
def test_a_file_object_is_read_from_its_position(write, opener, form, prefix):
    with OPENERS[opener](write(prefix + WRITERS[form](sample_state()))) as file:
        file.read(len(prefix))
        assert_same(tensorlift.load(file), sample_state())
        assert not file.closed


@pytest.mark.parametrize("opener", OPENERS)
@BOTH_MODES
def test_legacy_checkpoints_follow_one_another(write, opener, weights_only):
    path = write(saved(sample_state(), legacy=True) + saved([torch.ones(3)], legacy=True) + b"end")
    with OPENERS[opener](path) as ours, OPENERS[opener](path) as theirs:
        for _ in range(2):
            assert_same(tensorlift.load(ours, weights_only=weights_only), torch_load(theirs))
            assert ours.tell() == theirs.tell()
        assert ours.read() == b"end"


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("prefix", [b"", b"header"], ids=["start", "middle"])
def test_an_archive_is_left_where_torch_leaves_it(write, opener, prefix):
    data = saved(sample_state())
    # Older versions of torch read an archive only from the start of a file.
    with OPENERS[opener](write(prefix + data)) as ours, io.BytesIO(data) as theirs:
        ours.seek(len(prefix))
        assert_same(tensorlift.load(ours), torch_load(theirs))
        assert ours.tell() == len(prefix) + theirs.tell()


def test_writes_still_in_a_buffer_are_seen():
    with tempfile.TemporaryFile() as file:
        file.write(saved(torch.zeros(2), legacy=True))
        file.seek(0)
        file.read(1)
        file.seek(0)  # Seeks within the read buffer do not flush it.
        file.write(saved(torch.ones(2), legacy=True))
        file.seek(0)
        assert_same(tensorlift.load(file), torch.ones(2))


@needs("posix")
def test_an_open_file_is_not_reopened_by_name(write):
    path = write(saved(sample_state()))
    with path.open("rb") as file:
        write(saved("another"), "new").replace(path)
        assert_same(tensorlift.load(file), sample_state())


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("codec", [gzip, bz2, lzma], ids=lambda codec: codec.__name__)
def test_a_decompressing_wrapper(write, form, codec):
    with codec.open(write(codec.compress(WRITERS[form](sample_state())))) as file:
        assert_same(tensorlift.load(file), sample_state())


def test_a_buffered_reader_over_a_wrapper(write):
    with io.BufferedReader(gzip.open(write(gzip.compress(saved(sample_state()))))) as file:
        assert_same(tensorlift.load(file), sample_state())


def test_a_subclass_that_changes_what_is_read(write):
    inverse = bytes(reversed(range(256)))

    class Deciphering(io.FileIO):
        def read(self, size=-1):
            return super().read(size).translate(inverse)

        def readinto(self, buffer):
            data = self.read(len(buffer))
            buffer[: len(data)] = data
            return len(data)

    with Deciphering(write(saved(sample_state()).translate(inverse))) as file:
        assert_same(tensorlift.load(file), sample_state())


def test_members_of_other_archives(write, tmp_path):
    data = saved(sample_state())
    outer = write(zipped({"inner.pt": data}, "", zipfile.ZIP_DEFLATED), "outer.zip")
    with zipfile.ZipFile(outer) as archive:
        assert_same(tensorlift.load(archive.open("inner.pt")), sample_state())
    with tarfile.open(tmp_path / "outer.tar", "w") as archive:
        archive.add(write(data), "inner.pt")
    with tarfile.open(tmp_path / "outer.tar") as archive:
        assert_same(tensorlift.load(archive.extractfile("inner.pt")), sample_state())


def test_a_memory_map(write):
    with write(saved(sample_state())).open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapping:
        assert_same(tensorlift.load(mapping), sample_state())


@pytest.mark.parametrize("form", WRITERS)
def test_an_object_without_readinto(form):
    state = large_state()
    assert_same(tensorlift.load(Minimal(WRITERS[form](state))), state)


def test_short_reads():
    state = large_state()
    file = Raw(saved(state), lambda file, buffer: file.readinto(buffer[:1001]))
    assert_same(tensorlift.load(file), state)


def test_a_buffer_is_free_to_change_after_the_load():
    file = io.BytesIO(saved(sample_state()))
    got = tensorlift.load(file)
    file.seek(0)
    file.write(bytes(100 * KIB))
    assert_same(got, sample_state())


@pytest.mark.parametrize("form", WRITERS)
def test_the_failure_of_any_read_reaches_the_caller(form):
    state = {"a": torch.arange(200_000.0), "b": torch.ones(3)}
    data = WRITERS[form](state)
    for failing in itertools.count():
        reads = itertools.count()

        def readinto(file, buffer, reads=reads, failing=failing):
            if next(reads) == failing:
                raise ConnectionResetError("the share went away")
            return file.readinto(buffer)

        with contextlib.suppress(ConnectionResetError):
            got = tensorlift.load(Raw(data, readinto), host_budget=256 * KIB)
            break
    assert next(reads) == failing > 0, "a failed read went unnoticed"
    assert_same(got, state)


@pytest.mark.parametrize("form", WRITERS)
def test_a_pipe_as_a_file_object(form):
    state, descriptors = large_state(), open_descriptors()
    reader, writer = os.pipe()
    with feeding(writer, WRITERS[form](state)), open(reader, "rb") as file:
        file.peek()  # What is already in the object's buffer counts too.
        assert_same(tensorlift.load(file), state)
    assert open_descriptors() == descriptors


@needs("linux")
def test_a_named_pipe_leaves_no_spool_behind(tmp_path, monkeypatch):
    state, path = large_state(), tmp_path / "pipe"
    os.mkfifo(path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with feeding(path, saved(state)):
        assert_same(tensorlift.load(path), state)
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_cut_during_the_load_is_an_error(write):
    path = write(saved(large_state(), legacy=True))
    with pytest.raises(tensorlift.CorruptError, match=r"truncated|changed"):
        tensorlift.load(path, progress=lambda *_: os.truncate(path, 100 * KIB))


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@needs("linux")
def test_a_file_that_is_not_in_the_page_cache(write, form):
    state = large_state()
    path = write(WRITERS[form](state))
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_same(tensorlift.load(path), state)


def test_a_stream_may_give_more_than_it_is_asked_for():
    class Chunks:
        def __init__(self, data):
            self.chunks = iter([bytearray(data[:100]), memoryview(data)[100:], None])

        def read(self, _size):
            return next(self.chunks)

    state = large_state()
    assert_same(tensorlift.load(Chunks(saved(state))), state)
