"""Paths, file objects and pipes, where operating systems differ the most."""

import contextlib
import gzip
import io
import os
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from without_torch import as_zip, assert_is_sample, read, sample, written

import tensorlift


@pytest.mark.parametrize("spell", [str, os.fsencode, lambda path: path.as_posix()])
def test_a_name_outside_every_code_page(tmp_path, spell):
    assert_is_sample(read(spell(written(tmp_path / "модель 模型 🙂.pt"))))


def test_a_path_of_over_260_characters(tmp_path):
    path = os.path.join(tmp_path, *["d" * 100] * 3, "model.pt")
    extended = "\\\\?\\" + path if sys.platform == "win32" else path
    os.makedirs(os.path.dirname(extended))
    with open(extended, "wb") as file:
        file.write(as_zip(sample()))
    assert_is_sample(read(path))


@pytest.mark.parametrize("name", ["模型.pt", "absent/模型.pt"])
def test_a_missing_file_is_named(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=r"模型\.pt"):
        read(tmp_path / name)


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_file_object_is_read_from_its_position_and_left_there(tmp_path, buffering):
    path = written(tmp_path / "model.pt", b"header!" + as_zip(sample()))
    with open(path, "rb", buffering) as file:
        file.read(7)
        assert_is_sample(read(file))
        assert (file.tell(), file.read(2)) == (7, b"PK")


def test_a_temporary_file():
    with tempfile.TemporaryFile() as file:
        file.write(as_zip(sample()))
        file.seek(0)
        assert_is_sample(read(file))


def test_streams_that_are_not_files():
    data = as_zip(sample())
    assert_is_sample(read(io.BytesIO(data)))
    assert_is_sample(read(gzip.open(io.BytesIO(gzip.compress(data, 1)))))  # noqa: SIM115


def test_the_error_of_a_stream_comes_through():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if size > 0 and 200_000 < self.tell() < 800_000:
                raise ConnectionResetError("from the stream")
            return super().read(size)

    with pytest.raises(ConnectionResetError, match="from the stream"):
        read(Failing(as_zip(sample())), host_budget="256KiB")


def _send(descriptor_or_path, data):
    with open(descriptor_or_path, "wb") as pipe:
        pipe.write(data)


def test_a_pipe_that_was_partly_read(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    reading, writing = os.pipe()
    with ThreadPoolExecutor(1) as pool, open(reading, "rb") as pipe:
        pool.submit(_send, writing, b"header" + as_zip(sample()))
        assert pipe.read(6) == b"header"  # Which leaves more in the object's buffer.
        assert_is_sample(read(pipe))
    assert os.listdir(tmp_path) == []


@contextlib.contextmanager
def _named_pipe(folder, data):
    """A path that gives `data` to the first who opens it, and to nobody else."""
    with ThreadPoolExecutor(1) as pool:
        if sys.platform == "win32":
            import _winapi
            import msvcrt

            path = rf"\\.\pipe\tensorlift-{uuid.uuid4()}"
            handle = _winapi.CreateNamedPipe(path, _winapi.PIPE_ACCESS_DUPLEX, 0, 1, 0, 0, 0, 0)

            def serve():
                with contextlib.suppress(OSError):  # The reader was first.
                    _winapi.ConnectNamedPipe(handle, False)
                with open(msvcrt.open_osfhandle(handle, 0), "wb") as pipe:
                    pipe.write(data)

            pool.submit(serve)
        else:
            os.mkfifo(path := folder / "pipe")
            pool.submit(_send, path, data)
        yield path


def test_a_named_pipe(tmp_path):
    with _named_pipe(tmp_path, as_zip(sample())) as path:
        assert_is_sample(read(path))


def test_closing_lets_go_of_the_file(tmp_path):
    """Windows cannot remove the folder of a file that is open."""
    (tmp_path / "folder").mkdir()
    path = written(tmp_path / "folder" / "model.pt")
    with tensorlift.safe_open(path, "numpy") as file:
        got = file.get_tensors()
    path.unlink()
    path.parent.rmdir()
    assert_is_sample(got)


def test_a_file_that_changes_while_open_is_an_error(tmp_path):
    path = written(tmp_path / "model.pt")
    with tensorlift.safe_open(path, "numpy") as file:
        os.truncate(path, 1000)
        with pytest.raises(tensorlift.CorruptError, match="while open"):
            file.get_tensor("large")
