"""Finds the fsspec file system of a URL, in whichever process asks."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._base.errors import UnsupportedError
from .redaction import Redactor, public_name
from .retries import Retrier

_S3_CONNECTIONS = 16  # One for each worker of the core. botocore's pool has 10.

_made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_forking: list[Any] = []  # Holds them while fsspec empties its own cache in the child.


def _disown() -> None:
    """Keeps a child from ever closing its parent's sessions, even at exit.

    That would wait for an event loop whose thread is gone, and then take the parent's sockets out
    of the epoll set that both share, so that the parent's next request would get no answer.
    """
    for filesystem in _forking:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(filesystem))
        for reference in weakref.getweakrefs(filesystem):
            if isinstance(closer := getattr(reference, "__callback__", None), weakref.finalize):
                closer.detach()
    _forking.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _forking.extend(_made.values()),
        after_in_parent=_forking.clear,
        after_in_child=_disown,
    )


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def speaks(filesystem: Any, protocol: str) -> bool:
    protocols = type(filesystem).protocol  # A wrapper passes other look-ups on to its target.
    return protocol in ([protocols] if isinstance(protocols, str) else protocols)


class Connection:
    """A file system does not survive a fork, so a child that reads gets one of its own."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self._options = url, dict(options or {})
        filesystem, self.path = Retrier(public_name(url), url)(self._connect)
        self._by_process = {os.getpid(): filesystem}

    @property
    def filesystem(self) -> Any:
        if (process := os.getpid()) not in self._by_process:
            self._by_process.setdefault(process, self._connect()[0])
        return self._by_process[process]

    def _connect(self) -> tuple[Any, str]:
        url = self._url
        try:
            from fsspec.core import url_to_fs

            # fsspec would take a "::" in an address or a query for a chain of file systems.
            known = url[: url.index("://") + 3].lower() if is_http(url) else url
            filesystem, path = url_to_fs(known, **self._options)
        except (ImportError, ValueError) as error:
            raise UnsupportedError(
                f"{_native.printable(public_name(url))}: {Redactor(url).describe(error)}; "
                'pip install "tensorlift[remote]" brings s3://, https:// and hf://'
            ) from error
        if speaks(filesystem, "s3") and hasattr(filesystem, "config_kwargs"):
            config = {"max_pool_connections": _S3_CONNECTIONS, **filesystem.config_kwargs}
            options = {**filesystem.storage_options, "config_kwargs": config}
            options["skip_instance_cache"] = self._options.get("skip_instance_cache", False)
            filesystem = type(filesystem)(**options)
        if filesystem.async_impl:
            _made[id(filesystem)] = filesystem
        return filesystem, url if is_http(url) else path
