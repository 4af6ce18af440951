"""Markdown in which text from outside stays text, with its secrets and home folders masked."""

import re
from collections.abc import Iterable, Sequence

from sidecar.core.secrets import mask_text
from sidecar.core.text import printable

_ANY_HOME = r"(?:/var|/usr|/export|/mnt/[a-z])?/(?:home|Users)/[^/\s:;,'\"]+|/root"


class Markdown:
    """Pass every such text through `code` or `block`. What the other methods are given is Markdown already."""

    def __init__(self, secrets: Iterable[str], homes: Iterable[str]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)  # one may hold another
        folders = sorted(filter(None, {home.rstrip("/") for home in homes}), key=len, reverse=True)
        self._home = re.compile(rf"(?:{'|'.join([*map(re.escape, folders), _ANY_HOME])})(?![\w-])")
        self._parts: list[str] = []

    def __str__(self) -> str:
        return "\n\n".join(self._parts) + "\n"

    def masked(self, text: str) -> str:
        return printable(self._home.sub("~", mask_text(text, self._secrets)))

    def code(self, text: str) -> str:
        text = self.masked(text) or " "
        ticks = _longer_than_any_run(text, 1)
        pad = " " if "`" in text else ""
        return f"{ticks}{pad}{text}{pad}{ticks}"

    def block(self, lines: Iterable[str]) -> None:
        text = "\n".join(map(self.masked, lines))
        fence = _longer_than_any_run(text, 3)
        self.add(f"{fence}text\n{text}\n{fence}")

    def add(self, paragraph: str) -> None:
        self._parts.append(paragraph)

    def heading(self, title: str) -> None:
        self.add(f"### {title}")

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = (headings, ["---"] * len(headings), *rows)
        self.add("\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines))


def _longer_than_any_run(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
