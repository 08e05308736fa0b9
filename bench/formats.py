"""Times GGUF beside the `gguf` package, and the joining of a distributed checkpoint beside torch.

The files are in the page cache. Prints Markdown on stdout, and exits with 1 on a wrong result.
"""

import argparse
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import machine
import numpy as np
import targets
import torch
import torch.distributed.checkpoint as dcp
from report import table
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import tensorlift

MIB = 1 << 20
TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"),
)
WIDTH, RANKS = 4096, 4
COMMAND = Path(sysconfig.get_path("scripts"), "tensorlift")

# What is timed, tensorlift's seconds, the other's seconds, and the ratio that is wanted.
Row = tuple[str, float, float, int]


def race(
    repeats: int,
    size_bytes: int,
    *runners: Callable[[], Any],
    tidy: Callable[[], Any] = lambda: None,
) -> list[float]:
    def seconds_for(run: Callable[[], Any]) -> float:
        tidy()
        if machine.has_balloon():
            machine.recycle_memory(size_bytes)
        start = time.perf_counter()
        _kept = run()
        return time.perf_counter() - start

    turns = [[seconds_for(run) for run in runners] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def require(is_right: bool, what: str) -> None:
    if not is_right:
        sys.exit(f"error: {what} gave another result")


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_dequantising(path: Path, name: str, scale: float, repeats: int) -> Row:
    kind, rows = gguf.GGMLQuantizationType[name], max(1, int(WIDTH * scale))
    shape = gguf.quants.quant_shape_to_byte_shape((rows, WIDTH), kind)
    writer, chance = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    for number in range(4):  # Bytes in this range make scales that are normal numbers.
        writer.add_tensor(f"w{number}", chance.integers(16, 64, shape, np.uint8), raw_dtype=kind)
    finish(writer)

    def ours() -> dict[str, torch.Tensor]:
        return tensorlift.load(path, dtype=torch.bfloat16)

    def theirs() -> dict[str, torch.Tensor]:
        return {
            each.name: torch.from_numpy(gguf.dequantize(each.data, kind)).bfloat16()
            for each in gguf.GGUFReader(path).tensors
        }

    require(all(map(torch.equal, ours().values(), theirs().values())), name)
    return f"{name} to bfloat16", *race(repeats, 24 * rows * WIDTH, ours, theirs), 10


def time_opening(path: Path, scale: float, repeats: int) -> Row:
    tokens = [f"token {number}" for number in range(max(1, int(300_000 * scale)))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("tokens", tokens)
    finish(writer)
    require(tensorlift.safe_open(path).metadata()["tokens"] == tokens, "the metadata")
    runners = (lambda: tensorlift.safe_open(path).metadata()), (lambda: gguf.GGUFReader(path))
    return f"Opening, with {len(tokens):,} strings", *race(repeats, MIB, *runners), 100


def write_share(rank: int, folder: Path, rows: int) -> None:
    """Half of the tensors are cut by rows, as by FSDP2, and half by columns."""
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    torch.manual_seed(rank)
    mesh, shapes = (
        init_device_mesh("cpu", (RANKS,)),
        [(rows, WIDTH), (RANKS * rows, WIDTH // RANKS)],
    )
    state = {
        f"w{i}": DTensor.from_local(torch.rand(shapes[i % 2]), mesh, [Shard(i % 2)])
        for i in range(32)
    }
    dcp.save({"model": state, "epoch": 3}, checkpoint_id=folder / "step")
    torch.distributed.destroy_process_group()


def peak_bytes_of(command: list[Any]) -> int:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        peak = 0
        while child.poll() is None:
            lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) for line in lines if "VmHWM" in line)])
            time.sleep(0.002)
    require(child.returncode == 0, "the command")
    return peak << 10


def time_joining(folder: Path, scale: float, repeats: int) -> tuple[list[Row], int]:
    rows = max(1, int(WIDTH // RANKS * scale))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(write_share, (folder, rows), RANKS)
    command = [COMMAND, "convert", folder / "step", folder / "ours.pt"]

    def ours() -> None:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def theirs() -> None:
        dcp_to_torch_save(folder / "step", folder / "theirs.pt")

    def theirs_durably() -> None:
        theirs()
        with (folder / "theirs.pt").open("rb") as file:
            os.fsync(file.fileno())

    def tidy() -> None:
        for path in folder.glob("*.pt"):
            path.unlink()
        os.sync()

    def check() -> None:
        got, want = (torch.load(folder / name, mmap=True) for name in ("ours.pt", "theirs.pt"))
        require(all(got["model"][k].equal(v) for k, v in want["model"].items()), "the conversion")

    peak_bytes = peak_bytes_of(command)
    theirs()
    check()
    own, plain, durable = race(
        repeats, 1024 * rows * WIDTH, ours, theirs, theirs_durably, tidy=tidy
    )
    work = f"Joining {512 * rows * WIDTH // MIB:,} MiB from {RANKS} ranks"
    return [(work, own, plain, 3), (f"{work}, both flushed", own, durable, 3)], peak_bytes


def gguf_rows(folder: Path, scale: float, repeats: int) -> Iterator[Row]:
    for name in TYPES:
        yield time_dequantising(folder / "model.gguf", name, scale, repeats)
    yield time_opening(folder / "model.gguf", scale, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=["gguf", "distributed"], help="by default, both")
    add("--scale", type=float, default=1, help="multiplies the sizes (default: 1)")
    add("--repeats", type=int, default=5, help="turns for each (default: 5)")
    add("--dir", type=Path, default="/var/tmp", help="on the disk to test (default: %(default)s)")
    args = parser.parse_args()
    if not (args.scale > 0 and args.repeats > 0):
        parser.error("--scale and --repeats must be positive")

    rows, others = [], []
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        if args.only != "distributed":
            rows += gguf_rows(Path(folder), args.scale, args.repeats)
        if args.only != "gguf":
            joins, peak_bytes = time_joining(Path(folder), args.scale, args.repeats)
            rows += joins
            others.append(targets.verdict_of("Joining: MiB of RSS", peak_bytes / MIB, "under", 96))
    verdicts = [
        targets.verdict_of(f"{work}: times faster", theirs / ours, "at least", wanted)
        for work, ours, theirs, wanted in rows
    ]
    times = [[work, f"{ours:.3f}", f"{theirs:.3f}"] for work, ours, theirs, _ in rows]
    print(
        "# Formats",
        table(["Set-up", ""], machine.describe(args.dir, ["cpu"]).items()),
        table(["Work", "tensorlift, s", "The other, s"], times),
        targets.section(verdicts + others, args.scale),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
