"""The manual's complete examples run, and print what their pages say."""

import importlib.util
import os
from pathlib import Path

import manual
import pytest
import torch
from support import cuda_substitute, fake
from support.cuda_substitute import harness
from support.system import require

GUIDE = manual.ROOT / "docs" / "guide.md"
TESTS = Path(__file__).resolve().parents[1]

# By heading, the fixture that gives the machine which the section's reader has.
MACHINES = {
    "My model does not fit in RAM": "with_cuda",
    "My model does not fit on the GPU": "with_cuda",
    "My GPU is not NVIDIA's": "with_directml",
    "Several models share one GPU": "with_cuda",
    "My checkpoint will not load": "with_any",
}


def importing_from(environment, *folders):
    paths = filter(None, [*map(str, folders), environment.get("PYTHONPATH")])
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture
def with_any():
    return os.environ


@pytest.fixture
def with_directml():
    require("linux")
    return importing_from(os.environ, fake.LOOKALIKE_FOLDER, TESTS)


@pytest.fixture
def with_cuda(tmp_path_factory):
    if torch.cuda.is_available() and not cuda_substitute.is_active():
        return os.environ
    harness.skip_if_impossible()
    # Python imports this as it starts, so the example needs no line of the tests' own.
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(f"import {cuda_substitute.__name__}.operators\n")
    return importing_from(cuda_substitute.environment(), folder)


@pytest.mark.parametrize("heading", manual.headings(GUIDE)[1:])
def test_a_section_of_the_guide(heading, request, tmp_path):
    if heading == "Several models share one GPU":
        require("guards")
    manual.follow(GUIDE, heading, tmp_path, request.getfixturevalue(MACHINES[heading]))


def test_gpt2_from_the_hub(tmp_path):
    for package in ("transformers", "fsspec", "huggingface_hub"):
        if importlib.util.find_spec(package) is None:  # Importing it here too would take seconds.
            pytest.skip(f"{package} is not installed")
    manual.follow(manual.ROOT / "docs" / "remote.md", "A model from the hub", tmp_path)
