"""A handler that catches torch's or safetensors' error catches the patch's."""

import io
import pickle

import pytest
import safetensors
import safetensors.torch
import torch
from support.assemble import as_safetensors, retagged, saved, unzipped, zipped
from support.common import noise, torch_load
from torch.jit._serialization import load as jit_load

import tensorlift

STATE = {"w": noise(100, 50)}
ZIP, LEGACY, SAFETENSORS = saved(STATE), saved(STATE, legacy=True), as_safetensors(STATE)


def error_of(run):
    with pytest.raises(Exception) as caught:  # noqa: PT011 (the callers check the type)
        run()
    return caught.value


def patched_error(run):
    theirs = error_of(run)
    with tensorlift.patch():
        ours = error_of(run)
    assert isinstance(ours, type(theirs)), (ours, theirs)
    assert isinstance(ours, EOFError) <= isinstance(theirs, EOFError | pickle.UnpicklingError)
    return ours


DAMAGED = {
    "empty": b"",
    "web page": b"<html></html>",
    "LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "plain pickle": pickle.dumps({"a": 1}, 2),
    "short zip": ZIP[:100],
    "half a zip": ZIP[:10000],
    "bad opcode": zipped({**unzipped(ZIP), "data.pkl": b"\x80\x02\xff."}),
    "legacy, cut between pickles": LEGACY[:15],
    "legacy, cut in its data": LEGACY[:-9],
}


@pytest.mark.parametrize("name", DAMAGED)
@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("is_path", [False, True])
def test_a_damaged_file(write, name, weights_only, is_path):
    def run():
        data = DAMAGED[name]
        torch.load(write(data) if is_path else io.BytesIO(data), weights_only=weights_only)

    assert isinstance(patched_error(run), tensorlift.Error)


MISUSES = {
    "load None": lambda _: torch_load(None),
    "load a folder": torch_load,
    "load nothing": lambda folder: torch_load(folder / "absent"),
    "jit.load nothing": lambda folder: jit_load(folder / "absent"),
    "jit.load a folder": jit_load,
    "save to a number": lambda _: torch.save(STATE, 3),
    "save to a folder": lambda folder: torch.save(STATE, folder),
    "save in no folder": lambda folder: torch.save(STATE, folder / "absent" / "a.pt"),
    "save no data": lambda _: saved(torch.UntypedStorage(4, device="meta")),
}


@pytest.mark.parametrize("name", MISUSES)
def test_a_misuse(tmp_path, name):
    patched_error(lambda: MISUSES[name](tmp_path))


def test_a_failed_save_keeps_its_errno_and_its_file_name(tmp_path):
    error = patched_error(lambda: torch.save(STATE, tmp_path / "absent" / "a.pt"))
    assert isinstance(error, FileNotFoundError)
    assert (error.errno, error.filename) == (2, str(tmp_path / "absent" / "a.pt"))


def use_closed(path):
    with safetensors.safe_open(path, "pt") as file:
        pass
    file.keys()


SAFETENSORS_CALLS = {
    "open": (SAFETENSORS[:-4], lambda path: safetensors.safe_open(path, "pt")),
    "load_file": (SAFETENSORS[:20], lambda path: safetensors.torch.load_file(path)),
    "load": (b"", lambda path: safetensors.torch.load(path.read_bytes())),
    "device": (SAFETENSORS, lambda path: safetensors.safe_open(path, "pt", "abacus")),
    "option": (SAFETENSORS, lambda path: safetensors.safe_open(path, "pt", backend="abacus")),
    "tensor": (SAFETENSORS, lambda path: safetensors.safe_open(path, "pt").get_tensor("x")),
    "slice": (SAFETENSORS, lambda path: safetensors.safe_open(path, "pt").get_slice("x")),
    "index": (SAFETENSORS, lambda path: safetensors.safe_open(path, "pt").get_slice("w")[100]),
    "array": (SAFETENSORS, lambda path: safetensors.safe_open(path, "np").get_slice("w")[100]),
    "closed": (SAFETENSORS, use_closed),
}


@pytest.mark.parametrize("name", SAFETENSORS_CALLS)
def test_a_call_of_safetensors(write, name):
    data, call = SAFETENSORS_CALLS[name]
    patched_error(lambda: call(write(data, "model.safetensors")))


def test_an_error_and_its_class_reach_another_process():
    error = patched_error(lambda: torch_load(io.BytesIO()))
    copy, cls = pickle.loads(pickle.dumps((error, type(error))))
    assert (type(copy), cls, str(copy)) == (type(error), type(error), str(error))


def test_names_that_only_the_real_safe_open_has(write, monkeypatch):
    class Newer:
        def __init__(self, filename, _framework, _device="cpu", *, option=None):
            self.filename, self.option = filename, option

        def __exit__(self, *_exception):
            closed.append(self.filename)

        def describe(self):
            return self.filename

        def get_slice(self, name):
            return name

    closed, path = [], write(SAFETENSORS)
    monkeypatch.setattr(safetensors, "safe_open", Newer)
    with tensorlift.patch():
        assert hasattr(safetensors.safe_open, "describe")
        with safetensors.safe_open(path, "pt") as file:
            assert file.describe() == path
            assert file.get_slice("w").upper() == "W"
            assert not hasattr(file, "absent")
        real = safetensors.safe_open(path, "pt", option=3)
        assert (real.option, isinstance(real, safetensors.safe_open)) == (3, True)
    assert closed == [path]


def test_a_slice_outlives_its_file(write):
    with tensorlift.patch(), safetensors.safe_open(write(SAFETENSORS), "pt") as file:
        rows = file.get_slice("w")
    assert rows[:2].equal(STATE["w"][:2])


def test_an_absent_gpu_has_the_words_that_applications_look_for(write):
    path = write(retagged(ZIP, "cuda:99"))
    assert "Attempting to deserialize object on" in str(patched_error(lambda: torch_load(path)))
