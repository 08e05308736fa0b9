"""Times passes of a model that is larger than its budget, beside the limit and other offloaders.

The limit is the longer of the resident model's pass, and the streamed bytes over the disk's direct
rate or, if that is slower, the link's. Every file is cold for every pass. accelerate and diffusers
take part where they are installed. Prints Markdown on stdout, and exits with 1 on a wrong result.
"""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ceilings
import machine
import targets
import torch
from report import table
from run import device_argument
from torch import nn

import tensorlift

WIDTH, HIDDEN = 2048, 5632
BLOCKS = 10
SHARES = (0.1, 0.25, 0.5, 0.75, 0.9)  # Of the model, as the budget.
JUDGED_SHARE = 0.5
COMPUTE_OVER_READ = 3  # In the case where computing dominates, at that share.
PASSES = 3


class Block(nn.Module):
    """The weights of a Llama layer."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False) for _ in range(4)))
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(WIDTH, HIDDEN, False)
        self.down = nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(x + self.attention(x))
        return x + self.down(self.gate(x).sigmoid() * self.up(x))


class Model(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def _accelerate(model: Model, folder: Path, device: str) -> None:
    from accelerate import disk_offload

    disk_offload(model, folder, torch.device(device))


def _diffusers(model: Model, folder: Path, device: str) -> None:
    from diffusers.hooks import apply_group_offloading

    options = {"num_blocks_per_group": 1, "use_stream": device != "cpu"}
    apply_group_offloading(model, device, offload_to_disk_path=str(folder), **options)


PEERS = {"accelerate": _accelerate, "diffusers": _diffusers}


class Bench:
    def __init__(self, device: str, blocks: int, repeats: int, folder: Path) -> None:
        self.device, self.blocks, self.repeats, self.folder = device, blocks, repeats, folder
        self.path = folder / "model.pt"
        torch.manual_seed(0)
        self.resident = Model(blocks).to(device)
        tensorlift.save(self.resident.state_dict(), self.path)
        self.size_bytes = sum(each.nbytes for each in self.resident.parameters())
        ways = [
            ceilings.into_slots(str(self.path), "", **each) for each in ceilings.INTO_SLOTS["cold"]
        ]
        self.direct_read = min(ways, key=lambda way: statistics.median(map(self.time, [way] * 3)))

    def time(self, work: Callable[[], object]) -> float:
        for path in filter(Path.is_file, self.folder.rglob("*")):
            machine.evict(str(path))
        start = time.perf_counter()
        work()
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - start

    def passes(self, model: Model, x: torch.Tensor) -> float:
        """They follow one that is checked, with no pause in which a thread could read ahead."""
        want = self.resident(x)
        if not model(x).equal(want):
            sys.exit("error: a streamed model's output is not the resident one's")
        return statistics.mean(self.time(lambda: model(x)) for _ in range(PASSES))

    def best_rate(self) -> float:
        """In bytes per second."""
        path, seconds = str(self.path), self.time(self.direct_read)
        if self.device != "cpu":
            seconds = max(seconds, self.time(ceilings.pinned_copy(path, self.device)))
        return self.size_bytes / seconds

    def tokens(self, count: int) -> torch.Tensor:
        return torch.randn(count, WIDTH).to(self.device)

    def cases(self) -> dict[str, torch.Tensor]:
        wanted = COMPUTE_OVER_READ * self.size_bytes * (1 - JUDGED_SHARE) / self.best_rate()
        x = self.tokens(16)
        while self.time(lambda: self.resident(x)) < wanted / 1.2:  # noqa: B023
            x = self.tokens(len(x) * 3 // 2)
        return {"reading": self.tokens(1), "computing": x}

    def ours(self, x: torch.Tensor, share: float) -> dict[str, float]:
        """Each figure is a median. The three take turns, since the machine's speed drifts."""
        with tensorlift.deferred():
            model = Model(self.blocks)
        budget = max(int(self.size_bytes * share), 4 * WIDTH * (HIDDEN + 2 * self.blocks))
        with tensorlift.stream_weights(
            model, self.path, device=self.device, device_budget=budget
        ) as stream:
            streamed_bytes = stream.stats().streamed_bytes
            rounds = [
                (
                    streamed_bytes / self.best_rate(),
                    self.time(lambda: self.resident(x)),
                    self.passes(model, x),
                )
                for _ in range(self.repeats)
            ]
        read, compute, seconds = map(statistics.median, zip(*rounds, strict=True))
        return {"read": read, "compute": compute, "limit": max(read, compute), "seconds": seconds}

    def peers(self, cases: dict[str, torch.Tensor]) -> dict[str, dict[str, float]]:
        found: dict[str, dict[str, float]] = {case: {} for case in cases}
        for name in filter(importlib.util.find_spec, PEERS):
            with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                with tensorlift.deferred():
                    model = Model(self.blocks)
                tensorlift.load_into(model, self.path)
                PEERS[name](model, Path(folder), self.device)
                for case, x in cases.items():
                    found[case][name] = self.passes(model, x)
        return found


