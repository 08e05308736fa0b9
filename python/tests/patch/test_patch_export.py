"""What an ONNX export needs of the patch: a trace on the device, and a check in a child process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import tensorlift

INPUT = torch.tensor([1.0, 2.0])

needs_tracer = pytest.mark.skipif(
    not hasattr(torch.jit, "_get_trace_graph"), reason="this torch exports without tracing"
)


class Affine(torch.nn.Module):
    """Two of its tensors are not in its state_dict."""

    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]).to(device))
        self.register_buffer("unsaved", torch.tensor([10.0, 20.0]).to(device), persistent=False)
        self.plain = torch.tensor([100.0, 200.0]).to(device)

    def forward(self, x):
        return x * self.weight + self.unsaved + self.plain


@needs_tracer
@pytest.mark.kinds("directml")
def test_tensors_without_storage_become_constants_of_a_trace(device):
    model = Affine(device)
    unsaved, plain = model.unsaved, model.plain
    with pytest.raises(RuntimeError, match="Unsupported value kind"):
        torch.jit._get_trace_graph(model, INPUT.to(device))
    with tensorlift.patch(device):
        graph, result = torch.jit._get_trace_graph(model, INPUT)
    constants = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    assert [each.tolist() for each in constants if torch.is_tensor(each)] == [[10, 20], [100, 200]]
    assert result.cpu().tolist() == [112, 226]
    assert model.unsaved is unsaved
    assert model.plain is plain


@needs_tracer
@pytest.mark.kinds("directml")
def test_a_trace_that_fails_leaves_the_model_as_it_was(device):
    model = Affine(device)
    unsaved = model.unsaved
    with tensorlift.patch(device), pytest.raises(RuntimeError, match="must match"):
        torch.jit._get_trace_graph(model, torch.ones(3))
    model(INPUT.to(device))  # A hook that was left behind would replace the buffer now.
    assert model.unsaved is unsaved


def run_in_child(model, weight):
    result = model(INPUT.to("dml:0"))
    is_tied = weight is model.weight and isinstance(weight, torch.nn.Parameter)
    return str(result.device), result.cpu().tolist(), is_tied, weight.requires_grad


@pytest.mark.kinds("directml")
def test_a_child_process_gets_the_model_and_the_patch(device):
    model = Affine(device)
    with (
        tensorlift.patch(device),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        seen = pool.submit(run_in_child, model, model.weight).result(timeout=120)
    assert seen == (str(device), [112, 226], True, True)
