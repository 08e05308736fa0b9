"""python -m tensorlift."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from support import fake
from support.assemble import retagged, saved
from support.common import HANG_SECONDS, MIB

PROGRAM = """
import json, sys, torch
import neighbour
state = torch.load(sys.argv[1])
torch.save(state, "copy.pt")
print(json.dumps([__name__, sys.argv[2:], str(state.device)]))
sys.exit(3)
"""


def run(folder, *arguments):
    command = [sys.executable, "-m", "tensorlift", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=HANG_SECONDS)


@pytest.mark.parametrize("form", ["script", "module", "command"])
def test_a_program_runs_as_under_python(tmp_path, write, monkeypatch, form):
    control = "\x1b" if os.name == "posix" else "\x9b"  # Windows allows only the second in a name.
    folder = "." if form == "module" else "bin"
    write(PROGRAM.encode(), f"{folder}/program.py").chmod(0o755)
    write(b"", f"{folder}/neighbour.py")
    write(retagged(saved(torch.zeros(MIB)), "cuda:0"), f"m{control}.pt")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PATHEXT", ".py")
    program = {"script": ["bin/program.py"], "module": ["-m", "program"], "command": ["program.py"]}
    own = ["--device", "x", "-m", "--", "--report"]

    result = run(tmp_path, "--device", "cpu", "--report", *program[form], f"m{control}.pt", *own)

    assert result.returncode == 3, result.stderr
    assert json.loads(result.stdout) == ["__main__", own, "cpu"]
    assert re.search(r"load m\S+\.pt: 4\.0 MiB to cpu in [\d.]+ s, [\d.]+ GB/s", result.stderr)
    assert "save copy.pt: 4.0 MiB" in result.stderr
    assert re.search(r"peak host RAM: [\d,.]+ MiB", result.stderr)
    assert control not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "give a script"),
        (["absent.py"], 2, "no script or command named 'absent.py'"),
        (["--device", "cuda:99", "-m", "this"], 1, "is not available"),
    ],
)
def test_a_bad_command_line_gets_a_message(tmp_path, arguments, status, words):
    result = run(tmp_path, *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def lookalike(monkeypatch, device):  # `device` skips where it cannot be built.
    for folder in (fake.LOOKALIKE_FOLDER, fake.LOOKALIKE_FOLDER.parents[1]):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.mark.kinds("directml")
@pytest.mark.parametrize("ending", ["", ".cuda()"])
def test_a_run_that_never_reaches_the_device_is_told_so(tmp_path, write, lookalike, ending):
    program = write(f"import torch; torch.nn.Linear(2, 2){ending}".encode(), "a.py")
    result = run(tmp_path, "--device", "dml", program)
    assert result.returncode == 0, result.stderr
    assert bool(re.search(r'nothing on dml.*model\.to\("cuda"\)', result.stderr)) == (not ending)


@pytest.mark.kinds("directml")
def test_the_report_says_what_was_streamed_and_which_budget_to_raise(tmp_path, write, lookalike):
    program = """if True:
        import torch
        def main():
            model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, False) for _ in range(8)))
            model.cuda()(torch.ones(1, 512))
        main()
    """
    budgets = ["--device-budget", "3MiB", "--cache-budget", "2MiB", "--host-budget", "1MiB"]
    result = run(tmp_path, "--device", "dml", *budgets, "--report", write(program.encode(), "a.py"))
    assert result.returncode == 0, result.stderr
    weights = "2.0 MiB resident, 6.0 MiB streamed, of which 2.0 MiB cached; read 6.0 MiB, waited"
    assert weights in result.stderr
    assert "device budget of 8,388,608 bytes" in result.stderr
    assert "cache budget of 6,291,456" in result.stderr
