"""Range reads from any file system of fsspec's."""

from typing import Any

from .store import changed, retrying

# The fields by which fsspec's file systems tell the versions of an object apart.
_IDENTITY = ("size", "ETag", "etag", "VersionId", "generation", "blob_id", "LastModified", "mtime")


class FsspecStore:
    descriptor: int | None = None

    def __init__(self, filesystem: Any, path: str, name: str) -> None:
        self._filesystem, self._path, self._name = filesystem, path, name
        self._identity = self._identify()
        self.size = int(self._identity["size"])

    def _identify(self) -> dict[str, Any]:
        self._filesystem.invalidate_cache(self._path)
        facts = retrying(self._name, lambda: self._filesystem.info(self._path))
        if facts["type"] == "directory":
            raise IsADirectoryError(self._name)
        return {key: facts.get(key) for key in _IDENTITY}

    def fetch(self, start: int, end: int) -> bytes:
        data: bytes = self._filesystem.cat_file(self._path, start=start, end=end)
        return data

    def check_unchanged(self) -> None:
        if self._identify() != self._identity:
            raise changed(self._name)
