"""Range reads from any file system of fsspec's."""

from typing import Any

from .filesystems import Connection
from .retries import Retrier
from .store import changed, receive
from .waiting import run_on

# The fields by which fsspec's file systems tell the versions of an object apart.
_IDENTITY = ("size", "ETag", "etag", "VersionId", "generation", "blob_id", "LastModified", "mtime")
_WHOLE_BYTES = 2 << 20


class FsspecStore:
    descriptor: int | None = None

    def __init__(self, connection: Connection, path: str, retrying: Retrier) -> None:
        self._connection, self._path, self.retrying = connection, path, retrying
        self._identity = retrying(self._identify)
        self.size = int(self._identity["size"])

    def read_into(self, start: int, out: memoryview) -> None:
        try:
            self._read_into(start, out)
        except Exception:
            self._compare()  # An object that has shrunk fails in many ways, and no wait cures it.
            raise

    def check_unchanged(self) -> None:
        self.retrying(self._compare)

    def _identify(self) -> dict[str, Any]:
        self._connection.filesystem.invalidate_cache(self._path)
        facts = self._info()
        if facts["type"] == "directory":
            raise IsADirectoryError(self.retrying.name)
        return {key: facts.get(key) for key in _IDENTITY}

    def _info(self) -> Any:
        return self._connection.filesystem.info(self._path)

    def _compare(self) -> None:
        if self._identify() != self._identity:
            raise changed(self.retrying.name)

    def _read_into(self, start: int, out: memoryview) -> None:
        # A library holds a range twice, as it arrives and joined, so it gets half of one at a time.
        step = max(_WHOLE_BYTES, (len(out) + 1) // 2)
        for done in range(0, len(out), step):
            size = min(step, len(out) - done)
            data = self._fetch(start + done, start + done + size)
            if len(data) != size:
                raise ConnectionError(f"got {len(data)} of {size} bytes")
            out[done : done + size] = data

    def _fetch(self, start: int, end: int) -> bytes:
        from fsspec import AbstractFileSystem

        filesystem = self._connection.filesystem
        # The inherited method opens a buffered file, which would read 5 MiB ahead.
        buffers = getattr(filesystem.cat_file, "__func__", None) is AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if buffers else {}
        data: bytes = filesystem.cat_file(self._path, start=start, end=end, **options)
        return data


class S3Store(FsspecStore):
    """Makes the calls of s3fs on its event loop, where they can be streamed and cancelled."""

    def _info(self) -> Any:
        filesystem = self._connection.filesystem
        return run_on(filesystem.loop, filesystem._info(self._path))

    def _read_into(self, start: int, out: memoryview) -> None:
        filesystem = self._connection.filesystem
        run_on(filesystem.loop, self._stream(filesystem, start, out))

    async def _stream(self, filesystem: Any, start: int, out: memoryview) -> None:
        bucket, key, version = filesystem.split_path(self._path)
        span = f"{start}-{start + len(out) - 1}"
        options = {**filesystem.req_kw, **({"VersionId": version} if version else {})}
        response = await filesystem._call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={span}", **options
        )
        try:
            if response["ContentLength"] != len(out):
                raise ConnectionError("the server did not answer with the range that was asked for")
            await receive(response["Body"], out)
        finally:
            response["Body"].close()
