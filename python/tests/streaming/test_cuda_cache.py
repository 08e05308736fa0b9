"""The cache of streamed weights is pinned on an NVIDIA GPU."""

import torch
from support import cuda_substitute as substitute
from support.streaming import LAYER_BYTES, resident, sample_input, settle, streamed

import tensorlift


def test_it_is_pinned_within_its_budget_until_the_stream_is_closed(path):
    model, stream = streamed(path, "cuda", layers=1, cache_budget=12 * LAYER_BYTES)
    with stream, torch.no_grad():
        tensorlift.empty_cache()
        before = substitute.count("pinned_bytes")
        model(sample_input("cuda"))
        settle()
        tensorlift.empty_cache()
        assert substitute.count("pinned_bytes") - before == 12 * LAYER_BYTES
    tensorlift.empty_cache()
    assert substitute.count("pinned_bytes") == before


def test_it_works_where_nothing_can_be_pinned(path):
    x = sample_input("cuda")
    want = resident(path, "cuda")(x).cpu()
    model, _ = streamed(path, "cuda", layers=1, cache_budget=12 * LAYER_BYTES)
    with substitute.refusing_pins():
        assert model(x).cpu().equal(want)
        settle()
