"""transformers. Tested with 4.57.6 and 5.27.1."""

import functools

from ..imports import ModuleEdit
from .warm_up import skip_where_harmful

EDITS: dict[str, ModuleEdit] = {
    "transformers.modeling_utils": functools.partial(skip_where_harmful, "caching_allocator_warmup")
}

TAKES_DTYPE_FROM = (4, 56)  # Before, `from_pretrained` knew only `torch_dtype`.
