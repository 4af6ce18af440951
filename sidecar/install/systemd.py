"""systemd's unit files: where they are, what they say, and how words are written in them."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from sidecar.core.errors import InputError
from sidecar.core.paths import APP, home

SERVICE = f"{APP}.service"
DROP_IN = f"zz-{APP}.conf"  # drop-ins apply in the order of their names, and this one must follow override.conf

_SYSTEMCTL_SECONDS = 180
_QUERY_SECONDS = 10
_SYSTEM_FOLDERS = ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")


@dataclass(frozen=True)
class Manager:
    """The system's service manager, or this user's. All of its files are below `root`."""

    root: str
    for_user: bool

    def folders(self) -> list[str]:
        """Where units are looked for, first match first. New ones go in the first."""
        folders = [f"{base}/systemd/{'user' if self.for_user else 'system'}" for base in _SYSTEM_FOLDERS]
        if self.for_user:
            own = (os.environ.get("XDG_CONFIG_HOME") or f"{home()}/.config", f"{home()}/.local/share")
            folders = [f"{own[0]}/systemd/user", *folders[:2], f"{own[1]}/systemd/user", *folders[2:]]
        return [os.path.join(self.root, folder.lstrip("/")) for folder in folders]

    def is_running(self) -> bool:
        return os.path.isdir(os.path.join(self.root, "run/systemd/system"))

    def command(self, *arguments: str) -> list[str]:
        return ["systemctl", *(["--user"] if self.for_user else []), *arguments]

    def _ask(self, *arguments: str) -> str:
        return _output(self.command(*arguments)) if self.root == "/" and self.is_running() else ""

    def main_pid(self, unit: str) -> int | None:
        return int(self._ask("show", "--value", "--property=MainPID", unit).strip() or 0) or None

    @cached_property
    def environment(self) -> dict[str, str]:
        """What the manager gives to each of its units."""
        pairs = (line.partition("=") for line in self._ask("show-environment").splitlines())
        return {name: " ".join(split_words(value.removeprefix("$"))) for name, _, value in pairs}

    def log_since(self, unit: str, time: float) -> str:
        """The last lines that the unit's own processes wrote."""
        match = f"_SYSTEMD_{'USER_' * self.for_user}UNIT={unit}"
        return _output(["journalctl", "--quiet", "--output=cat", "--lines=8", f"--since=@{time:.3f}", match])

    def service_path(self) -> str:
        return os.path.join(self.folders()[0], SERVICE)

    def drop_in_path(self, unit: str) -> str:
        return os.path.join(self.folders()[0], f"{unit}.d", DROP_IN)

    def drop_ins(self) -> dict[str, str]:
        """The sidecar's, by the unit that each changes."""
        units = (name.removesuffix(".d") for name in _names(self.folders()[0]) if name.endswith(".service.d"))
        return {unit: self.drop_in_path(unit) for unit in units if os.path.exists(self.drop_in_path(unit))}

    def service_names(self) -> list[str]:
        """A template's instances have no files: those are named that are enabled, have a drop-in, or are loaded."""
        names = set(self._ask("list-units", "--all", "--plain", "--no-legend", "*@*.service").split())
        for folder in self.folders():
            for name in _names(folder):
                names.update(_names(f"{folder}/{name}") if name.endswith(".wants") else [name.removesuffix(".d")])
        return sorted(name for name in names if name.endswith(".service") and not name.endswith("@.service"))

    def read(self, name: str) -> "Unit | None":
        """The unit as it is without the sidecar's drop-in."""
        names = (name, re.sub(r"@.*", "@.service", name))
        paths = (os.path.join(folder, each) for each in names for folder in self.folders())
        if not (main := next(filter(os.path.exists, paths), None)):
            return None
        extras = {
            file: os.path.join(folder, f"{each}.d", file)
            for folder in reversed(self.folders())
            for each in reversed(names)
            for file in _names(os.path.join(folder, f"{each}.d"))
            if file.endswith(".conf") and file != DROP_IN
        }
        return Unit(name, self, main, _service_section([main, *(extras[file] for file in sorted(extras))]))


@dataclass(frozen=True)
class Unit:
    name: str
    manager: Manager
    path: str
    settings: dict[str, list[str]]  # of [Service], as written

    def value(self, key: str) -> str:
        return (self.settings.get(key) or [""])[-1]

    def words(self, key: str) -> list[str]:
        """Of a setting that is a list, and may be given several times."""
        return [word for line in self.settings.get(key, []) for word in split_words(line)]

    def is_on(self, key: str) -> bool:
        return self.value(key).lower() not in ("", "no", "false", "off", "0")


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _service_section(paths: Iterable[str]) -> dict[str, list[str]]:
    settings: dict[str, list[str]] = {}
    for path in paths:
        section = ""
        for line in _logical_lines(path):
            key, equals, value = (part.strip() for part in line.partition("="))
            if key.startswith("["):
                section = key
            elif equals and section == "[Service]":
                settings[key] = [*settings.get(key, []), value] if value else []
    return settings


def _logical_lines(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = [line.strip() for line in file]
    except OSError:
        return []
    return "\n".join(line for line in lines if not line.startswith(("#", ";"))).replace("\\\n", " ").split("\n")


def split_words(text: str) -> list[str]:
    """A setting's words, with variables and specifiers still in them."""
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def quote(word: str) -> str:
    """One word of a setting."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%+=:,./$-]+", word, re.ASCII):
        return word
    if "'" not in word and "\\" not in word and word.isprintable():
        return f"'{word}'"
    escaped = word.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(char if char.isprintable() else _as_bytes(char) for char in escaped) + '"'


def _as_bytes(char: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))


def command_line(words: Sequence[str]) -> str:
    """The words of an Exec setting, in whose arguments systemd would expand `$`."""
    return " ".join([quote(words[0]), *(quote(word.replace("$", "$$")) for word in words[1:])])


def _output(command: Sequence[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_QUERY_SECONDS).stdout
    except (subprocess.TimeoutExpired, OSError):
        return ""


def run_systemctl(command: Sequence[str]) -> str | None:
    """What went wrong, if anything did."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SYSTEMCTL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer within {_SYSTEMCTL_SECONDS} s"
    except OSError as error:
        return error.strerror
    if done.returncode == 0:
        return None
    return done.stderr.strip() or f"exit status {done.returncode}"


def managers(root: str, only: str | None) -> list[Manager]:
    """This user's first, unless the user is root."""
    if not os.path.isdir(root):
        raise InputError(f"--root {root} is not a folder")
    order = (False, True) if os.geteuid() == 0 else (True, False)
    return [Manager(os.path.abspath(root), user) for user in order if only in (None, "user" if user else "system")]
