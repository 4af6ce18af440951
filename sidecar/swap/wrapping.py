"""Finds the sidecar's own prefix in a command: `sidecar exec ... --`, or the launcher of a derived config."""

import os
from collections.abc import Sequence

from msgspec import Struct

from sidecar.core.invocation import exec_arguments, read_exec_options

LAUNCHER_NAME = "sidecar-launch"

_TOOL_RUNNERS = ("uvx", "pipx")  # what stands before the sidecar there only fetches it


class Unwrapped(Struct):
    argv: list[str]
    wrapped: bool = False
    model: str | None = None
    mode: str | None = None
    config: str | None = None


def unwrap(argv: Sequence[str]) -> Unwrapped:
    """The command without the prefix, and the prefix's options. What precedes it, such as `env A=1`, is kept."""
    for at, word in enumerate(argv):
        name, rest = os.path.basename(word), list(argv[at + 1 :])
        arguments = exec_arguments(rest) if name == "sidecar" else rest if name == LAUNCHER_NAME else None
        if arguments is not None:
            options, inner = read_exec_options(arguments, os.environ.get("PATH", os.defpath))
            command = [*argv[: _prefix_start(argv, at)], *inner]
            return Unwrapped(command, True, options.get("--model"), options.get("--mode"), options.get("--config"))
    return Unwrapped(list(argv))


def _prefix_start(argv: Sequence[str], at: int) -> int:
    """Where the words begin that only serve to start the sidecar."""
    names = [os.path.basename(word) for word in argv[:at]]
    if names[-1:] == ["-m"]:
        return max((index for index, name in enumerate(names) if name.startswith("python")), default=0)
    if names[-1:] == ["sh"]:
        return at - 1
    return next((index for index, name in enumerate(names) if name in _TOOL_RUNNERS), at)


def is_wrapped(argv: Sequence[str]) -> bool:
    """Also true where the prefix is inside one word, as in the text of `sh -c`."""
    return unwrap(argv).wrapped or any(unwrap(word.split()).wrapped for word in argv if "sidecar" in word)
