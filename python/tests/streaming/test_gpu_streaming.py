"""stream_weights on a GPU or on the substitute, whose kernels wait in its queues."""

import pytest
import torch
from support.gpus import allocated
from support.streaming import LAYER_BYTES, is_streamed, resident, sample_input, streamed

import tensorlift


@pytest.mark.parametrize("layers", [1, 6])
def test_outputs_within_the_budget(path, layers):
    x = sample_input("cuda")
    with torch.no_grad():
        want = [resident(path, "cuda")(x, detour).cpu() for detour in (None, 3, None, 8)]
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    model, stream = streamed(path, "cuda", layers)
    with stream, torch.no_grad():
        got = [model(x, detour) for detour in (None, 3, None, 8)]  # Nothing waits between them.
        assert [a.cpu().equal(b) for a, b in zip(got, want, strict=True)] == [True] * 4
    del got
    assert torch.cuda.max_memory_allocated() - before < (layers + 0.5) * LAYER_BYTES
    assert allocated() == before


def test_by_default_a_model_that_fits_is_loaded(path):
    tensorlift.stream_weights(model := resident(path), path, device="cuda")
    assert not any(map(is_streamed, model.parameters()))
    assert all(each.is_cuda for each in model.parameters())
