"""The sidecar's own prefix in a command: `sidecar exec ... --`, or the launcher of a derived config."""

import os
from collections.abc import Sequence

from msgspec import Struct

LAUNCHER_NAME = "sidecar-launch"

_OPTIONS = ("--model", "--mode", "--config", "--swap-config")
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
        name = os.path.basename(word)
        if name not in ("sidecar", LAUNCHER_NAME):
            continue
        options: dict[str, str] = {}
        end = _read_options(argv, at + 1, options)
        if name == "sidecar":
            if list(argv[end : end + 1]) != ["exec"]:
                continue
            end = _read_options(argv, end + 1, options)
        if list(argv[end : end + 1]) == ["--"]:
            end += 1
        command = [*argv[: _prefix_start(argv, at)], *argv[end:]]
        return Unwrapped(command, True, options.get("--model"), options.get("--mode"), options.get("--config"))
    return Unwrapped(list(argv))


def _read_options(argv: Sequence[str], at: int, options: dict[str, str]) -> int:
    while at < len(argv):
        name, equals, value = argv[at].partition("=")
        if name not in _OPTIONS or not (equals or at + 1 < len(argv)):
            break
        options[name] = value if equals else argv[at + 1]
        at += 1 if equals else 2
    return at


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
