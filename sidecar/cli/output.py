"""Writing to the terminal."""

import io
import sys
from typing import TYPE_CHECKING, TextIO, cast

import msgspec

from sidecar.core.secrets import mask_text
from sidecar.core.text import printable

if TYPE_CHECKING:
    from rich.console import Console

PIPED_WIDTH = 120


class _Unpadded(io.TextIOBase):
    """Tables are padded to their width, which only gets in the way in a file or a paste."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        *lines, rest = text.split("\n")
        self._stream.write("".join(f"{line.rstrip(' ')}\n" for line in lines) + rest)
        self._stream.flush()
        return len(text)


def console(*, stderr: bool = False) -> "Console":
    """Colour only on a terminal, and never under NO_COLOR. Markup is off, so users' text stays text."""
    from rich.console import Console  # the daemon has no use for it

    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    on_terminal = stream.isatty()
    return Console(
        file=stream if on_terminal else cast("TextIO", _Unpadded(stream)),
        force_terminal=on_terminal,
        width=None if on_terminal else PIPED_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


def warn(message: str) -> None:
    print("sidecar:", "\n".join(map(printable, mask_text(message).splitlines())), file=sys.stderr)


def json_bytes(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def print_json(value: object) -> None:
    sys.stdout.buffer.write(json_bytes(value))
