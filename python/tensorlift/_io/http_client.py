"""GET requests for one URL: its redirects, its credentials and the proxy.

Redirects are followed here, because aiohttp would requote their targets, and forget them.
"""

import asyncio
import contextlib
import re
import urllib.parse
import urllib.request
from typing import Any

import aiohttp
import yarl

from .. import _native
from .._base.errors import UnsupportedError
from .retries import is_passing

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=30)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_CREDENTIALS = ("Authorization", "Cookie")


def _verbatim(url: str) -> yarl.URL:
    """Escapes only what no URL may hold: a signature covers the rest as it is spelled."""

    def escaped(text: str) -> str:
        text = re.sub("%(?![0-9A-Fa-f]{2})", "%25", text)
        return urllib.parse.quote(text, safe="%/:?@!$&'()*+,;=[]", errors="surrogateescape")

    parts = urllib.parse.urlsplit(url)
    return yarl.URL.build(
        scheme=parts.scheme,
        authority=yarl.URL(f"{parts.scheme}://{parts.netloc}").raw_authority,
        path=escaped(parts.path),
        query_string=escaped(parts.query),
        encoded=True,
    )


def _origin(url: yarl.URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port


def _proxy_from_environment(url: yarl.URL) -> str | None:
    """Not by `trust_env`, which also reads .netrc, and then refuses an Authorization header."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy.startswith("socks"):  # aiohttp cannot speak that.
        return None
    if urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class HttpClient:
    """It runs on the event loop of the file system that it is given."""

    def __init__(self, url: str, name: str) -> None:
        self._url, self._name = url, name
        self._target: yarl.URL | None = None  # Where the redirects last led.
        self._is_direct = False  # The URL has answered without one.
        self._locks: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}  # A fork has a new loop.

    async def get(self, filesystem: Any, headers: dict[str, str]) -> aiohttp.ClientResponse:
        if (target := self._target) is not None:
            response = await self._follow(filesystem, target, headers)
            # Stores differ in how they refuse an expired signature: 403, 400, 410 and others.
            if response.status < 400 or response.status == 416 or is_passing(response.status):
                return response
            response.release()
            if self._target is target:
                self._target = None
        # All the requests in flight meet an expiry together, and one renewal serves them all.
        async with self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if (target := self._target) is None and not self._is_direct:
                return await self._follow(filesystem, None, headers)
        return await self._follow(filesystem, target, headers)

    async def _follow(
        self, filesystem: Any, target: yarl.URL | None, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        """Starts at `target`, or else at the URL itself."""
        home = yarl.URL(self._url, encoded=True) if filesystem.encoded else _verbatim(self._url)
        first, given = target, filesystem.kwargs
        for _ in range(1 + (given.get("max_redirects") or _MOST_REDIRECTS)):
            response = await _send(filesystem, home, target, headers)
            location = response.headers.get("Location")
            follows = response.status in _REDIRECTS and given.get("allow_redirects", True)
            if not follows or location is None:
                if response.status < 300 and (target is not first or target is None):
                    self._target, self._is_direct = target, target is None
                return response
            response.release()
            # With the URL's user and password, which so stay with a relative target.
            base, target = str(target or home), None
            with contextlib.suppress(ValueError):  # It quotes the URL, so it must not be chained.
                target = _verbatim(urllib.parse.urljoin(base, location))
            if target is None:
                raise self._unsupported("the server redirects to a malformed URL")
            if target.scheme not in ("http", "https"):
                raise self._unsupported("the server redirects to a URL that is not HTTP")
        raise self._unsupported("the server redirects too many times")

    def _unsupported(self, text: str) -> UnsupportedError:
        return UnsupportedError(f"{_native.printable(self._name)}: {text}")


async def _send(
    filesystem: Any, home: yarl.URL, target: yarl.URL | None, headers: dict[str, str]
) -> aiohttp.ClientResponse:
    session: aiohttp.ClientSession = await filesystem.set_session()
    options = {"timeout": _TIMEOUT, **filesystem.kwargs}
    options.update(allow_redirects=False, raise_for_status=False)
    options["headers"] = {**(options.get("headers") or {}), **headers}
    url = target or home
    is_foreign = _origin(url) != _origin(home)
    if target is not None:
        options.pop("params", None)
        if not is_foreign and home.raw_user and not url.raw_user:
            url = url.with_user(home.user).with_password(home.password)
    if is_foreign:
        options.pop("auth", None)
    is_chosen = "proxy" in options or filesystem.client_kwargs.keys() & {"proxy", "trust_env"}
    proxy = None if is_chosen else _proxy_from_environment(url)
    if proxy:
        options["proxy"] = proxy

    async def withhold(request: Any, send: Any) -> Any:
        """Only the finished request shows what the session has added from its own defaults."""
        for name in _CREDENTIALS:
            if proxy and request.proxy_headers and name in session.headers:
                request.proxy_headers.popall(name, None)
            if is_foreign and not (name == "Authorization" and url.raw_user):
                request.headers.popall(name, None)
        if is_foreign:
            request.update_cookies(session.cookie_jar.filter_cookies(url))
        return await send(request)

    if is_foreign or proxy:
        theirs = options.get("middlewares") or filesystem.client_kwargs.get("middlewares", ())
        options["middlewares"] = (*theirs, withhold)
    return await session.get(url, **options)
