"""Where an object lies, what lies beside it, and which kind of store reads it."""

import dataclasses
import importlib.util
import posixpath
import urllib.parse
from collections.abc import Mapping
from typing import Any

from .filesystems import Connection, is_http, speaks
from .fsspec_store import FsspecStore, S3Store
from .redaction import public_name
from .retries import Retrier
from .store import Store


@dataclasses.dataclass(frozen=True, repr=False)
class Location:
    connection: Connection
    url: str  # As the caller gave it.
    path: str  # In the file system.
    name: str  # For messages.

    @staticmethod
    def of(url: str, options: Mapping[str, Any] | None) -> "Location":
        connection = Connection(url, options)
        return Location(connection, url, connection.path, public_name(url))

    def open(self) -> Store:
        """Raises IsADirectoryError for a folder."""
        filesystem, retrying = self.connection.filesystem, Retrier(self.name, self.url)
        if is_http(self.url):
            from .http import HttpStore  # Only it needs aiohttp.

            return HttpStore(self.connection, self.path, retrying)
        if speaks(filesystem, "hf") and importlib.util.find_spec("aiohttp"):
            from .hub import open_on_hub

            return open_on_hub(filesystem, self.path, retrying)
        is_s3fs = speaks(filesystem, "s3") and hasattr(filesystem, "_call_s3")
        return (S3Store if is_s3fs else FsspecStore)(self.connection, self.path, retrying)

    def list_names(self) -> list[str]:
        filesystem, retrying = self.connection.filesystem, Retrier(self.name, self.url)
        listed = retrying(lambda: filesystem.ls(self.path, detail=False))
        return [posixpath.basename(each) for each in listed]

    def inside(self, file: str) -> "Location":
        path, name = posixpath.join(self.path, file), posixpath.join(self.name, file)
        return dataclasses.replace(self, path=path, name=name)

    def open_beside(self, file: str) -> Store:
        def at(path: str) -> Store:
            name = posixpath.join(posixpath.dirname(self.name), file)
            return dataclasses.replace(self, path=path, name=name).open()

        if not is_http(self.url):
            return at(posixpath.join(posixpath.dirname(self.path), file))
        parts = urllib.parse.urlsplit(self.path)
        folder = parts.path.rpartition("/")[0]
        parts = parts._replace(
            path=f"{folder}/{urllib.parse.quote(file, errors='surrogateescape')}", fragment=""
        )
        try:
            return at(parts.geturl())
        except PermissionError:
            if not parts.query:
                raise
        # A signature may be for the index alone, and spoil the request for a public shard.
        return at(parts._replace(query="").geturl())
