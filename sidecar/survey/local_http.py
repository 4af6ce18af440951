"""One small HTTP question to a server on this host. An HTTP library would cost more to import than a launch may."""

import msgspec

_SECONDS = 1.0
_LARGEST_ANSWER = 1 << 22
_LOADING = (502, 503)


def get(url: str, headers: str = "") -> tuple[int, bytes] | None:
    """The status and the body, or None if nothing answers. `headers` holds whole lines."""
    import socket
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(url)
        # An entry's proxy may point at a llama-swap, where this route starts a model.
        if parts.scheme != "http" or "/upstream/" in parts.path:
            return None
        with socket.create_connection((parts.hostname, parts.port or 80), _SECONDS) as connection:
            host = parts.netloc.rpartition("@")[2]
            connection.sendall(f"GET {parts.path} HTTP/1.0\r\nHost: {host}\r\n{headers}\r\n".encode())
            with connection.makefile("rb") as stream:
                head, _, body = stream.read(_LARGEST_ANSWER).partition(b"\r\n\r\n")
        return int(head.split()[1]), body
    except (OSError, ValueError, IndexError):
        return None


def is_serving(url: str) -> bool:
    """An open port is not enough: Docker's proxy accepts for a container that is loading, and llama.cpp says 503."""
    answer = get(f"{url.rstrip('/')}/health")
    return answer is not None and answer[0] not in _LOADING


class _Sleep(msgspec.Struct):
    is_sleeping: bool


def is_sleeping(url: str) -> bool | None:
    """None if the engine does not say."""
    status, body = get(f"{url.rstrip('/')}/is_sleeping") or (0, b"")
    try:
        return msgspec.json.decode(body, type=_Sleep).is_sleeping if status == 200 else None
    except msgspec.DecodeError:
        return None


class _Running(msgspec.Struct):
    model: str
    state: str


def swap_states(url: str, key: str | None) -> dict[str, str] | None:
    """llama-swap's state of each model that is not stopped, or None if it does not say."""
    status, body = get(f"{url}/running", f"Authorization: Bearer {key}\r\n" if key else "") or (0, b"")
    try:
        running = msgspec.json.decode(body, type=dict[str, list[_Running]])["running"] if status == 200 else None
    except (msgspec.DecodeError, KeyError):
        return None
    return None if running is None else {each.model: each.state for each in running}
