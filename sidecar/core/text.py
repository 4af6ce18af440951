"""Text from outside (model IDs, process names, log lines) made safe to show, and the parts of sentences."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """One line with no terminal escapes: control characters and undecodable bytes become visible escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def storable(text: str) -> str:
    """The text with undecodable bytes escaped, since JSON and SQLite accept only valid Unicode."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def listed(items: Sequence[str], most: int = 4) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def unseen_space(text: str, line: int) -> str:
    """What to add to a YAML syntax error on that line, counted from 0, if its likely cause cannot be seen."""
    near = text.split("\n", line + 1)[max(line - 1, 0) : line + 1]
    if near and near[-1].lstrip(" -").startswith("\t"):
        return "; indent with spaces, not tabs"
    return "; there is a no-break space on this line or the one before" * any("\xa0" in each for each in near)


def sentence(text: object) -> str:
    return f"{str(text).rstrip('.')}."


def capitalised(text: str) -> str:
    """Only a plain word is changed, since a name such as vLLM or llama.cpp keeps its case."""
    first = text.partition(" ")[0]
    return text[:1].upper() + text[1:] if first.isalpha() and first.islower() else text


def continued(text: str) -> str:
    """A sentence as the second part of another."""
    return text[0].lower() + text[1:]
