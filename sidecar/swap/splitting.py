"""A `cmd` string to words, as llama-swap splits it, and back. No shell is involved."""

import re
from collections.abc import Iterable, Iterator

# Go's idea of white space, which leaves out the four separators that Python adds.
_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_PIECE = re.compile(
    r"""(?P<gap>[ \t\n]+)|(?P<bare>[^ \t\n'"\\]+)|\\(?P<escaped>.?)|'(?P<single>[^']*)'?"""
    r"""|"(?P<double>[^"\\]*(?:\\.?[^"\\]*)*)"?""",
    re.DOTALL,
)
_ESCAPED_IN_DOUBLE_QUOTES = re.compile(r'\\([$`"\\])')
_NEEDS_ESCAPE = re.compile(r"[^\w@%+=:./-]")


def drop_comments(command: str) -> str:
    if "#" not in command:
        return command
    return "\n".join(line for line in command.split("\n") if not line.lstrip(_SPACE).startswith("#"))


def _without_continuation(line: str) -> str:
    trimmed = line.strip(_SPACE)
    return f"{trimmed[:-1]} " if trimmed.endswith("\\") else line


def _words(command: str) -> Iterator[tuple[str, str]]:
    """Each word, and how it is spelt."""
    text = "\n".join(map(_without_continuation, drop_comments(command).split("\n")))
    pieces: list[str] = []
    start = 0
    for piece in _PIECE.finditer(text):
        kind = piece.lastgroup or ""
        if kind == "gap":
            if pieces:
                yield "".join(pieces), text[start : piece.start()]
            pieces, start = [], piece.end()
        else:
            pieces.append(_ESCAPED_IN_DOUBLE_QUOTES.sub(r"\1", piece[kind]) if kind == "double" else piece[kind])
    if pieces:
        yield "".join(pieces), text[start:]


def split_command(command: str) -> list[str]:
    return [word for word, _ in _words(command)]


def respell(command: str, words: Iterable[str]) -> str:
    """`words` as a command. Those that `command` has keep their spelling, and `${...}` in the others stays a macro."""
    spelling = dict(_words(command))
    return " ".join(spelling.get(word) or _quote_around_macros(word) for word in words)


def _quote_around_macros(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'" if "${" in word else _quote(word)


def join_command(words: Iterable[str]) -> str:
    """Text that splits into `words`, holds no macro, and can stand in a plain YAML scalar."""
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    # Empty quotes keep a line's ends from looking like a comment or a continuation, and a colon from ending a key.
    text = _NEEDS_ESCAPE.sub(lambda odd: "'\n'" if odd[0] == "\n" else f"\\{odd[0]}", word)
    return text if text and not _NEEDS_ESCAPE.match(text[-1]) and text[-1] != ":" else f"{text}''"
