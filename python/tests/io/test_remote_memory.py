"""A remote file reaches a device in little RAM. TENSORLIFT_TEST_MODEL_MIB sets its size."""

import os

import pytest
import torch
from support import servers
from support.common import MIB
from support.large import HostGauge

import tensorlift

MODEL_MIB = int(os.environ.get("TENSORLIFT_TEST_MODEL_MIB", "192"))


@pytest.mark.kinds("opaque")
def test_a_remote_file_takes_little_ram(tmp_path, device):
    pytest.importorskip("aiohttp", reason="the remote extra is not installed")
    want = torch.arange(MODEL_MIB * MIB // 8)
    tensorlift.save(want, tmp_path / "model.pt")
    with servers.nginx(tmp_path, tmp_path) as port, HostGauge() as gauge:
        got = tensorlift.load(f"http://{servers.HOST}:{port}/model.pt", device)
    print(f"host RAM rose by {gauge.rise_bytes // MIB} MiB")
    assert gauge.rise_bytes < 128 * MIB
    assert got.device == device
    assert torch.equal(got.cpu(), want)
