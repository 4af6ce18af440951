"""Options in front of another command, read as getopt, pflag and clap read them."""

from collections.abc import Container, Sequence

from msgspec import Struct


class Option(Struct, frozen=True):
    name: str  # with its dashes
    value: str | None
    at: int  # the word that names it
    end: int  # the first word after it and its value


def read_options(
    words: Sequence[str], start: int, with_value: Container[str], *, until: Container[str] = ()
) -> tuple[list[Option], int]:
    """The options from `start` on, and the index of the first operand. It stops after an option in `until`."""
    options: list[Option] = []
    at = start
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        if words[at] == "--":
            return options, at + 1
        for name, value in _split(words[at], with_value):
            if value is None and name in with_value and at + 1 < len(words):
                options.append(Option(name, words[at + 1], at, at + 2))
            else:
                options.append(Option(name, value, at, at + 1))
        at = options[-1].end
        if options[-1].name in until:
            break
    return options, at


def _split(word: str, with_value: Container[str]) -> list[tuple[str, str | None]]:
    """`--name=value`, or a cluster such as `-it`, `-ie`, `-eA=1` or `-e=A=1`."""
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        return [(name, value if equals else None)]
    found: list[tuple[str, str | None]] = []
    for position in range(1, len(word)):
        name = "-" + word[position]
        if word.startswith("=", position + 1) and position + 2 < len(word):
            return [*found, (name, word[position + 2 :])]
        if name in with_value:
            return [*found, (name, word[position + 1 :] or None)]
        found.append((name, None))
    return found


def values_of(options: Sequence[Option], *names: str) -> list[str]:
    return [option.value for option in options if option.name in names and option.value is not None]


def last_value(options: Sequence[Option], *names: str) -> str | None:
    return next(reversed(values_of(options, *names)), None)


def has_option(options: Sequence[Option], *names: str) -> bool:
    return any(option.name in names and option.value not in ("false", "0") for option in options)


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def whole_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