def _report(results: dict[str, Any], device: str, scale: float) -> str:
    lines, verdicts = [], []
    for case, result in results.items():
        for row in result["ours"]:
            times = (f"{row[key]:.3f}" for key in ("read", "compute", "seconds"))
            share = row["limit"] / row["seconds"]
            lines.append([case, "tensorlift", f"{row['share']:.0%}", *times, f"{share:.0%}"])
        lines += [[case, peer, "", "", "", f"{t:.3f}", ""] for peer, t in result["peers"].items()]
        (row,) = (row for row in result["ours"] if row["share"] == JUDGED_SHARE)
        title, bound = f"{case}, {result['tokens']} tokens", 0.85 if device == "cpu" else 0.9
        share = row["limit"] / row["seconds"]
        verdicts.append(
            targets.verdict_of(f"{title}: share of the limit", share, "at least", bound)
        )
        if device != "cpu":
            theirs = result["peers"].get("accelerate")
            gain = theirs and theirs / row["seconds"]
            verdicts.append(targets.verdict_of(f"{title}: times accelerate", gain, "at least", 3))
    header = ["Dominant", "Tool", "Budget", "Read, s", "Compute, s", "Pass, s", "Of the limit"]
    return f"{table(header, lines)}\n\n{targets.section(verdicts, scale)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=device_argument, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--scale", type=float, default=1, help="multiplies the model's 2 GB (default: 1)")
    add("--repeats", type=int, default=5, help="rounds for each budget (default: 5)")
    add("--sweep", action="store_true", help="try five budgets, and not only half the model")
    add(
        "--threads",
        type=int,
        default=max(1, machine.CORES - 1),
        help="torch's (default: all but 1)",
    )
    add("--dir", type=Path, default="/var/tmp", help="on the disk to test (default: %(default)s)")
    add("--json", type=Path, help="also write the results there, for streaming_chart.py")
    args = parser.parse_args()
    if not (args.scale > 0 and args.repeats > 0 and args.threads > 0):
        parser.error("--scale, --repeats and --threads must be positive")

    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory(dir=args.dir) as folder, torch.no_grad():
        bench = Bench(args.device, max(1, round(BLOCKS * args.scale)), args.repeats, Path(folder))
        cases, shares = bench.cases(), SHARES if args.sweep else [JUDGED_SHARE]
        results: dict[str, Any] = {
            case: {"tokens": len(x), "ours": [{"share": s, **bench.ours(x, s)} for s in shares]}
            for case, x in cases.items()
        }
        for case, times in bench.peers(cases).items():
            results[case]["peers"] = times
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    facts = machine.describe(args.dir, [args.device]) | {
        "torch": f"{torch.__version__}, {args.threads} threads",
        "Model": f"{bench.size_bytes / 1e9:.3g} GB of float32, in a .pt file",
    }
    setup = table(["Set-up", ""], facts.items())
    print("# Streaming", setup, _report(results, args.device, args.scale), sep="\n\n")


if __name__ == "__main__":
    main()
