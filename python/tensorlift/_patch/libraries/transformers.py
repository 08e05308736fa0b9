"""transformers. Tested with 4.57.6 and 5.27.1."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..edits import Edits
from ..imports import ModuleEdit
from .warm_up import skip_where_harmful

TAKES_DTYPE_FROM = (4, 56)  # Before, `from_pretrained` knew only `torch_dtype`.

# It looks for ready-made kernels at each load, `train()` and `eval()`, and refuses other devices.
_HAVE_KERNELS = ("cpu", "cuda", "mps", "neuron", "npu", "tpu", "xpu")


def prepare_for(device: torch.device, root: torch.nn.Module) -> None:
    """For the models in `root`, which are about to go to that device without the patch."""
    for model in root.modules():
        if device.type not in _HAVE_KERNELS and hasattr(model, "set_use_kernels"):
            model.set_use_kernels(False)  # type: ignore[operator]


def _kernelize(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except ValueError as error:
        if "Unsupported device type" not in str(error):
            raise


def _edit(edits: Edits, module: ModuleType) -> None:
    skip_where_harmful("caching_allocator_warmup", edits, module)
    if hasattr(module, "kernelize"):
        edits.wrap(module, "kernelize", _kernelize)


EDITS: dict[str, ModuleEdit] = {"transformers.modeling_utils": _edit}
