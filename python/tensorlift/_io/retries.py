"""Which failures of a store are worth another try, and when."""

import calendar
import contextlib
import email.utils
import errno
import itertools
import random
import re
import socket
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .. import _native
from .._base.errors import Error, UnsupportedError
from . import waiting
from .redaction import Redactor

_PATIENCE_SECONDS = 60
_FEWEST_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.1  # It doubles.
_LONGEST_PAUSE_SECONDS = 5
_LONGEST_ASKED_SECONDS = 600  # The hub's rate limit has a window of 300.

# Each file system has errors of its own for a broken connection, so it is the others that are
# listed. Those given by name belong to libraries that may not be installed.
_FINAL = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ValueError,
    TypeError,
    ImportError,
    NotImplementedError,
    MemoryError,
)
_FINAL_NAMES = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "ParamValidationError",
    "OfflineModeIsEnabled",
}

_T = TypeVar("_T")
_jitter = random.SystemRandom()  # The global generator is the program's, which may have seeded it.


class StatusError(Exception):
    """An HTTP answer that is not the one wanted."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answers {status}")
        self.status, self.headers = status, headers


def is_passing(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


def _answer_behind(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """The status and the headers, wherever its library keeps them. The status is 0 if none."""
    each: Any
    for each in (error, error.__cause__):
        response: Any = getattr(each, "response", None)
        if isinstance(getattr(each, "status", None), int):  # Ours, and aiohttp's.
            return each.status, getattr(each, "headers", None) or {}
        if hasattr(response, "status_code"):  # Those of httpx and requests.
            return response.status_code, response.headers
        if isinstance(response, dict):  # botocore's.
            facts = response.get("ResponseMetadata", {})
            if response.get("Error", {}).get("Code") != "RequestTimeout":  # S3 makes it a 400.
                return facts.get("HTTPStatusCode", 0), facts.get("HTTPHeaders", {})
    return 0, {}


def _is_unknown_host(error: BaseException) -> bool:
    cause = error.__cause__ or error
    return isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME


def _asked_seconds(headers: Mapping[str, str]) -> float:
    """By Retry-After, or else by the RateLimit header that the hub sends."""
    fields = {name.lower(): value.strip() for name, value in headers.items()}
    after = fields.get("retry-after", "")
    if after.isdecimal():
        return float(after)
    with contextlib.suppress(ValueError, OverflowError):
        if until := email.utils.parsedate(after):
            # The server's own clock, where it tells it: ours may be off.
            sent = email.utils.parsedate(fields.get("date", email.utils.formatdate()))
            return calendar.timegm(until) - calendar.timegm(sent or until)
    spent = re.search(r";\s*r=0\s*;\s*t=(\d+)", fields.get("ratelimit", ""))
    return float(spent[1]) if spent else 0


class Retrier:
    """Calls a store for the object `name`. What it raises holds no credential of `url`."""

    def __init__(self, name: str, url: str) -> None:
        self.name = name
        self._redactor = Redactor(url)
        self._has_succeeded = False

    def __call__(self, action: Callable[[], _T]) -> _T:
        # Raised here, where no exception is being handled that Python would chain to it.
        outcome = self._persist(action)
        if isinstance(outcome, tuple):
            self._has_succeeded = True
            return outcome[0]
        raise outcome

    def _persist(self, action: Callable[[], _T]) -> tuple[_T] | Exception:
        deadline, backoff = float("inf"), _FIRST_PAUSE_SECONDS
        for attempt in itertools.count(1):
            started = waiting.now()
            try:
                return (action(),)
            except Exception as error:
                status, headers = _answer_behind(error)
                if final := self._as_final(error, status):
                    return final
                reason, asked = self._redactor.describe(error), _asked_seconds(headers)
                if not self._has_succeeded and _is_unknown_host(error):  # More likely a typo.
                    deadline = started
            if asked > _LONGEST_ASKED_SECONDS:
                return OSError(self._about(f"{reason}, and asks for a wait of {asked:.0f} s"))
            if started >= deadline and attempt >= _FEWEST_ATTEMPTS:
                break
            deadline = min(deadline, waiting.now() + _PATIENCE_SECONDS)
            # Uneven, or all the requests that failed together would come back together.
            waiting.pause(max(asked, backoff * _jitter.uniform(0.5, 1)))
            backoff = min(2 * backoff, _LONGEST_PAUSE_SECONDS)
        return OSError(self._about(f"gave up after {attempt} attempts ({reason})"))

    def _as_final(self, error: Exception, status: int) -> Exception | None:
        """What to raise for an error that another try would not cure."""
        if isinstance(error, Error):
            return error if self._redactor.is_clean(error.__context__) else type(error)(*error.args)
        message = self._about(self._redactor.describe(error))
        if isinstance(error, _FINAL):
            kind = next(kind for kind in _FINAL if isinstance(error, kind))
            # A bare ValueError is a URL that does not parse, and would not say which.
            is_fit = type(error) is not ValueError and self._redactor.is_clean(error)
            return error if is_fit else kind(message)
        if status in (404, 410):
            return FileNotFoundError(errno.ENOENT, message)
        if status in (401, 403, 407):
            return PermissionError(errno.EACCES, message)
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            return OSError(errno.ENOSPC, message)
        if status < 300 or is_passing(status):
            return OSError(message) if type(error).__name__ in _FINAL_NAMES else None
        return (UnsupportedError if isinstance(error, StatusError) else OSError)(message)

    def _about(self, text: str) -> str:
        return f"{_native.printable(self.name)}: {text}"
