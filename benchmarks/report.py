"""The table of results."""

from collections.abc import Iterable
from typing import NamedTuple

_VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


class Unmeasured(Exception):
    """This host lacks something that a part needs."""


class Row(NamedTuple):
    what: str
    figure: str
    target: str
    met: bool | None
    method: str


def table(rows: Iterable[Row]) -> str:
    lines = [("What", "Figure", "Target", "Result", "Method"), ("---",) * 5]
    lines += [(row.what, row.figure, row.target, _VERDICTS[row.met], row.method) for row in rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in line) + " |" for line in lines
    )


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"
