"""Gives ONNX Runtime tensors that tensorlift loaded, where they lie, through I/O binding.

    python examples/onnx_io_binding.py [cpu|cuda]

It needs onnx and onnxruntime, or onnxruntime-gpu for CUDA.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy
import onnx.parser
import onnxruntime
import torch

import tensorlift

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}

# The weights are inputs of the graph, so the ONNX file holds none.
LINEAR = """
<ir_version: 8, opset_import: ["" : 17]>
linear (float[N, I] x, float[O, I] weight, float[O] bias) => (float[N, O] y) {
    y = Gemm <transB = 1> (x, weight, bias)
}
"""


def bind(method: Callable[..., None], name: str, tensor: torch.Tensor) -> None:
    """Binds `tensor` by its address, so keep it alive for as long as the binding."""
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"{name} must be a contiguous float32 tensor")
    place = tensor.device
    method(name, place.type, place.index or 0, numpy.float32, tensor.shape, tensor.data_ptr())


def main(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "linear.pt")
        torch.save(torch.nn.Linear(1024, 512).state_dict(), path)
        weights = tensorlift.load(path, map_location=device)

    graph = onnx.parser.parse_model(LINEAR).SerializeToString()
    session = onnxruntime.InferenceSession(graph, providers=[PROVIDERS[device]])
    x, y = torch.randn(4, 1024, device=device), torch.empty(4, 512, device=device)
    binding = session.io_binding()
    for name, tensor in {"x": x, **weights}.items():
        bind(binding.bind_input, name, tensor)
    bind(binding.bind_output, "y", y)

    def run_and_check() -> None:
        # Reading this back also waits for torch's stream, which ONNX Runtime knows nothing of.
        expected = torch.nn.functional.linear(x, **weights).cpu()
        session.run_with_iobinding(binding)
        torch.testing.assert_close(y.cpu(), expected, rtol=0, atol=1e-2)  # CUDA may use TF32.

    run_and_check()
    # Had binding made a copy, ONNX Runtime would go on computing with the old values.
    for name, tensor in weights.items():
        tensor.add_(1)
        run_and_check()
        print(f"ONNX Runtime reads {name} in place, at {tensor.data_ptr():#x} on {tensor.device}")


if __name__ == "__main__":
    default = "cuda" if torch.cuda.is_available() else "cpu"
    main(sys.argv[1] if len(sys.argv) > 1 else default)
