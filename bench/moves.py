"""Times offload, restore and save beside torch's own ways and the link, on Llama 3.2 3B's shapes.

Prints Markdown on stdout. Exits with 1 on a wrong result; a missed target is only reported. With
--device cpu it only tries itself out: nothing crosses a link, and no target is judged.
Interrupted, it reports what it has.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import interrupt
import machine
import targets
import torch
import workloads
from report import table
from run import device_argument

import tensorlift

LINK_DOWN, LINK_UP = "link: device to pinned memory", "link: pinned memory to device"
PINNED_DOWN, PINNED_UP = "offload, already pinned", "restore, already pinned"
# Each is the time of the first moves over that of the second, and the least that is wanted.
TARGETS = {
    "first offload: times .cpu()": ([".cpu()"], ["first offload"], 8),
    "restore: times .cuda()": ([".cuda()"], ["restore"], 5),
    "pinned cycle: share of the link": ([LINK_DOWN, LINK_UP], [PINNED_DOWN, PINNED_UP], 0.85),
    "save: times torch.save": (["torch.save"], ["save"], 3),
}


class Bench:
    """Each method is one round of some moves, on a model that has never moved before."""

    def __init__(self, device: str, scale: float, folder: Path) -> None:
        dtype, shapes = workloads.WORKLOADS["llama"]
        state = workloads.random_state(shapes(scale), dtype)
        self.state = {str(index): x.to(device) for index, x in enumerate(state.values())}
        self.size_bytes = sum(x.nbytes for x in state.values())
        self.device, self.folder = device, folder
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def model(self) -> torch.nn.Module:
        return torch.nn.ParameterList(x.clone() for x in self.state.values())

    def synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)

    def time(self, name: str, move: Callable[[], object]) -> None:
        self.synchronize()
        start = time.perf_counter()
        move()
        self.synchronize()
        self.seconds[name].append(time.perf_counter() - start)
        print(f"{name}: {self.seconds[name][-1]:.3g} s", file=sys.stderr)

    def check(self, name: str, got: workloads.State) -> None:
        for key, want in self.state.items():
            bits = (x.view(torch.uint8) for x in (got[key], want))
            if got[key].device != want.device or not torch.equal(*bits):
                sys.exit(f"error: after {name}, tensor {key} is wrong")

    def cycle(self, model: torch.nn.Module, down: str, up: str, pin: bool) -> None:
        self.time(down, partial(tensorlift.offload, model, "cpu", pin=pin))
        if left := tensorlift.misplaced(model, "cpu"):
            sys.exit(f"error: after {down}, tensor {left[0]} is still on the device")
        # The same memory may be handed back, where the old bytes would pass for a restore.
        scribbles = [torch.zeros_like(x) for x in self.state.values()]
        del scribbles
        torch.cuda.empty_cache()  # As the offload left it: a restore must pay for its allocations.
        self.time(up, partial(tensorlift.restore, model))
        self.check(up, model.state_dict())

    def torch_moves(self) -> None:
        model = self.model()
        self.time(".cpu()", model.cpu)
        self.time(".cuda()", partial(model.to, self.device))

    def plain_moves(self) -> None:
        self.cycle(self.model(), "first offload", "restore", pin=False)

    def pinned_moves(self) -> None:
        model = self.model()
        self.cycle(model, "first offload, pin=True", "first restore, pin=True", pin=True)
        self.cycle(model, PINNED_DOWN, PINNED_UP, pin=True)

    def link(self) -> None:
        there = torch.empty(self.size_bytes, dtype=torch.uint8, device=self.device)
        host_bytes = min(self.size_bytes, 1024 * machine.MIB)
        host = torch.ones(host_bytes, dtype=torch.uint8, pin_memory=there.is_cuda)
        pairs = [(host[: len(piece)], piece) for piece in there.split(host_bytes)]

        def copy(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

        copy(pairs)  # An idle link takes a moment to reach its full speed.
        self.time(LINK_DOWN, partial(copy, pairs))
        self.time(LINK_UP, partial(copy, [(piece, part) for part, piece in pairs]))

    def saves(self) -> None:
        for name, save, path in (
            ("torch.save", torch.save, self.folder / "theirs.pt"),
            ("save", tensorlift.save, self.folder / "ours.pt"),
            ("save as safetensors", tensorlift.save, self.folder / "ours.safetensors"),
        ):
            self.time(name, partial(save, self.state, path))
            self.check(name, tensorlift.load(path, self.device))
            path.unlink()


def _report(bench: Bench, scale: float) -> str:
    median = {name: statistics.median(times) for name, times in bench.seconds.items()}
    lines = (
        [
            name,
            f"{median[name]:.3g}",
            f"{min(times):.3g} to {max(times):.3g}",
            f"{bench.size_bytes / median[name] / 1e9:.3g}",
        ]
        for name, times in bench.seconds.items()
    )
    verdicts = []
    for name, (theirs, ours, bound) in TARGETS.items():
        measured = None
        if bench.device != "cpu" and {*theirs, *ours} <= median.keys():
            measured = sum(median[move] for move in theirs) / sum(median[move] for move in ours)
        verdicts.append(targets.verdict_of(name, measured, "at least", bound))
    times_table = table(["Move", "Median, s", "Range, s", "GB/s"], lines)
    return f"{times_table}\n\n{targets.section(verdicts, scale)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--device", type=device_argument, default="cuda", help="cuda, cuda:N or cpu (default: cuda)"
    )
    add("--scale", type=float, default=1, help="multiplies the model's 6.4 GB (default: 1)")
    add("--repeats", type=int, default=3, help="timed runs of each move (default: 3)")
    add("--dir", type=Path, default="/dev/shm", help="where to save (default: %(default)s)")
    args = parser.parse_args()
    if not (args.scale > 0 and args.repeats > 0):
        parser.error("--scale and --repeats must be positive")

    interrupt.on_sigterm()
    status = 0
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        bench = Bench(args.device, args.scale, Path(folder))
        rounds = (bench.torch_moves, bench.plain_moves, bench.pinned_moves, bench.link, bench.saves)
        try:
            for moves in rounds * args.repeats:
                moves()
        except KeyboardInterrupt:
            print("error: interrupted", file=sys.stderr)
            status = 1
    facts = machine.describe(args.dir, [args.device]) | {
        "torch": str(torch.__version__),
        "Model": f"{len(bench.state)} tensors, {bench.size_bytes / 1e9:.3g} GB",
        "Repeats": f"{args.repeats}{', cut short' if status else ''}",
    }
    setup = table(["Set-up", ""], facts.items())
    print("# Offload, restore and save", setup, _report(bench, args.scale), sep="\n\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
