"""Command lines in argparse's manner, which vLLM and SGLang share: abbreviations, `=`, repeats and `--config` files."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

ReadFile = Callable[[str], bytes | None]

_LARGEST_CONFIG = 64 * 1024
_MOST_MERGES = 16


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    """An engine's flags, by their long names without dashes. Flags that it does not list are still read."""

    names: frozenset[str]  # what an abbreviation may stand for
    aliases: dict[str, str]  # other names, and short forms with their dash
    switches: frozenset[str]  # take no value, as do all that start with `enable-`, `disable-` or `no-`
    lists: frozenset[str]  # take several values
    harmless: frozenset[str]  # have no bearing on GPU memory
    fraction: str
    positional_model: bool = True
    negated_in_files: frozenset[str] = frozenset()  # a `--config` file's false is `--no-NAME`, and not dropped

    def full_name(self, written: str) -> str:
        if not written.startswith("--"):
            return self.aliases.get(written, written)
        name = written[2:].replace("_", "-")
        if name not in self.names and name not in self.aliases:
            matches = {self.aliases.get(full, full) for full in (*self.names, *self.aliases) if full.startswith(name)}
            return matches.pop() if len(matches) == 1 else name
        return self.aliases.get(name, name)

    def is_switch(self, name: str) -> bool:
        return name in self.switches or (name.startswith(("enable-", "disable-", "no-")) and name not in self.lists)


class Flag(msgspec.Struct):
    name: str
    key: str  # what follows the first dot of `--name.key value`
    values: list[str]
    at: int  # the index of its word
    inline: bool  # written `--name=value`


class CommandLine(msgspec.Struct):
    flags: list[Flag]
    positionals: list[str]
    end: int  # where flags end: the index of `--`, or the number of words


def _is_flag(word: str) -> bool:
    is_number = word[1:].replace(".", "", 1).isdigit()
    return word.startswith("-") and len(word) > 1 and not is_number and " " not in word.partition("=")[0]


def split_flags(words: Sequence[str], dialect: Dialect) -> CommandLine:
    end = words.index("--") if "--" in words else len(words)
    flags: list[Flag] = []
    positionals: list[str] = []
    for at, word in enumerate(words[:end]):
        if _is_flag(word):
            written, equals, value = word.partition("=")
            if written.startswith("-O") and len(written) > 2 and written[2] != ".":
                written, equals, value = "-O", "=", word[2:]
            written, _, key = written.partition(".")
            flags.append(Flag(dialect.full_name(written), key, [value] if equals else [], at, bool(equals)))
        elif flags and _takes_another_value(flags[-1], dialect):
            flags[-1].values.append(word)
        else:
            positionals.append(word)
    return CommandLine(flags, [*positionals, *words[end + 1 :]], end)


def _takes_another_value(flag: Flag, dialect: Dialect) -> bool:
    if flag.inline or dialect.is_switch(flag.name):
        return False
    return not flag.values or (flag.name in dialect.lists and not flag.key)


def with_fraction(words: Sequence[str], dialect: Dialect, value: float) -> list[str]:
    """The words with the value that counts replaced, or with one more word if none is written."""
    line, changed = split_flags(words, dialect), list(words)
    last = next((flag for flag in reversed(line.flags) if flag.name == dialect.fraction), None)
    if last is None or last.key or not last.values:
        changed.insert(line.end, f"--{dialect.fraction}={value}")
    elif last.inline:
        changed[last.at] = f"{words[last.at].partition('=')[0]}={value}"
    else:
        changed[last.at + 1] = str(value)
    return changed


def config_words(path: str, dialect: Dialect, read_file: ReadFile) -> list[str]:
    """A `--config` file as the words that the engine makes of it. Raises ValueError."""
    content = read_file(path)
    if content is None:
        raise ValueError(f"the config file {path} cannot be read")
    if len(content) > _LARGEST_CONFIG:
        raise ValueError(f"the config file {path} is larger than {_LARGEST_CONFIG // 1024} KiB")
    if b"<<" in content and content.count(b"*") > _MOST_MERGES:  # merges expand while the file is being loaded
        raise ValueError(f"the config file {path} merges more than {_MOST_MERGES} aliases")

    import yaml

    try:
        settings = yaml.safe_load(content)
    except Exception:  # besides YAMLError, odd tags and dates raise errors of many kinds
        raise ValueError(f"the config file {path} is not valid YAML") from None  # YAML's message may quote a secret
    if not isinstance(settings, dict):
        raise ValueError(f"the config file {path} does not hold a mapping of flags to values")
    if not _is_modest(settings):
        raise ValueError(f"the config file {path} is nested too deeply, or its aliases expand too far")
    negated = [f"--no-{name}" for name in dialect.negated_in_files if settings.get(name) is False]
    return negated + [word for name, value in settings.items() for word in _setting_words(f"--{name}", value)]


def _is_modest(settings: object) -> bool:
    level, left = [settings], 4 * _LARGEST_CONFIG
    for _ in range(32):
        deeper: list[object] = []
        for item in level:
            if isinstance(item, dict | list | tuple | set):
                deeper += [*item, *item.values()] if isinstance(item, dict) else item
            left -= 1 + (len(item) if isinstance(item, dict | list | tuple | set | str | bytes) else 0)
            if left < 0:
                return False
        level = deeper
    return not level


def _setting_words(flag: str, value: object) -> Iterable[str]:
    if isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    if isinstance(value, dict):
        import json

        return [flag, json.dumps(value, default=str, skipkeys=True)]
    return [flag, str(value)]
