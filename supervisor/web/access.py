"""Who may see the dashboard. Loopback is not enough: other users share it, and so does every page in a browser.

A browser sends a host's cookies to all of its ports, and so to a colleague's server. Ours is therefore bound to a
path that only the token's owner knows. That path alone opens nothing either, so an address bar may be shown.
"""

import hmac
import re
import secrets
from pathlib import Path

from .. import text
from ..durable import read_file, write_file
from ..errors import UsageError
from ..home import Home

TOKEN = re.compile(r"[A-Za-z0-9_-]{32,200}")
# Any port, since a tunnel may end on another one.
LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
COOKIE = "supervisor"


def token_file(home: Home) -> Path:
    return home.path / "dashboard.token"


def own_token(home: Home) -> str:
    """Made on first use, and kept, so that a bookmark and a scraper outlast the daemon."""
    path = token_file(home)
    try:
        if not path.exists():
            write_file(path, f"{secrets.token_urlsafe(32)}\n".encode(), replace=False)
        token = text.decode(read_file(path, 4096)).strip()
    except UnicodeError:
        token = ""
    except OSError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}. Remove it, and a new token is made.") from None
    if not TOKEN.fullmatch(token):
        raise UsageError(f"{path} must hold 32 to 200 letters, digits or dashes. Remove it, and a new token is made.")
    return token


class Access:
    def __init__(self, token: str) -> None:
        self._token = token
        self.place = f"/at/{self._derived('place')[:16]}/"
        self.cookie = self._derived("cookie")

    def _derived(self, purpose: str) -> str:
        return hmac.new(self._token.encode(), purpose.encode(), "sha256").hexdigest()

    def is_token(self, given: str) -> bool:
        return _same(given.strip(), self._token)

    def is_bearer(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        return scheme.lower() == "bearer" and self.is_token(given)

    def is_session(self, path: str, cookie: str) -> bool:
        return _same(path[: len(self.place)], self.place) and _same(cookie, self.cookie)


def _same(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)


def why_foreign(host: str, origins: list[str]) -> str | None:
    """A site can point its own name at loopback, but cannot hide that name, nor where its script came from."""
    if not LOOPBACK.fullmatch(host):
        return "the dashboard answers only as 127.0.0.1 or localhost. From elsewhere, use a tunnel: ssh -L"
    if any(origin.lower() != f"http://{host.lower()}" for origin in origins):
        return "the dashboard does not answer other sites' pages."
    return None
