"""Edits a module now if it is imported, and otherwise as soon as it is. It imports none."""

import importlib.abc
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

from .edits import Edits

ModuleEdit: TypeAlias = Callable[[Edits, ModuleType], None]


def edit_when_imported(edits: Edits, by_module: Mapping[str, ModuleEdit]) -> None:
    finder = _Finder(by_module)
    sys.meta_path.insert(0, finder)
    edits.on_undo(finder.remove)
    for name in by_module:
        if (module := sys.modules.get(name)) is not None:
            finder.edit(name, module)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, by_module: Mapping[str, ModuleEdit]) -> None:
        self._by_module, self._edits = by_module, Edits()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self._by_module or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            find = getattr(finder, "find_spec", None)
            if find and (spec := find(fullname, path, target)) is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self)
                return spec  # type: ignore[no-any-return]
        return None

    def edit(self, name: str, module: ModuleType) -> None:
        if name in self._by_module:
            self._by_module[name](self._edits, module)

    def remove(self) -> None:
        self._by_module = {}
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._edits.undo()


class _Loader:
    """Gives way to the module's own loader before the module runs."""

    def __init__(self, spec: ModuleSpec, finder: _Finder) -> None:
        self._spec, self._finder = spec, finder
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        self._finder.edit(self._spec.name, module)
