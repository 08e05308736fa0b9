"""Runs three models in turn with the device memory of one, and checks the result on the CPU."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn

import tensorlift

# Where each model waits: in host RAM, in a temporary file, or in its own checkpoint.
STAGES = {"encoder": "cpu", "denoiser": "disk", "decoder": "source"}
WIDTH = 1024


def build() -> nn.Module:
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(4))
    return nn.Sequential(*blocks)


def write_checkpoints(folder: Path, x: torch.Tensor) -> torch.Tensor:
    """Stands in for a download. Returns what the three models make of `x`."""
    for name in STAGES:
        model = build()
        tensorlift.save(model.state_dict(), folder / f"{name}.pt")
        x = model(x)
    return x


def prepare(path: Path, device: torch.device, to: str) -> nn.Module:
    with tensorlift.deferred():  # The weights never exist in RAM.
        model = build()
    tensorlift.load_into(model, path, device=device)
    tensorlift.offload(model, to)
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument(
        "--device", default=default, help="cuda, dml, cpu... (default: %(default)s)"
    )
    device = tensorlift.device(parser.parse_args().device)

    x = torch.rand(2, WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        expected = write_checkpoints(Path(folder), x)
        models = {
            name: prepare(Path(folder, f"{name}.pt"), device, STAGES[name]) for name in STAGES
        }
        size_bytes = sum(weight.nbytes for weight in models["encoder"].parameters())
        print(f"Three models of {size_bytes >> 20} MiB each take turns on {device}")
        x = x.to(device)
        for name, model in models.items():
            with tensorlift.on_device(model):
                x = model(x)
            print(f"The {name} ran, and went back to {STAGES[name]!r}")
    if not torch.allclose(x.cpu(), expected, atol=1e-3):
        raise SystemExit("The result differs from the CPU's.")
    print("The result matches the CPU's.")


if __name__ == "__main__":
    main()
