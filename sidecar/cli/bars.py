"""A stacked bar that can be read without colour, and without Unicode."""

import locale
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text


class Look(NamedTuple):
    glyph: str
    plain: str  # where the terminal cannot show the glyph
    style: str

    def mark(self, cells: int = 1) -> Text:
        return Text((self.glyph if _shows_unicode() else self.plain) * cells, self.style)


def _shows_unicode() -> bool:
    """Under the C locale Python writes UTF-8 regardless, so the locale is asked as well."""
    return all(
        name.lower().startswith("utf") for name in (sys.stdout.encoding or "", locale.nl_langinfo(locale.CODESET))
    )


LOOKS = {
    "weights": Look("█", "#", "blue"),
    "model": Look("█", "#", "blue"),
    "kv": Look("▓", "=", "cyan"),
    "buffers": Look("▚", "%", "bright_blue"),
    "overhead": Look("▒", "+", "magenta"),
    "stray": Look("!", "!", "bold red"),
    "orphan": Look("o", "o", "bold red"),
    "outsider": Look("x", "x", "bold yellow"),
    "reserve": Look("r", "r", "yellow"),
    "idle": Look("░", "~", "yellow"),
    "free": Look("·", ".", "dim"),
}
_MODEL_STYLES = ("blue", "green", "magenta", "cyan", "bright_blue", "bright_green")
MODEL_LOOKS = {
    f"model {plain}": Look(glyph, plain, style)
    for glyph, plain, style in zip("█▒▓░▚▄", "#=%+@o", _MODEL_STYLES, strict=True)
}
LOOKS |= MODEL_LOOKS


def bar(pieces: Sequence[tuple[str, int]], total: int, width: int) -> Text:
    """`pieces` are (a key of LOOKS, bytes). What they leave of `total` is free; what exceeds it is cut off."""
    text, drawn, summed = Text(), 0, 0
    for kind, size in pieces:
        summed += max(0, size)
        edge = min(width, round(summed / max(total, 1) * width))
        if edge == drawn < width and size * width * 4 >= total > 0 and kind != "free":
            edge += 1  # a quarter of a cell is worth seeing
        text.append_text(LOOKS[kind].mark(max(0, edge - drawn)))
        drawn = max(drawn, edge)
    return text.append_text(LOOKS["free"].mark(width - drawn))


def legend(labels: Sequence[tuple[str, str]]) -> Text:
    """`labels` are (a key of LOOKS, its name)."""
    return Text("  ").join(Text.assemble(LOOKS[kind].mark(), f" {label}") for kind, label in labels)
