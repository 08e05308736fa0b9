"""check.py BUILD_DIR: runs the example on archives made here, and compares it with Python."""

import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from torch.jit._script import script
from torch.jit._trace import trace


class Traced(torch.nn.Module):
    """Tied weights, a strided buffer, a tensor constant and a device literal."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.rand(9)[1::2])
        self.shift = torch.rand(4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        ramp = torch.arange(4, device=x.device)
        return self.second(self.first(x) * self.scale) + self.shift + ramp


class Scripted(torch.nn.Module):
    """Tensors that are in no state_dict."""

    def __init__(self) -> None:
        super().__init__()
        self.plain = torch.rand(4)
        self.pair = (torch.rand(4), [torch.rand(4)])
        self.table = {"key": torch.rand(4)}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.plain + self.pair[0] * self.pair[1][0] - self.table["key"]


def retag_as_cuda(source: Path, target: Path) -> None:
    """Writes the archive that tracing on cuda:0 would have given."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".py"):
                data = data.replace(b'torch.device("cpu")', b'torch.device("cuda:0")')
            elif name.endswith(".pkl"):
                data = data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
            new.writestr(name, data)
    assert b'torch.device("cuda:0")' in target.read_bytes()


def main(build: Path) -> None:
    torch.manual_seed(0)
    x = torch.rand(1, 4)

    def run(name: str, map_location: str) -> subprocess.CompletedProcess[str]:
        command = [build / "run_module", build / name, map_location]
        row = " ".join(map(str, x[0].tolist()))
        return subprocess.run(command, input=row, capture_output=True, text=True, check=False)

    traced, scripted = Traced(), Scripted()
    trace(traced, x).save(build / "traced.pt")
    script(scripted).save(build / "scripted.pt")
    retag_as_cuda(build / "traced.pt", build / "cuda.pt")
    for name, map_location, module in [
        ("traced.pt", "cpu", traced),
        ("scripted.pt", "cpu", scripted),
        ("cuda.pt", "cpu", traced),
        ("cuda.pt", "cuda=cpu", traced),
    ]:
        result = run(name, map_location)
        assert result.returncode == 0, result.stderr
        got = torch.tensor([[float(line) for line in result.stdout.split()]])
        torch.testing.assert_close(got, module(x))
        print(f"{name} with {map_location}: the same as Python")

    # libtorch checks no checksums, so only tensorlift can notice this.
    constant = traced.shift.numpy().tobytes()
    damaged = (build / "traced.pt").read_bytes().replace(constant, constant[::-1])
    (build / "damaged.pt").write_bytes(damaged)
    result = run("damaged.pt", "cpu")
    assert result.returncode == 1, result
    assert "CONSTANTS.c0" in result.stderr, result.stderr
    print("a damaged constant is named")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
