"""The container client of a launch, and where its engine runs."""

import hashlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec

from sidecar.core.invocation import find_on_path
from sidecar.core.paths import writable_by_others
from sidecar.launch.options import Option, has_option, last_value, name_set, read_options
from sidecar.launch.prefixes import InnerCommand
from sidecar.launch.programs import read_small_file

T = TypeVar("T")

# local: its files are ours. sibling: on this host, but outside the container that the sidecar runs in.
Place = Literal["local", "sibling", "remote", "unknown"]

_TIMEOUT_SECONDS = 5.0
_GLOBAL_VALUES = name_set("""
    --config -c --context -H --host -l --log-level --tlscacert --tlscert --tlskey --cdi-spec-dir --cgroup-manager
    --conmon --connection --events-backend --hooks-dir --identity --imagestore --module --network-cmd-path
    --network-config-dir --out --root --runroot --runtime --runtime-flag --ssh --storage-driver --storage-opt --tmpdir
    --url --volumepath
""")
_CLIENT_VARIABLES = name_set("""
    DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_TLS_VERIFY DOCKER_CERT_PATH DOCKER_API_VERSION
    CONTAINER_HOST CONTAINER_CONNECTION CONTAINERS_CONF CONTAINERS_STORAGE_CONF
""")
_SNAP = "/snap/docker/current"
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0", "")


