"""from_pretrained and prefetch on a GPU, or on the substitute."""

import pytest
import torch
from support.pretrained import (
    LAYER_BYTES,
    Pretrained,
    assert_equal_models,
    checkpoint,
    write_checkpoint,
)

import tensorlift


@pytest.mark.parametrize("budget", [None, 7 * LAYER_BYTES])
def test_the_result_is_the_librarys(tmp_path, budget):
    path = write_checkpoint(tmp_path, "slices")
    got = tensorlift.from_pretrained(Pretrained, path, device="cuda", device_budget=budget)
    assert_equal_models(got, Pretrained.from_pretrained(path), "cuda:0")


def test_prefetched_tensors_are_ready_on_any_stream(tmp_path):
    want = checkpoint()
    with tensorlift.safe_open(write_checkpoint(tmp_path, "torch")) as file:
        loader = file.prefetch({**dict.fromkeys(want), "embed": slice(3, 9)}, device="cuda")
    want["embed"] = want["embed"][3:9]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [(t.is_cuda, t.cpu().equal(want[name])) for name, t in loader] == [(True, True)] * 14
