"""How a build gets a library that the system lacks. A file stands in for the release's URL."""

import hashlib
import io
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from support.system import needs

pytestmark = [needs("linux"), pytest.mark.skipif(not shutil.which("cmake"), reason="it runs CMake")]
MODULE = Path(__file__).parents[3] / "cmake" / "Pinned.cmake"


@pytest.fixture
def release(tmp_path):
    path = tmp_path / "server" / "v1.0.tar.gz"
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("any-name/fmt.h"), io.BytesIO())
    return path


@pytest.fixture
def fetch(tmp_path, release, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_SOURCES", str(tmp_path / "my copies"))
    (tmp_path / "my copies").mkdir()
    digest = hashlib.sha256(release.read_bytes()).hexdigest()
    (script := tmp_path / "fetch.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        include("{MODULE}")
        set(PROJECT_BINARY_DIR "{tmp_path}/my build")
        set(pinned_fmt 1.0 {release.as_uri()} {digest} for-apt for-dnf for-brew for-vcpkg)
        if(HOST)
          set(CMAKE_HOST_${{HOST}} TRUE)
        endif()
        tensorlift_fetch(fmt folder)
        message("${{folder}}")""")

    def run(*options, status=0):
        result = subprocess.run(["cmake", *options, "-P", script], capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return " ".join(result.stderr.split())

    return run


def test_a_release_is_fetched_once(fetch, release):
    folder = fetch()
    assert Path(folder, "fmt.h").exists()
    release.unlink()
    assert fetch() == folder


def test_a_local_archive_spares_the_fetch(fetch, release, tmp_path):
    release.rename(tmp_path / "my copies" / "fmt-1.0.tar.gz")
    assert Path(fetch(), "fmt.h").exists()


def test_a_local_folder_is_used_in_place(fetch, tmp_path):
    (folder := tmp_path / "my copies" / "fmt-1.0").mkdir()
    assert fetch() == str(folder)


def test_a_changed_release_is_refused_and_leaves_nothing(fetch, release):
    right = release.read_bytes()
    release.write_bytes(right + b"\0")
    assert "has the SHA-256" in fetch(status=1)
    release.write_bytes(right)
    assert Path(fetch(), "fmt.h").exists()


@pytest.mark.parametrize(
    ("host", "remedy"), [("WIN32", "vcpkg install for-vcpkg"), ("APPLE", "brew install for-brew")]
)
def test_a_failure_names_the_remedy_of_the_platform(fetch, release, host, remedy):
    release.unlink()
    message = fetch(f"-DHOST={host}", status=1)
    assert remedy in message
    assert "TENSORLIFT_SOURCES" in message
    assert "my copies/fmt-1.0.tar.gz" in message
    assert "apt-get" not in message


def test_fetching_can_be_forbidden(fetch):
    assert "forbids" in fetch("-DTENSORLIFT_LIBRARIES=system", status=1)


@pytest.mark.parametrize("folder", [".", "/absent"])
def test_a_wrong_folder_of_copies_is_not_ignored(fetch, monkeypatch, folder):
    monkeypatch.setenv("TENSORLIFT_SOURCES", folder)
    assert f"absolute path of a folder: {folder}" in fetch(status=1)
