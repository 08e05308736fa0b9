"""Times `tensorlift.from_pretrained` beside transformers' own routes to the same device.

It needs transformers and accelerate. The model is a seeded Llama, in safetensors shards.
Prints Markdown on stdout, and exits with 1 on a wrong result.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import machine
import targets
import torch
import transformers
from report import table
from transformers import LlamaConfig, LlamaForCausalLM

import tensorlift

WIDTH, LAYERS = 2048, 10
OURS = "tensorlift.from_pretrained"


def write_model(folder: str, scale: float) -> dict[str, float]:
    """Gives a sum for each tensor."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=max(64, int(8 * WIDTH * scale)),
        hidden_size=WIDTH,
        intermediate_size=11 * WIDTH // 4,
        num_hidden_layers=max(1, round(LAYERS * scale)),
        num_attention_heads=16,
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder, max_shard_size="1GB")
    return sums(model)


def sums(model: Any) -> dict[str, float]:
    return {name: float(t.cpu().view(torch.int32).sum()) for name, t in model.state_dict().items()}


def routes(folder: str, device: torch.device) -> dict[str, Callable[[], Any]]:
    own = LlamaForCausalLM.from_pretrained
    return {
        OURS: lambda: tensorlift.from_pretrained(LlamaForCausalLM, folder, device=device),
        "from_pretrained, then .to": lambda: own(folder).to(device),
        "from_pretrained(device_map=)": lambda: own(folder, device_map=device, use_kernels=False),
    }


def seconds_for(load: Callable[[], Any], device: torch.device, folder: str, cache: str) -> float:
    gc.collect()
    shards = list(Path(folder).glob("*.safetensors"))
    for path in shards:
        machine.set_cache(str(path), cache)
    if machine.has_balloon():
        # Once for the page cache, and once for a device that is simulated.
        machine.recycle_memory(2 * sum(path.stat().st_size for path in shards))
    if device.type == "cuda":
        torch.cuda.empty_cache()
    start = time.perf_counter()
    model = load()
    next(model.parameters())[0].cpu()  # It waits for the device.
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="any but the CPU, where transformers only maps the files")
    add("--scale", type=float, default=1, help="multiplies the model's 2.2 GiB (default: 1)")
    add("--cache", choices=["warm", "cold"], default="warm", help="of the files (default: warm)")
    add("--repeats", type=int, default=7, help="turns for each route (default: 7)")
    add("--dir", type=Path, default="/var/tmp", help="on the disk to test (default: %(default)s)")
    args = parser.parse_args()
    if not (args.scale > 0 and args.repeats > 0):
        parser.error("--scale and --repeats must be positive")
    device = tensorlift.device(args.device)
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        wanted, loads = write_model(folder, args.scale), routes(folder, device)
        for name, load in loads.items():
            if sums(load()) != wanted:
                sys.exit(f"error: {name} gave other weights")
        turns = [
            [seconds_for(each, device, folder, args.cache) for each in loads.values()]
            for _ in range(args.repeats)
        ]
    ours, *theirs = medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    facts = machine.describe(args.dir, ["cpu"]) | {
        "Device": str(device),
        "Cache": args.cache,
        "Versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }
    rows = [[name, f"{seconds:.3f}"] for name, seconds in zip(loads, medians, strict=True)]
    verdict = targets.verdict_of(
        "times the library's faster route", min(theirs) / ours, "at least", 1
    )
    tables = table(["Set-up", ""], facts.items()), table(["Route", "Seconds"], rows)
    print("# from_pretrained", *tables, targets.section([verdict], args.scale), sep="\n\n")


if __name__ == "__main__":
    main()
