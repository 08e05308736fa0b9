"""Everything that the patch could change."""

import gc
import sys

import safetensors
import torch
from safetensors import safe_open  # noqa: F401  The patch replaces such references too.
from safetensors.torch import load_file
from torch.jit._serialization import load as jit_load


def surface():
    gc.collect()  # While a tensor in a temporary file lives, `resize_` stays replaced.
    owners = (torch, torch.cuda, torch.Tensor, torch.nn.Module, torch.UntypedStorage, safetensors)
    functions = (torch.load, torch.save, jit_load, load_file)
    return [
        *(
            {name: id(value) for name, value in vars(owner).items() if callable(value)}
            for owner in (*owners, torch.autocast, torch.random, sys.modules[__name__])
        ),
        *((each.__code__, each.__kwdefaults__, dict(vars(each))) for each in functions),
        list(sys.meta_path),
        dict(torch.nn.modules.module._global_parameter_registration_hooks),
    ]
