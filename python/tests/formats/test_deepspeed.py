"""Folders that DeepSpeed writes, against its zero_to_fp32.py. scripts/check-formats installs it."""

import importlib.util

import pytest
from support.compare import assert_same
from support.torchrun import torchrun

import tensorlift

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_stage(tmp_path, ranks):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    torchrun(ranks, "formats.deepspeed_ranks", tmp_path)
    folders = sorted(tmp_path.iterdir())
    assert len(folders) == 6
    for folder in folders:
        got, want = tensorlift.load(folder), get_fp32_state_dict_from_zero_checkpoint(folder)
        assert list(got) == list(want), folder.name
        for name, values in want.items():
            assert_same({name: got[name]}, {name: values.detach()}, exact=False)
        assert got["head.weight"] is got["0.weight"]
