"""diffusers. Tested with 0.43.0."""

import functools

from ..imports import ModuleEdit
from .warm_up import skip_where_harmful

EDITS: dict[str, ModuleEdit] = {
    "diffusers.models.modeling_utils": functools.partial(
        skip_where_harmful, "_caching_allocator_warmup"
    )
}

TAKES_DTYPE_FROM = (0, 43)  # Earlier releases take `torch_dtype`, and most ignore `dtype`.
