"""`optimum-cli export onnx --device DEVICE` on all-MiniLM-L6-v2, then ONNX Runtime on its file.

The command runs in this process, so that a hook can see where the model and its inputs are. The
load is measured up to the model's first call. examples/onnx_io_binding.py runs last.
"""

import contextlib
import runpy
import sys
from pathlib import Path

import onnxruntime
import probe
import torch
from optimum.commands import optimum_cli
from transformers import AutoTokenizer, BertModel

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_io_binding.py"


def export(folder: str, destination: str) -> None:
    load = contextlib.ExitStack()

    def on_first_call(module: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        """Optimum's validation moves the model and the inputs itself, but only after this call."""
        if isinstance(module, BertModel):
            load.close()
            probe.check_placed(module)
        elif isinstance(module, torch.nn.Embedding):
            assert arguments[0].device == module.weight.device, "the inputs stayed behind"
            hook.remove()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(on_first_call)
    options = ["--device", probe.DEVICE, "--task", "feature-extraction", "--model", folder]
    sys.argv = ["optimum-cli", "export", "onnx", *options, destination]
    load.enter_context(probe.loading())
    optimum_cli.main()


def main(folder: str) -> None:
    export(folder, "exported")
    # Of another shape than the export's own inputs, and padded.
    texts = ["Lift off.", "The weights went straight to the device.", "So did the inputs."]
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="np")
    session = onnxruntime.InferenceSession("exported/model.onnx", None, ["CPUExecutionProvider"])
    probe.output("hidden states", session.run(None, dict(inputs))[0])

    sys.argv = [str(EXAMPLE), "cuda" if probe.DEVICE == "cuda" else "cpu"]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


if __name__ == "__main__":  # Optimum validates in a child process, which imports this file.
    main(sys.argv[1])
