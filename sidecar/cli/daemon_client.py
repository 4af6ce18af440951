"""Asks a daemon for its status."""

import http.client
from contextlib import closing
from urllib.parse import SplitResult, urlsplit

import msgspec

from sidecar.core.errors import InputError
from sidecar.core.status import Status
from sidecar.daemon.access import parse_address

ANSWER_SECONDS = 5.0
LARGEST_ANSWER = 64 * 2**20


class NoDaemon(Exception):
    """Nothing answers at the address, or not as the daemon does."""


def local_url(listen: str) -> str:
    """Where this host reaches a daemon that listens on `listen`."""
    return parse_address(listen).local_url


def fetch_status(url: str, token: str | None) -> Status:
    """Takes no proxy and follows no redirect, so that the token goes nowhere else."""
    parts = _parts(url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    if token and not token.isprintable():
        raise InputError("the token holds a control character")
    headers = {"Authorization": f"Bearer {token}".encode()} if token else {}
    try:
        with closing(connect(parts.netloc, timeout=ANSWER_SECONDS)) as connection:
            connection.request("GET", parts.path.rstrip("/") + "/status", headers=headers)
            answer = connection.getresponse()
            body = answer.read(LARGEST_ANSWER)
    except OSError as error:
        raise NoDaemon(error.strerror or str(error)) from None
    except (http.client.HTTPException, UnicodeError):
        raise NoDaemon("it does not speak HTTP") from None
    if answer.status == 401:
        problem = "did not accept the token" if token else "needs a token"
        raise InputError(f"the daemon at {url} {problem}; set `token` in the settings, or SIDECAR_TOKEN")
    if answer.status != 200:
        raise NoDaemon(f"the answer was HTTP {answer.status}")
    try:
        return msgspec.json.decode(body, type=Status)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise NoDaemon(f"the answer is not a status of this release: {error}") from None


def _parts(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and not set(url) & set(" @?#")
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InputError("the daemon's URL must look like http://127.0.0.1:9477")
