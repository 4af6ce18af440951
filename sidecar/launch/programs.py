"""Finding programs, and reading the small files that a command names."""

import os
import stat
from collections.abc import Callable

from sidecar.core.launches import Command

ReadFile = Callable[[str], bytes | None]

SHELLS = frozenset(("sh", "bash", "dash", "zsh", "ksh", "ash", "fish"))
_LARGEST_FILE = 1 << 20
_LONGEST_SHEBANG = 512


def find_program(name: str, command: Command) -> str | None:
    """The file that llama-swap would run: its own PATH comes before the entry's."""
    on_swap_path = None if command.swap_path is None else find_on_path(name, command.swap_path, command.cwd)
    return on_swap_path or find_on_path(name, command.env.get("PATH", os.defpath), command.cwd)


def find_on_path(name: str, path: str, cwd: str) -> str | None:
    for folder in [""] if "/" in name else path.split(":"):
        candidate = os.path.join(cwd, folder, name)
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate
    return None


def read_small_file(path: str, limit: int = _LARGEST_FILE) -> bytes | None:
    """The start of a regular file. A pipe is left unopened, since its content is meant for the engine."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(path, "rb") as file:
            return file.read(limit)
    except (OSError, ValueError):
        return None


def shebang(path: str | None) -> list[str]:
    """A script's interpreter and its options, without any `env` in front."""
    head = read_small_file(path, _LONGEST_SHEBANG) if path else None
    if not head or not head.startswith(b"#!"):
        return []
    words = os.fsdecode(head[2:].partition(b"\n")[0]).split()
    if words and os.path.basename(words[0]) == "env":
        return words[2:] if words[1:2] == ["-S"] else words[1:]
    return words
