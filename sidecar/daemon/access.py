"""Where the daemon listens, and who may ask it."""

import hmac
import ipaddress
from typing import NamedTuple
from urllib.parse import urlsplit

from sidecar.core.errors import InputError
from sidecar.core.settings import Settings, daemon_token

_REACHED_AT = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


class Address(NamedTuple):
    host: str  # empty for all interfaces
    port: int

    @property
    def url(self) -> str:
        host = self.host or "0.0.0.0"
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    @property
    def local_url(self) -> str:
        """Where this host reaches it."""
        return self._replace(host=_REACHED_AT.get(self.host, self.host)).url


def parse_address(text: str) -> Address:
    host, colon, port = text.rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    has_port = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535
    if not colon or not has_port or "/" in host or (":" in host and not is_bracketed):
        raise InputError(f"cannot listen on {text!r}: write HOST:PORT, such as 127.0.0.1:9477 or [::1]:9477")
    return Address(host[1:-1] if is_bracketed else host, int(port))


def is_loopback(host: str) -> bool:
    """Other names are not looked up: what they resolve to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def token_for(address: Address, settings: Settings) -> str | None:
    token = daemon_token(settings)
    if token is None and not is_loopback(address.host):
        raise InputError(
            f"other hosts can reach {address.url}, so it needs a token; set `token` in the settings, or SIDECAR_TOKEN"
        )
    return token


def names_this_host(host_header: str) -> bool:
    """False for the name of a web page that was made to resolve to loopback, to read the daemon through a browser."""
    try:
        return "@" not in host_header and is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def carries_token(authorization: str, token: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    matches = hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (given.strip(), token)))
    return matches and scheme.lower() == "bearer"
