"""Runs a module of the tests on several ranks, with gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path


def torchrun(count, module, *arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*launch, *loopback, "-m", module, *arguments],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-6000:]
