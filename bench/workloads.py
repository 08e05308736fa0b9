"""The benchmark's checkpoints: their shapes, their files, and the digest that checks a load.

As a program, it writes a workload's files ahead of the benchmarks that read them.
"""

import argparse
import hashlib
import json
import math
import os
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

Shapes = dict[str, tuple[int, ...]]
State = dict[str, torch.Tensor]

FOLDER = Path(__file__).parent.parent / "build" / "bench-data"

_BLOCK_BYTES = 4096
_SUMMED_FROM_BYTES = 1 << 20  # Below this, the calls cost more than the sums save.


@dataclass(frozen=True)
class Workload:
    """One state dict, on disk in both formats."""

    name: str
    files: dict[str, str]  # By format: "pt" or "safetensors".
    tensors: int
    data_bytes: int
    digest: str
    bfloat16_digest: str  # Of `comparable_cast`.


def _scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def _large(scale: float) -> Shapes:
    return {f"layers.{i}.weight": (_scaled(4096, scale), 4096) for i in range(16)}


def _tiny(count: int) -> Shapes:
    return {f"layers.{i}.weight": (32, 32) for i in range(count)}


def _llama(scale: float) -> Shapes:
    """The embedding and the 28 layers of Llama 3.2 3B."""
    layer = {
        "self_attn.q_proj": (3072, 3072),
        "self_attn.k_proj": (1024, 3072),
        "self_attn.v_proj": (1024, 3072),
        "self_attn.o_proj": (3072, 3072),
        "mlp.gate_proj": (8192, 3072),
        "mlp.up_proj": (8192, 3072),
        "mlp.down_proj": (3072, 8192),
        "input_layernorm": (3072,),
        "post_attention_layernorm": (3072,),
    }
    shapes: Shapes = {"embed_tokens": (128256, 3072)}
    for i in range(28):
        shapes |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
    return {
        f"model.{name}.weight": (_scaled(rows, scale), *rest)
        for name, (rows, *rest) in shapes.items()
    }


# `small` and `many` differ only in their count, so that their times per tensor compare.
WORKLOADS: dict[str, tuple[torch.dtype, Callable[[float], Shapes]]] = {
    "large": (torch.float32, _large),
    "small": (torch.float32, lambda scale: _tiny(_scaled(20_000, scale))),
    "many": (torch.float32, lambda scale: _tiny(_scaled(200_000, scale))),
    "llama": (torch.bfloat16, _llama),
}


def _checksum(tensor: torch.Tensor) -> int:
    """The CRC of a large tensor's blocks, each summed on its own device at the speed of memory."""
    data = tensor.reshape(-1).view(torch.uint8)
    if len(data) < _SUMMED_FROM_BYTES:
        return zlib.crc32(data.cpu().numpy())
    if data.data_ptr() % 8 or data.storage_offset() % 8:
        data = data.clone()
    whole_bytes = len(data) - len(data) % _BLOCK_BYTES
    sums = data[:whole_bytes].view(torch.int64).view(-1, _BLOCK_BYTES // 8).sum(dim=1)
    return zlib.crc32(data[whole_bytes:].cpu().numpy(), zlib.crc32(sums.cpu().numpy()))


def digest(state: State) -> str:
    """Covers every name, dtype, shape and byte, and not the order, which differs by format."""
    total = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        total.update(f"{name} {tensor.dtype} {tuple(tensor.shape)} {_checksum(tensor)}\n".encode())
    return total.hexdigest()


def comparable_cast(state: State) -> State:
    """To bfloat16, in place if it can be. Random bits hold NaNs, which have no one right cast."""
    return {name: tensor.cpu().bfloat16().nan_to_num_() for name, tensor in state.items()}


def random_state(shapes: Shapes, dtype: torch.dtype) -> State:
    # Raw bits are quick to make, and no file system can compress them.
    generator = np.random.PCG64(0)
    state = {}
    for name, shape in shapes.items():
        size_bytes = math.prod(shape) * dtype.itemsize
        bits = generator.random_raw(math.ceil(size_bytes / 8)).view(np.uint8)[:size_bytes]
        state[name] = torch.from_numpy(bits).view(dtype).view(shape)
    return state


def prepare(name: str, scale: float, folder: Path) -> Workload:
    """Returns the workload, after writing its files unless an earlier run left them in `folder`."""
    dtype, make_shapes = WORKLOADS[name]
    shapes = make_shapes(scale)
    # Named after the content, so that a changed definition never meets a stale file.
    stem = f"{name}-{zlib.crc32(json.dumps([str(dtype), shapes]).encode()):08x}"
    pt, safetensors, expected = (folder / f"{stem}.{e}" for e in ("pt", "safetensors", "json"))
    if not all(path.exists() for path in (pt, safetensors, expected)):
        print(f"Writing the files of {name} in {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        expected.unlink(missing_ok=True)  # Written last: it marks the other two as complete.
        state = random_state(shapes, dtype)
        torch.save(state, pt)
        save_file(state, safetensors, metadata={"format": "pt"})
        digests = {"digest": digest(state), "bfloat16_digest": digest(comparable_cast(state))}
        expected.write_text(json.dumps(digests))
    return Workload(
        name=name,
        files={"pt": str(pt), "safetensors": str(safetensors)},
        tensors=len(shapes),
        data_bytes=sum(map(math.prod, shapes.values())) * dtype.itemsize,
        **json.loads(expected.read_text()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--dir", type=Path, default=FOLDER)
    args = parser.parse_args()
    for path in prepare(args.workload, args.scale, args.dir).files.values():
        with open(path, "rb") as file:
            os.fsync(file.fileno())


if __name__ == "__main__":
    main()
