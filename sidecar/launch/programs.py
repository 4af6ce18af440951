"""Finding programs, and reading the small files that a command names."""

import os
import stat

from sidecar.core.invocation import find_on_path
from sidecar.core.launches import Command

SHELLS = frozenset(("sh", "bash", "dash", "zsh", "ksh", "ash", "fish"))
_LARGEST_FILE = 1 << 20


def find_program(name: str, command: Command) -> str | None:
    """The file that llama-swap would run: its own PATH comes before the entry's."""
    on_swap_path = None if command.swap_path is None else find_on_path(name, command.swap_path, command.cwd)
    return on_swap_path or find_on_path(name, command.env.get("PATH", os.defpath), command.cwd)


def read_small_file(path: str, limit: int = _LARGEST_FILE) -> bytes | None:
    """The start of a regular file. A pipe is left unopened, since its content is meant for the engine."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(path, "rb") as file:
            return file.read(limit)
    except (OSError, ValueError):
        return None