def ask(
    words: Sequence[str], env: Mapping[str, str] | None = None, cwd: str = "/", seconds: float = _TIMEOUT_SECONDS
) -> bytes | None:
    """A client's output, or None if it fails or is late. It has no terminal, so nothing can prompt."""
    program = find_on_path(words[0], (os.environ if env is None else env).get("PATH", os.defpath), cwd)
    behind = [word for word in words[1:] if word.startswith("/") and os.path.isfile(word) and os.access(word, os.X_OK)]
    if not program or any(map(writable_by_others, [program, *behind])):
        return None
    try:
        process = subprocess.Popen(
            [program, *words[1:]],
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except (OSError, ValueError):
        return None
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        _end(process)
        return None
    return output if process.returncode == 0 else None


def _end(process: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):  # sudo and the client pass only the first one on
        with suppress(OSError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    if process.stdout:
        process.stdout.close()


def decode(answer: bytes | None, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(answer, type=kind) if answer else None
    except (ValueError, RecursionError):
        return None


class Client:
    """`docker`, `podman` or a stand-alone Compose, as one command calls it."""

    def __init__(self, inner: InnerCommand) -> None:
        self.inner = inner
        self.is_podman = inner.name.startswith("podman")
        self.is_compose = inner.name.endswith("-compose")
        self.options: list[Option] = []
        self.verb_at = inner.start + 1
        if not self.is_compose:
            self.options, self.verb_at = read_options(inner.words, inner.start + 1, _GLOBAL_VALUES)
        # sudo looks a bare name up on a PATH of its own.
        self._program = (None if inner.sudo else inner.program()) or inner.words[inner.start]

    def words(self) -> list[str]:
        """Calls the same container engine from any process, whatever its environment."""
        inner = self.inner
        chosen = {name: value for name, value in inner.env.items() if name in _CLIENT_VARIABLES}
        kept = [f"{name}={value}" for name, value in chosen.items() if not (inner.sudo and name in inner.shadowed)]
        program = self._program
        if self.is_compose:
            name = inner.name.removesuffix("-compose")
            program = (None if inner.sudo else find_on_path(name, inner.env.get("PATH", os.defpath), "/")) or name
        return [*(["/usr/bin/env", *kept] if kept else []), *self._sudo(chosen), program, *self._own_options()]

    def ask(self, *arguments: str, seconds: float = _TIMEOUT_SECONDS) -> bytes | None:
        return ask([*self.words(), *arguments], self._process_env(), self.inner.cwd, seconds)

    def ask_as_written(self, arguments: Sequence[str], extra: Mapping[str, str]) -> bytes | None:
        """The command's own program with all of its variables, which Compose fills into its files."""
        words = [*self._sudo({**self.inner.env, **extra}, *extra), self._program, *self._own_options(), *arguments]
        return ask(words, {**self._process_env(), **extra}, self.inner.cwd)

    def place(self) -> Place:
        address = self._address()
        scheme, _, rest = (address or "").partition("://")
        if address is None:
            return "unknown"
        if scheme in ("", "unix") or scheme.startswith("/"):
            socket = rest or scheme or ("" if self.is_podman else "/var/run/docker.sock")
            return "sibling" if socket and _in_container() and _is_mounted_from_outside(socket) else "local"
        if (rest.rpartition("@")[2].partition("/")[0].rpartition(":")[0] or rest) in _LOOPBACK:
            return "sibling" if _in_container() else "local"
        # A TCP address may as well be a proxy for this host's socket.
        return "remote" if scheme == "ssh" else "unknown"

    def cannot_mount_because(self) -> str | None:
        """Why the engine might be barred from the state folder. A mount that fails stops the container."""
        if self.is_podman:
            user = last_value(read_options(self.inner.sudo, 1, ("-u", "-g"))[0], "-u", "--user")
            return f"Podman runs as {user}" if user not in (None, "root", "#0") else None
        return "Docker is confined as a snap" if os.path.exists(_SNAP) else None

    def _own_options(self) -> list[str]:
        return self.inner.words[self.inner.start + 1 : self.verb_at]

    def _process_env(self) -> dict[str, str]:
        return self.inner.command.env | self.inner.env if self.inner.sudo else self.inner.env

    def _sudo(self, env: Mapping[str, str], *more: str) -> list[str]:
        """sudo, with those of `env` that the command sets behind it."""
        inner = self.inner
        if not inner.sudo:
            return []
        late = [f"{name}={value}" for name, value in env.items() if name in inner.shadowed or name in more]
        return [*inner.sudo, *(["env"] if late and inner.assign_at is not None else []), *late]

    def _address(self) -> str | None:
        """The engine's address: empty for the default one, None if it cannot be told."""
        env, options = self.inner.env, self.options
        if self.is_podman:
            if address := last_value(options, "--url") or env.get("CONTAINER_HOST"):
                return address
            named = last_value(options, "-c", "--connection") or env.get("CONTAINER_CONNECTION")
            return None if named or has_option(options, "-r", "--remote") or "remote" in self.inner.name else ""
        context = last_value(options, "-c", "--context")
        if not context and (address := last_value(options, "-H", "--host") or env.get("DOCKER_HOST")):
            return address if "://" in address else f"tcp://{address}"
        home = os.path.join(env["HOME"], ".docker") if "HOME" in env else None
        folder = last_value(options, "--config") or env.get("DOCKER_CONFIG") or home
        return _context_address(folder and os.path.join(self.inner.cwd, folder), context or env.get("DOCKER_CONTEXT"))


def _context_address(folder: str | None, context: str | None) -> str | None:
    if folder and not context:
        settings = decode(read_small_file(os.path.join(folder, "config.json")), dict[str, Any]) or {}
        context = str(settings.get("currentContext") or "")
    if not context or context == "default":
        return ""
    path = os.path.join(folder or "/", "contexts/meta", hashlib.sha256(os.fsencode(context)).hexdigest(), "meta.json")
    try:
        return str((decode(read_small_file(path), dict[str, Any]) or {})["Endpoints"]["docker"]["Host"])
    except (KeyError, TypeError):
        return None


def on_host_network() -> bool:
    """A container sees its engine's bridge only if it has the host's network."""
    return any(os.path.exists(f"/sys/class/net/{bridge}") for bridge in ("docker0", "podman0"))


def _in_container() -> bool:
    return os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")


def _is_mounted_from_outside(socket: str) -> bool:
    return is_bind_mounted(os.path.realpath(socket), os.fsdecode(read_small_file("/proc/self/mountinfo") or b""))


def is_bind_mounted(path: str, mountinfo: str) -> bool:
    """Whether `path` lies in a part of a file system that was mounted here, as `-v /run/docker.sock:...` does."""
    mounts = [fields[3:5] for line in mountinfo.splitlines() if len(fields := line.split()) > 4]
    above = [(point, root) for root, point in mounts if point != "/" and (path + "/").startswith(point + "/")]
    return bool(above) and max(reversed(above), key=lambda mount: len(mount[0]))[1] != "/"
