"""`load_into`'s `device_map`: the device for each of a module's tensors, by its name."""

from collections.abc import Iterator, Mapping

import torch

from .. import _native
from .._base.errors import ArgumentError, tensor_label
from .._devices.route import Route
from .walk import named_tensors, state_tensors


class DeviceMap:
    def __init__(self, module: torch.nn.Module, routes: Mapping[str, Route]) -> None:
        self._module, self._routes = module, routes
        # By id. It holds the tensors too, so that their ids stay theirs.
        self._chosen: dict[int, tuple[torch.Tensor, Route | None]] = {}
        names = [name for name, _ in module.named_modules(remove_duplicate=False)]
        names += [name for name, _ in self._named()]
        known = {prefix for name in names for prefix in _prefixes(name)}
        if unknown := [key for key in routes if key not in known]:
            children = ", ".join(map(_native.quote, sorted(k for k in known if "." not in k)[:16]))
            raise ArgumentError(
                f"device_map names {_native.quote(unknown[0])}, which the module lacks; "
                f"its keys start with one of {children}"
            )
        self._choose()

    def route_of(self, tensor: torch.Tensor) -> Route | None:
        """None if no key matches."""
        if id(tensor) not in self._chosen:  # A loading hook has made it.
            self._choose()
        return self._chosen.setdefault(id(tensor), (tensor, None))[1]

    def _named(self) -> list[tuple[str, torch.Tensor]]:
        """The first has each path to a shared submodule, and the second the plain attributes."""
        return [*state_tensors(self._module).items(), *named_tensors(self._module)]

    def _choose(self) -> None:
        first_names: dict[int, str] = {}
        for name, tensor in self._named():
            matches = (self._routes[key] for key in _prefixes(name) if key in self._routes)
            route = next(matches, None)
            _, earlier = self._chosen.get(id(tensor), (tensor, None))
            if route and earlier and route.device != earlier.device and id(tensor) in first_names:
                raise ArgumentError(
                    f"device_map puts {tensor_label(name)} on {route.device}, but it is tied to "
                    f"{_native.quote(first_names[id(tensor)])}, which goes to {earlier.device}; "
                    "give both one device"
                )
            if route:
                first_names.setdefault(id(tensor), name)
            self._chosen[id(tensor)] = tensor, earlier or route


def _prefixes(name: str) -> Iterator[str]:
    """The longest first, down to the empty one."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""
