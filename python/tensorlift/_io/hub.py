"""Reads a file of the Hugging Face hub over plain HTTP.

The hub's own file system asks `/resolve/` again for each range, and the hub limits those requests.
So it only finds the file here, and the ranges go to where one such request redirects.
"""

from typing import Any

from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # Documented.

from .filesystems import Connection
from .http import HttpStore
from .retries import Retrier


def open_on_hub(filesystem: Any, path: str, retrying: Retrier) -> HttpStore:
    def find() -> str:
        try:
            facts = filesystem.info(path)
        except FileNotFoundError:
            filesystem.invalidate_cache(path)  # The listing may be older than the file.
            facts = filesystem.info(path)
        if facts["type"] == "directory":
            filesystem.invalidate_cache(path)  # Its file is chosen from today's listing.
            raise IsADirectoryError(retrying.name)
        url: str = filesystem.url(path)
        return url

    url = retrying(find)
    return HttpStore(Connection(url, None), url, retrying, build_hf_headers(token=filesystem.token))
