"""map_location and its relatives: which device each saved tag or name goes to."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from . import _devices, _native
from ._devices import DeviceLike
from ._errors import ArgumentError, DeviceUnavailableError, Error, warn
from ._targets import Route, Target, device_failure, open_cuda, target_for

Chooser: TypeAlias = Callable[[torch.UntypedStorage, str], Any]
MapLocation: TypeAlias = DeviceLike | Mapping[Any, DeviceLike] | Chooser | None


class Placement:
    def __init__(
        self,
        checkpoint: _native.Checkpoint,
        map_location: MapLocation,
        device_map: Mapping[str, DeviceLike] | None = None,
        bookkeeping_on_cpu: bool = False,
    ) -> None:
        self._checkpoint = checkpoint
        self._targets: dict[str, Target] = {}
        self.chooser = map_location if callable(map_location) else None
        self.chosen: dict[str, Target] = {}  # The chooser's last answer for each tag.
        if self.chooser is not None and (device_map or bookkeeping_on_cpu):
            raise ArgumentError(
                "a callable map_location places every storage itself; "
                "it cannot go with device_map or bookkeeping_on_cpu"
            )
        self._rules = _native.MapLocation() if self.chooser else _parse(map_location)
        self._bookkeeping_on_cpu = bookkeeping_on_cpu
        self._device_map = {
            name: str(self.target(_devices.spell(device)).device)
            for name, device in (device_map or {}).items()
        }
        # The one device for all that no rule names. It must exist even if nothing goes there.
        rest = self._rules.resolve("")
        self.default = self.target(rest) if rest else None
        if self._rules.misses_all(checkpoint):
            warn(
                f"{checkpoint.name}: no key of map_location matches; "
                f"the file was saved from {self._saved_tags()}"
            )

    def place(self, request: _native.Request) -> list[str]:
        """Names the destinations. For a chooser, they are the saved tags."""
        return request.place(self._rules, self._device_map, self._bookkeeping_on_cpu)

    def target_of_tag(self, tag: str) -> Target:
        return self.chosen.get(tag) or self.target(self._rules.resolve(tag))

    def remaps(self, tag: str) -> bool:
        return tag in self.chosen or self._rules.resolve(tag) != tag

    def target(self, name: str) -> Target:
        if name not in self._targets:
            self._targets[name] = self._open(name)
        return self._targets[name]

    def _open(self, name: str) -> Target:
        try:
            device = _devices.resolve(name)
            try:
                target = target_for(device)
            except Error:
                raise
            except RuntimeError as error:
                raise device_failure("cannot start the load", device, error) from error
            if target.route is Route.CUDA:
                # torch sets its streams up on the current GPU, which may be one that is not in use.
                with torch.cuda.device(device):
                    open_cuda(device)
        except DeviceUnavailableError as error:
            present = _devices.present_devices()
            raise DeviceUnavailableError(
                f"{self._checkpoint.name}: {error}; the file was saved from {self._saved_tags()}, "
                f"and the devices here are {', '.join(present)}; load it with "
                + " or ".join(f'map_location="{name}"' for name in present[1::-1])
            ) from error.__cause__
        except Error as error:
            raise type(error)(f"{self._checkpoint.name}: {error}") from error.__cause__
        return target

    def _saved_tags(self) -> str:
        return ", ".join(map(_native.quote, self._checkpoint.locations()[:16])) or "no device"


def _parse(map_location: MapLocation) -> _native.MapLocation:
    if map_location is None:
        return _native.MapLocation()
    if isinstance(map_location, str):
        return _native.MapLocation(map_location)
    if not isinstance(map_location, Mapping):
        return _native.MapLocation(_devices.spell(map_location))
    rules = _native.MapLocation()
    for saved, device in map_location.items():
        key = saved if isinstance(saved, str) else _devices.spell(saved)
        rules.add_rule(key, _devices.spell(device))
    return rules
