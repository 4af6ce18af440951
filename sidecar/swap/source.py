"""Where llama-swap's config lives: on its command line, or named in the head of a derived config."""

import os
from collections.abc import Sequence

from msgspec import Struct

from sidecar.core.errors import InputError

CONFIG_ENDINGS = (".yaml", ".yml")  # of the files that llama-swap reads in a folder
DERIVED_MARK = "# Derived by llama-swap-sidecar."
_FILE_LABEL = "# Source file: "
_FOLDER_LABEL = "# Source folder: "
_HEAD_BYTES = 32768
_SWITCHES = ("watch-config", "validate", "version", "h", "help")


class ConfigSource(Struct, frozen=True):
    """llama-swap's `-config` and `-config-dir`."""

    file: str | None = None
    folder: str | None = None

    def __str__(self) -> str:
        return " and ".join(self.paths())

    def paths(self) -> list[str]:
        return [path for path in (self.file, self.folder) if path]

    def files(self) -> list[str]:
        """In the order in which llama-swap merges them."""
        first = [self.file] if self.file else []
        if not self.folder:
            return first
        try:
            names = sorted(os.listdir(self.folder), key=os.fsencode)
        except OSError as error:
            raise InputError(f"{self.folder}: cannot read llama-swap's config folder: {error.strerror}") from None
        paths = (os.path.join(self.folder, name) for name in names if name.endswith(CONFIG_ENDINGS))
        return first + [path for path in paths if not os.path.isdir(path)]

    def argument(self) -> str:
        """As `--swap-config` takes it."""
        return os.pathsep.join(self.paths())

    def resolved(self) -> "ConfigSource":
        """With symbolic links followed, for comparing."""
        return ConfigSource(*(path and os.path.realpath(path) for path in (self.file, self.folder)))


class Certificate(Struct, frozen=True):
    """A file of certificates to trust for llama-swap, beside the system's."""

    path: str
    any_name: bool  # on this host it is reached by an address, which certificates seldom name


def source_at(path: str) -> ConfigSource:
    """From `--swap-config`: a file, a folder, or FILE:FOLDER."""
    file, both, folder = path.partition(os.pathsep)
    if both and not os.path.exists(path) and os.path.isdir(folder):
        return ConfigSource(os.path.abspath(file), os.path.abspath(folder))
    path = os.path.abspath(path)
    return ConfigSource(folder=path) if os.path.isdir(path) else ConfigSource(file=path)


def read_flags(argv: Sequence[str]) -> list[tuple[str, str, slice]]:
    """Each flag of llama-swap's command line as Go reads it: its name, its value, and its words in `argv`."""
    flags, at = [], 1
    while at < len(argv) and argv[at].startswith("-") and argv[at] not in ("-", "--"):
        name, equals, value = argv[at].lstrip("-").partition("=")
        end = at + 1
        if not equals and name not in _SWITCHES and end < len(argv):
            value, end = argv[end], end + 1
        flags.append((name, value, slice(at, end)))
        at = end
    return flags


def flag_values(argv: Sequence[str]) -> dict[str, str]:
    return {name: value for name, value, _ in read_flags(argv)}


def source_from_arguments(argv: Sequence[str], cwd: str | None) -> ConfigSource | None:
    """`argv` includes the program. None if a path is relative and `cwd` is not known."""
    flags = flag_values(argv)
    paths = [flags.get("config"), flags.get("config-dir")]
    if not any(paths):
        paths[0] = "config.yaml"  # the default of older releases
    if cwd is None and not all(os.path.isabs(path) for path in paths if path):
        return None
    return ConfigSource(*(os.path.normpath(os.path.join(cwd or "/", path)) if path else None for path in paths))


def url_from_arguments(argv: Sequence[str]) -> str:
    """Where this host reaches a llama-swap that was started with `argv`."""
    flags = flag_values(argv)
    scheme, default = ("https", ":8443") if flags.get("tls-cert-file") else ("http", ":8080")
    host, _, port = (flags.get("listen") or default).rpartition(":")
    return f"{scheme}://{'127.0.0.1' if host in ('', '0.0.0.0', '[::]') else host}:{port}"


def derived_head(source: ConfigSource) -> str:
    """The comment that opens a derived config, from which `origin_of` reads its source."""
    named = ((_FILE_LABEL, source.file), (_FOLDER_LABEL, source.folder))
    lines = [f"{label}{''.join(map(_escaped, path))}\n" for label, path in named if path]
    return f"{DERIVED_MARK} Edit the source instead: changes here are overwritten.\n{''.join(lines)}"


def _escaped(char: str) -> str:
    return char if char.isprintable() and char not in "%$" else "".join(f"%{byte:02X}" for byte in os.fsencode(char))


def _unescaped(text: bytes) -> str:
    if b"%" in text:
        from urllib.parse import unquote_to_bytes

        text = unquote_to_bytes(text)
    return os.fsdecode(text)


def origin_of(path: str) -> ConfigSource | None:
    """The source that a derived config names. None for any other file."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            lines = file.read(_HEAD_BYTES).splitlines()[:3]
    except OSError:
        return None
    if not lines or not lines[0].startswith(DERIVED_MARK.encode()):
        return None
    found = [
        next((_unescaped(line[len(label) :]) for line in lines if line.startswith(label.encode())), None)
        for label in (_FILE_LABEL, _FOLDER_LABEL)
    ]
    return ConfigSource(*found) if any(found) else None


def original(source: ConfigSource) -> ConfigSource:
    """`source` itself, unless it is a derived config."""
    origin = origin_of(source.file) if source.file else None
    return ConfigSource(origin.file, origin.folder or source.folder) if origin else source


def leads_to(loaded: ConfigSource, source: ConfigSource) -> bool:
    """Whether `loaded` is `source`, or is derived from it."""
    return original(loaded).resolved() == source.resolved()
