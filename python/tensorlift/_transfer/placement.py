"""map_location and its relatives: which device each saved tag or name goes to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

from .. import _native
from .._base.errors import ArgumentError, DeviceUnavailableError, Error, warn
from .._compat import private
from .._devices.failures import device_failure
from .._devices.names import DeviceLike, present_devices, resolve_device, spell_device
from .._devices.route import Route
from .._devices.routes import HOST, route_for
from .blocks import Blocks

LocationFn: TypeAlias = Callable[[torch.UntypedStorage, str], Any]
MapLocation: TypeAlias = DeviceLike | Mapping[Any, DeviceLike] | LocationFn | None


class Placement:
    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        map_location: MapLocation,
        device_map: Mapping[str, DeviceLike] | None = None,
        bookkeeping_on_cpu: bool = False,
        cpu_route: Route = HOST,
        divert: Callable[[Blocks], Iterable[int]] | None = None,
    ) -> None:
        """`divert` may load some blocks by a route of its own, and gives the others."""
        self.divert = divert
        self._cpu_route = cpu_route
        self._checkpoint = checkpoint
        self._routes: dict[str, Route] = {}
        self.location_fn = map_location if callable(map_location) else None
        self._chosen: dict[str, Route] = {}  # That function's last answer for each tag.
        if self.location_fn is not None and (device_map or bookkeeping_on_cpu):
            raise ArgumentError(
                "a callable map_location places every storage itself; "
                "it cannot go with device_map or bookkeeping_on_cpu"
            )
        self._rules = _native.MapLocation() if self.location_fn else _parse(map_location)
        self._bookkeeping_on_cpu = bookkeeping_on_cpu
        self._device_map = {
            name: str(self.route(spell_device(device)).device)
            for name, device in (device_map or {}).items()
        }
        # The one device for all that no rule names. It must exist even if nothing goes there.
        rest = self._rules.resolve("")
        self.default = self.route(rest) if rest else None
        if self._rules.misses_all(checkpoint):
            saved = ", ".join(map(_native.quote, checkpoint.locations()[:16])) or "no device"
            warn(
                f"{checkpoint.name}: no key of map_location matches; "
                f"the file was saved from {saved}"
            )

    def place(self, request: _native.Request) -> list[str]:
        """Names the destinations. For a callable map_location, they are the saved tags."""
        return request.place(self._rules, self._device_map, self._bookkeeping_on_cpu)

    def route_of_tag(self, tag: str) -> Route:
        return self._chosen.get(tag) or self.route(self._rules.resolve(tag))

    def remaps(self, tag: str) -> bool:
        return tag in self._chosen or self._rules.resolve(tag) != tag

    def route(self, name: str) -> Route:
        if name not in self._routes:
            self._routes[name] = self._open(name)
        return self._routes[name]

    def ask(
        self, storage: torch.UntypedStorage, tag: str
    ) -> tuple[Route, torch.UntypedStorage | None]:
        """The answer of a callable map_location: a route, and the storage if it is there."""
        assert self.location_fn is not None
        answer = self.location_fn(storage, tag)
        if isinstance(answer, torch.TypedStorage):
            answer = private.untyped_storage.of(answer)
        if isinstance(answer, torch.UntypedStorage):
            if answer.nbytes() < storage.nbytes():
                raise ArgumentError(
                    f"map_location returned a storage of {answer.nbytes()} bytes "
                    f"for one of {storage.nbytes()}"
                )
            route = self.route(str(answer.device))
        else:
            try:
                name = tag if answer is None else spell_device(answer)
            except TypeError:
                message = f"map_location must return a storage, a device or None, not {answer!r}"
                raise TypeError(message) from None
            route = self.route(name)
            answer = storage if route.is_cpu else None
        self._chosen[tag] = route
        return route, answer

    def _open(self, name: str) -> Route:
        try:
            device = resolve_device(name)
            try:
                route = self._cpu_route if device.type == "cpu" else route_for(device)
            except Error:
                raise
            except RuntimeError as error:
                raise device_failure("cannot start the load", device, error) from error
            route.start()
        except DeviceUnavailableError as error:
            advice = _native.absent_device_advice(self._checkpoint, present_devices())
            message = f"{self._checkpoint.name}: {error}; {advice}"
            raise DeviceUnavailableError(message) from error.__cause__
        except Error as error:
            raise type(error)(f"{self._checkpoint.name}: {error}") from error.__cause__
        return route


def _parse(map_location: MapLocation) -> _native.MapLocation:
    if map_location is None:
        return _native.MapLocation()
    if isinstance(map_location, str):
        return _native.MapLocation(map_location)
    if not isinstance(map_location, Mapping):
        return _native.MapLocation(spell_device(map_location))
    rules = _native.MapLocation()
    for saved, device in map_location.items():
        key = saved if isinstance(saved, str) else spell_device(saved)
        rules.add_rule(key, spell_device(device))
    return rules
