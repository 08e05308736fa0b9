"""load_into for DTensors, with torchrun and gloo on loopback. ranks.py holds the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.system import needs


@pytest.mark.parametrize(("count", "largest_share"), [(2, 0.55), (4, 0.30)])
@needs("linux")
def test_each_rank_reads_its_share(tmp_path, count, largest_share):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *loopback, "-m", "modules.ranks", tmp_path],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    shares = {path.stem: float(path.read_text()) for path in sorted(tmp_path.glob("*.share"))}
    print(shares)
    assert len(shares) >= 2 * count
    assert max(shares.values()) < largest_share, shares
