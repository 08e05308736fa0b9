"""Handles on private names of torch. Nothing is looked up before it is used, so a name that a new
release drops costs only the feature that needs it."""

import functools
import pkgutil
from typing import Any

import torch

from .._base.errors import UnsupportedError


class Name:
    """A function, class or variable of one of torch's modules, or a method of one of its classes.

    `feature` completes the sentence "so tensorlift cannot ...".
    """

    def __init__(self, path: str, feature: str) -> None:
        self.path, self.feature = path, feature
        self.attribute = path.rpartition(".")[2]

    @functools.cached_property
    def owner(self) -> Any:
        """The module or the class that has the name, or None."""
        try:
            return pkgutil.resolve_name(self.path.rpartition(".")[0])
        except (ImportError, AttributeError):
            return None

    def find(self) -> Any:
        """None if this torch lacks it."""
        return getattr(self.owner, self.attribute, None)

    def get(self) -> Any:
        found = getattr(self.owner, self.attribute, None)
        if found is None:
            raise self.missing()
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)

    def of(self, instance: object) -> Any:
        """The attribute of an instance of the owner, which may have its own, or override it."""
        try:
            return getattr(instance, self.attribute)
        except AttributeError:
            if not isinstance(instance, self.owner or object):  # A file can pass any value.
                raise
            raise self.missing() from None

    def set(self, instance: object, value: object) -> None:
        setattr(instance, self.attribute, value)

    def missing(self) -> UnsupportedError:
        return UnsupportedError(
            f"torch {torch.__version__} has no {self.path}, so tensorlift cannot {self.feature}; "
            "upgrade tensorlift, or use an earlier torch"
        )


def require(*names: Name) -> None:
    for name in names:
        name.get()
