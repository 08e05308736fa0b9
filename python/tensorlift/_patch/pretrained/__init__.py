"""tensorlift.from_pretrained."""

import os
from typing import Any

import torch

from ..._base.errors import ArgumentError, releasing_on_error
from ..._base.settings import make_settings, parse_budget
from ..._compat import private
from ..._compat.lookup import require
from ..._devices import names
from ..._devices.dtypes import TORCH_DTYPES
from ..._devices.routes import route_for
from ..._modules.swap import plain_mode
from .. import libraries, state
from ..device_names import meant
from .lazy_loads import lazy_loads
from .placing import Budgets, place, read_to_host


def from_pretrained(
    cls: Any,
    name_or_path: str | os.PathLike[str],
    *,
    device: names.DeviceLike,
    dtype: Any = None,
    device_budget: int | str | None = None,
    cache_budget: int | str = 0,
    host_budget: int | str | None = None,
    verify: bool = True,
    **kwargs: Any,
) -> Any:
    """`cls.from_pretrained(name_or_path, **kwargs).to(device)`, without the model in RAM.

    The library's own code builds the model, and renames, ties and initialises its weights. They
    then go from their files to the device.

    Args:
        cls: A model class of transformers or diffusers, an `Auto` class, or a diffusers pipeline.
        name_or_path: A name on the Hugging Face hub, or a folder.
        device: Where it goes.
        dtype: The library's `dtype`, under whichever name this release of it takes.
        device_budget: The device's memory for its weights, and for all of a pipeline's models
            together. What does not fit is streamed, as by `stream_weights`.
        cache_budget: As for `stream_weights`.
        host_budget, verify: As for `load`.
        kwargs: For the library, such as `variant` or `revision`. `device_map` is refused.

    Example:
        >>> class Tiny(torch.nn.Linear):  # In place of, say, transformers.AutoModel.
        ...     @classmethod
        ...     def from_pretrained(cls, path):
        ...         model = cls(2, 3, device="meta")
        ...         model.load_state_dict(torch.load(path, "cpu"), assign=True)
        ...         return model.eval()
        >>> torch.save(Tiny(2, 3).state_dict(), "tiny.bin")
        >>> tensorlift.from_pretrained(Tiny, "tiny.bin", device="cpu")  # or "cuda", "dml"
        Tiny(in_features=2, out_features=3, bias=True)
    """
    require(private.make_wrapper, private.copy_operator, private.swap_tensor_impl)
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(f"expected a class that has from_pretrained, not {cls!r}")
    if device is None:
        raise TypeError("from_pretrained needs a device")
    if kwargs.get("device_map") is not None:
        raise ArgumentError("`device` says where the model goes, so it takes no device_map")
    settings, route = make_settings(host_budget, verify), route_for(names.device(meant(device)))
    if not route.has_data:
        raise ArgumentError("the meta device cannot hold the data")
    budgets = _budgets(device_budget, cache_budget, route.is_cpu)
    if dtype is not None:
        if kwargs.get("torch_dtype") is not None:
            raise ArgumentError("give dtype or torch_dtype, not both")
        kwargs[libraries.dtype_argument(cls)] = _as_torchs(dtype)
    # Under the patch's budget, the last `.to` shares that with the program's other models.
    is_pooled = state.options.budget is not None and state.options.budget.pool_of(route.device)

    def run() -> Any:
        with state.lock, lazy_loads(settings, spares_ram=not route.is_cpu or budgets is not None):
            result = cls.from_pretrained(name_or_path, **kwargs)
            model = result[0] if isinstance(result, tuple) else result  # With its loading info.
            root = _as_one_module(model)
            libraries.transformers.prepare_for(route.device, root)
            with plain_mode():
                if is_pooled and budgets is None:
                    read_to_host(root)
                else:
                    place(str(name_or_path), root, route, settings, budgets)
        model.to(route.device)  # For what else its class moves, or does after a move.
        return result

    with releasing_on_error():
        return run()


def _budgets(device_budget: int | str | None, cache: int | str, is_cpu: bool) -> Budgets | None:
    cache_bytes = parse_budget("cache_budget", cache)
    if device_budget is None:
        if cache_bytes:
            raise ArgumentError("a cache budget is for streamed weights; give a device budget too")
        return None
    device_bytes = parse_budget("device_budget", device_budget)
    return Budgets(device_bytes + cache_bytes, 0) if is_cpu else Budgets(device_bytes, cache_bytes)


def _as_torchs(dtype: Any) -> Any:
    """diffusers takes no names."""
    if not isinstance(dtype, str) or dtype == "auto":
        return dtype
    cast = make_settings(None, True, dtype).cast
    assert cast is not None
    return TORCH_DTYPES[cast]


def _as_one_module(model: Any) -> torch.nn.Module:
    """A pipeline holds its models as attributes."""
    if isinstance(model, torch.nn.Module):
        return model
    parts = {
        name: part
        for name, part in getattr(model, "__dict__", {}).items()
        if isinstance(part, torch.nn.Module)
    }
    if not parts:
        raise ArgumentError(
            f"a {type(model).__name__} has no weights; call its own from_pretrained"
        )
    root = torch.nn.Module()
    private.submodules.of(root).update(parts)
    return root
