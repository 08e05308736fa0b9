"""Keeps the credentials that a URL may hold out of names and errors."""

import re
import urllib.parse

from .. import _native

# The first form is a password with a "/", "?" or "#" in it: what follows the colon is no port.
_USERINFO = re.compile(r"(?<=://)(?:[^/?#:@\[]*:(?!:|\d*(?:[/?#]|$)).*@|[^/?#]*@)", re.DOTALL)
_QUERY = re.compile(r"\?.*", re.DOTALL)
_SHORTEST_SECRET = 4  # Hiding the "1" of "dl=1" would only garble a message.


def public_name(url: str) -> str:
    """Without the user, the password, the query and the fragment."""
    name = _QUERY.sub("", _USERINFO.sub("", url))
    # Other stores take a "#" as part of a key.
    return re.sub(r"(https?://[^#]*)#.*", r"\1", name, flags=re.DOTALL | re.IGNORECASE)


class Redactor:
    """For the errors of other libraries, which quote a URL, its parts, or a redirect's target."""

    def __init__(self, url: str) -> None:
        users = [part for found in _USERINFO.findall(url) for part in re.split("[:@/?#]", found)]
        values = [field.split("=", 1)[-1] for field in url.partition("?")[2].split("&")]
        forms = {form for part in users + values for form in (part, urllib.parse.unquote(part))}
        self._secrets = sorted((f for f in forms if len(f) >= _SHORTEST_SECRET), key=len)[::-1]

    def _hide(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)

    def describe(self, error: BaseException) -> str:
        line = self._hide(str(error)).strip().partition("\n")[0][:300]
        return _native.printable(line or type(error).__name__)

    def is_clean(self, error: BaseException | None) -> bool:
        """Whether it can be shown as it is, with all that is chained to it."""
        pending, seen = [error], set()
        while pending:
            if (each := pending.pop()) is None or id(each) in seen:
                continue
            seen.add(id(each))
            if self._hide(text := f"{each} {each!r}") != text:
                return False
            pending += [each.__cause__, each.__context__]
        return True
