"""stream_weights on a GPU or on the substitute, whose kernels wait in its queues."""

import pytest
import torch
from support.gpus import allocated
from support.streaming import (
    LAYER_BYTES,
    WIDTH,
    Stack,
    is_streamed,
    resident,
    sample_input,
    streamed,
)

import tensorlift


@pytest.mark.parametrize("cached_layers", [0, 5])
@pytest.mark.parametrize("layers", [1, 6])
def test_outputs_within_the_budget(path, layers, cached_layers):
    x = sample_input("cuda")
    with torch.no_grad():
        want = [resident(path, "cuda")(x, detour).cpu() for detour in (None, 3, None, 8)]
    before = allocated()
    torch.cuda.reset_peak_memory_stats()
    model, stream = streamed(path, "cuda", layers, cache_budget=cached_layers * LAYER_BYTES)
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


@pytest.mark.parametrize("cached_layers", [0, 12])
def test_a_weight_waits_for_the_kernels_that_last_used_its_memory(path, cached_layers):
    model, _ = streamed(path, "cuda", layers=1, cache_budget=cached_layers * LAYER_BYTES)
    for _ in range(2):
        for got, want in zip(model.layers, Stack().layers, strict=True):
            torch.cuda._sleep(10_000_000)
            # They are freed with their kernels still queued, and the next weight gets the memory.
            [torch.empty(WIDTH, WIDTH, device="cuda").fill_(7) for _ in range(4)]
            assert got.weight.cpu().equal(want.weight)


def test_models_share_the_patchs_budget():
    x = sample_input("cuda")
    with torch.no_grad():
        want = [Stack(seed=seed).cuda()(x).cpu() for seed in range(3)]
        before = allocated()
        torch.cuda.reset_peak_memory_stats()
        with tensorlift.patch("cuda", device_budget=14 * LAYER_BYTES):
            models = [Stack(seed=seed).cuda() for seed in range(3)]
            for model, output in zip(models * 2, want * 2, strict=True):
                assert model(x).cpu().equal(output)
    assert torch.cuda.max_memory_allocated() - before < 14.5 * LAYER_BYTES
