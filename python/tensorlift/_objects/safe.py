"""Safe mode: builds objects through an allow-list, and runs nothing that the file chooses."""

import codecs
from collections import Counter, OrderedDict
from typing import Any, NoReturn

import torch

from .. import _native
from .._base.errors import RefusedError, UnsupportedError
from .._compat import private
from .._compat.lookup import require
from . import safe_numpy
from .builder import Builder, modern_name
from .rebuild import REPLACED, STORAGE_CLASSES, Rebuilder

_FROM_TYPE = (private.rebuild_from_type, private.rebuild_from_type_v2)

# Beyond torch's own list, or missing from it in older releases.
_EXTRA: dict[str, Any] = {
    "_codecs.encode": codecs.encode,
    "builtins.bytearray": bytearray,
    "builtins.bytes": bytes,
    "builtins.complex": complex,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
    **{
        str(value): value
        for value in vars(torch).values()
        if type(value) in (torch.dtype, torch.qscheme)
    },
}

# As in torch, not even `add_safe_globals` lets a file reach these.
_BLOCKED_MODULES = ("sys", "os", "posix", "nt")

_CONTAINERS = (bytearray, bytes, frozenset, set, Counter, OrderedDict, torch.Size)
# Given a number, these allocate that much.
_ALLOCATORS = (bytearray, bytes, torch.Tensor, torch.TypedStorage, torch.UntypedStorage)
_OLD_TENSOR_CLASS = type(torch.FloatTensor)  # And so do its instances.


class AllowList:
    """The globals that a selection needs. Refuses, before any data is read, if one is unsafe."""

    def __init__(self, name: str, request: _native.Request, can_be_trusted: bool) -> None:
        self.by_user: dict[str, Any] = (private.user_allowed_globals.find() or dict)()
        self.found: dict[tuple[str, str], Any] = {}
        refused = set()
        for module, attribute in ((each.module, each.name) for each in request.globals()):
            if attribute in STORAGE_CLASSES or (module == "torch._utils" and attribute in REPLACED):
                continue
            path = ".".join(modern_name(module, attribute))
            found = self.found[module, attribute] = self._look_up(path)
            if found is None and module == "torch" and attribute in _native.dtypes():
                raise UnsupportedError(f"{name}: torch {torch.__version__} has no {attribute}")
            if found is None:
                refused.add(_native.printable(path))
        if refused:
            require(private.allowed_globals, private.user_allowed_globals)
            raise RefusedError(
                f"{name}: it needs globals that safe mode does not allow: "
                f"{', '.join(sorted(refused))}. Allow those that you trust with "
                "torch.serialization.add_safe_globals"
                + ("; weights_only=False runs whatever the file says" if can_be_trusted else "")
            )

    def _look_up(self, path: str) -> Any:
        if path.rpartition(".")[0] in _BLOCKED_MODULES:
            return None
        if path in safe_numpy.FUNCTIONS:
            return safe_numpy.FUNCTIONS[path]
        for name in _FROM_TYPE:
            if path == name.path:
                return name.get()
        by_torch: dict[str, Any] = (private.allowed_globals.find() or dict)()
        for table in (_EXTRA, by_torch, self.by_user, safe_numpy.CLASSES):
            if path in table:
                return table[path]
        return None


class SafeBuilder(Builder):
    def __init__(
        self, rebuilder: Rebuilder, allowed: AllowList, encoding: str, errors: str
    ) -> None:
        super().__init__(rebuilder, encoding, errors)
        self._allowed = allowed
        self._from_type = [name.find() for name in _FROM_TYPE]
        self._user_types = {id(value) for value in allowed.by_user.values()}
        self._globals: dict[int, Any] = {}  # By id: equality could run the file's objects.

    def _refuse(self, action: str) -> NoReturn:
        raise RefusedError(f"{self.rebuilder.name}: safe mode does not let a file {action}")

    def find_class(self, module: str, name: str) -> Any:
        found = self.rebuilder.find(module, name) or self._allowed.found[module, name]
        self._globals[id(found)] = found
        return found

    def extension(self, code: int) -> NoReturn:
        self._refuse("name a global by its copyreg code")

    def _check_call(self, function: Any, arguments: Any) -> None:
        if id(function) not in self._globals:
            self._refuse(f"call a {type(function).__name__}")
        if type(arguments) is not tuple:
            self._refuse(f"pass a {type(arguments).__name__} as the arguments of a call")
        if not arguments:
            return
        first = arguments[0]
        is_size = hasattr(first, "__index__") and not isinstance(first, torch.Tensor)
        allocates = function in _ALLOCATORS or type(function) is _OLD_TENSOR_CLASS
        if allocates and (is_size or type(first) is torch.Size):
            self._refuse("ask for memory that it does not fill")
        if function in _CONTAINERS and hasattr(first, "shape"):
            self._refuse("unpack a tensor or an array")
        if function is codecs.encode and arguments[1:] not in (
            ("latin1",),
            ("latin-1",),
            ("utf-8",),
        ):
            self._refuse("choose a codec")

    def call(self, function: Any, arguments: Any) -> Any:
        self._check_call(function, arguments)
        if function in self._from_type:  # These call their first argument.
            inner, cls, inner_arguments, state = arguments
            value = self.call(inner, inner_arguments)
            return function(lambda: value, cls, (), state)
        try:
            return self._validated(function(*arguments))
        except safe_numpy.UnsafeArrayError as error:
            self._refuse(str(error))

    def new(self, cls: Any, arguments: Any, keywords: Any = None) -> Any:
        self._check_call(cls, arguments)
        if keywords and id(cls) not in self._user_types:
            self._refuse("pass keyword arguments to a built-in class")
        return self._validated(super().new(cls, arguments, keywords))

    def _validated(self, value: Any) -> Any:
        """torch's old sparse classes take their indices on trust."""
        if type(value) is torch.Tensor and value.is_sparse and not value.is_meta:
            indices, values = private.sparse_indices(value), private.sparse_values(value)
            private.validate_sparse_coo(indices, values, value.shape)
        return value

    def _check_edit(self, target: Any, plain: tuple[type, ...]) -> None:
        cls = type(target)
        if cls not in plain and not (id(cls) in self._user_types and issubclass(cls, plain)):
            self._refuse(f"add items to a {cls.__name__}")

    def extend(self, target: Any, items: list[Any]) -> None:
        self._check_edit(target, (list,))
        list.extend(target, items)

    def add(self, target: Any, items: list[Any]) -> None:
        self._check_edit(target, (set,))
        set.update(target, items)

    def set_items(self, target: Any, items: list[Any]) -> None:
        self._check_edit(target, (dict, OrderedDict, Counter))
        super().set_items(target, items)

    def set_state(self, target: Any, state: Any) -> Any:
        cls = type(target)
        if cls is torch.Tensor:  # As torch before 0.4 saved one.
            return self.rebuilder.tensor(*state)
        if cls in (OrderedDict, Counter):
            target.__dict__.update(state)
            return target
        if cls is torch.nn.Parameter or id(cls) in self._user_types:
            return super().set_state(target, state)
        try:
            return safe_numpy.with_state(target, state)
        except safe_numpy.UnsafeArrayError as error:
            self._refuse(str(error))
