"""Loads and saves of DTensors, on several ranks. ranks.py holds the checks."""

import pytest
from support.system import needs
from support.torchrun import torchrun


@pytest.mark.parametrize(("count", "largest_share"), [(2, 0.55), (3, 0.40), (4, 0.30)])
@needs("linux")
def test_each_rank_reads_its_share(tmp_path, count, largest_share):
    torchrun(count, "modules.ranks", tmp_path)
    shares = {path.stem: float(path.read_text()) for path in sorted(tmp_path.glob("*.share"))}
    print(shares)
    assert len(shares) >= 2 * count
    assert max(shares.values()) < largest_share, shares
