"""Errors that the handlers of both tensorlift and a patched library catch."""

import copyreg
import functools
from typing import Any


class _Blend(type):
    """The metaclass of a class that does no more than join its bases."""


@functools.cache
def _blend(own: type, *others: type) -> Any:
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
    return _Blend(own.__name__, (own, *others), names)


# No module has such a class by name, and a DataLoader's worker pickles the class of its error.
copyreg.pickle(_Blend, lambda cls: (_blend, cls.__bases__))


def also(error: Exception, *kinds: type[Exception], note: str = "") -> Exception:
    """An error to raise in place of `error`: of those types too, and with `note` at its end."""
    others = [kind for kind in dict.fromkeys(kinds) if not isinstance(error, kind)]
    if not others and not note:
        return error
    arguments: Any = (f"{error}{note}",) if note else error.__reduce__()[1]
    bases: list[Any] = [type(error), *others]
    try:
        blended: Exception = (_blend(*bases) if others else type(error))(*arguments)
    except TypeError:  # Some classes cannot be joined, and some take arguments of their own.
        return error
    return blended.with_traceback(error.__traceback__)
