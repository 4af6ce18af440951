"""The value that each flag of a command line ends up with, whatever its spelling."""

from collections.abc import Sequence
from typing import Any

import msgspec

from sidecar.core.launches import EngineArgs
from sidecar.core.secrets import is_secret_name, mask_text
from sidecar.core.text import storable
from sidecar.core.units import GIB
from sidecar.engines.flags import Dialect, Flag, ReadFile, config_words, split_flags

MOST_RANKS = 4096
_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_LARGEST = 2**62  # what the records can store


class Options:
    """A value that cannot be understood reads as None, and the first such fault is kept in `problem`."""

    def __init__(self, words: Sequence[str], dialect: Dialect, read_file: ReadFile) -> None:
        self.problem: str | None = None
        self._dialect = dialect
        self._values: dict[str, Any] = {}
        line = split_flags(words, dialect)
        # Only the two words `--config FILE` load the file. Any other spelling parses and does nothing.
        loaded = [flag for flag in line.flags if words[flag.at] == "--config"]
        from_file = [flag for config in loaded[:1] for flag in self._flags_in_file(config, read_file)]
        self._take(from_file + [flag for flag in line.flags if words[flag.at] != "--config"])
        # A later word may belong to a flag that is not known to take a list, so it does not overrule `--model`.
        named = any(flag.name == "model" for flag in line.flags) and line.flags[0].at == 0
        if line.positionals and dialect.positional_model and not named:
            self._values["model"] = line.positionals[0]

    def _flags_in_file(self, config: Flag, read_file: ReadFile) -> list[Flag]:
        if not config.values:
            self.complain("--config names no file")
            return []
        try:
            return split_flags(config_words(config.values[0], self._dialect, read_file), self._dialect).flags
        except ValueError as error:
            self.complain(str(error))
            return []

    def _take(self, flags: list[Flag]) -> None:
        dotted: dict[str, Any] = {}
        for flag in flags:
            if flag.key:
                *parents, last = [flag.name, *storable(flag.key).split(".", 16)]
                inner = dotted
                for parent in parents:
                    if not isinstance(inner.get(parent), dict):
                        inner[parent] = {}
                    inner = inner[parent]
                inner[last] = _decoded(" ".join(flag.values))
            elif flag.name.startswith("no-") and not flag.values:
                self._values[flag.name[3:]] = False
            elif not flag.values:
                self._values[flag.name] = True
            else:
                text = " ".join(flag.values)
                self._values[flag.name] = _decoded(text) if text.lstrip().startswith("{") else text
        self._values.update(dotted)  # dotted forms replace the plain form, even a later one

    def complain(self, problem: str) -> None:
        self.problem = self.problem or mask_text(problem[:400])

    def has(self, name: str) -> bool:
        return name in self._values

    def switch(self, name: str) -> bool | None:
        """None if neither `--name` nor `--no-name` is written."""
        return self._values[name] is not False if name in self._values else None

    def text(self, name: str) -> str | None:
        value = self._values.get(name)
        if value is not None and not isinstance(value, str):
            self.complain(f"--{name} needs a value" if isinstance(value, bool) else f"--{name} has no plain value")
            return None
        return value

    def mapping(self, name: str) -> dict[str, Any]:
        value = self._values.get(name)
        return value if isinstance(value, dict) else {}

    def integer(self, name: str, least: int = 1, most: int = _LARGEST) -> int | None:
        """Also in the forms `32k` (thousands) and `32K` (1024s)."""
        text = self.text(name)
        if text is None or text == "None":
            return None
        number = _whole_number(text)
        if number is None or not least <= number <= most:
            bounds = f"of at least {least}" if most == _LARGEST else f"from {least} to {most}"
            self.complain(f"--{name} is {text!r}, not a whole number {bounds}")
            return None
        self._values[name] = str(number)
        return number

    def number(self, name: str, most: float) -> float | None:
        text = self.text(name)
        if text is None:
            return None
        try:
            if 0 <= (number := float(text)) <= most:
                self._values[name] = str(number)
                return number
        except ValueError:
            pass
        self.complain(f"--{name} is {text!r}, not a number from 0 to {most:g}")
        return None

    def fraction(self) -> float | None:
        number = self.number(self._dialect.fraction, 1)
        if number == 0:
            self.complain(f"--{self._dialect.fraction} is 0, which leaves the engine no memory")
        return number or None

    def respell(self, name: str, text: str) -> None:
        """Settles on one of several spellings of a value."""
        self._values[name] = text

    def common_arguments(self) -> EngineArgs:
        """The flags that vLLM and SGLang name alike."""
        return EngineArgs(
            model=self.text("model"),
            revision=self.text("revision"),
            download_dir=self.text("download-dir"),
            host=self.text("host"),
            port=self.integer("port", least=0, most=65535),
            utilization=self.fraction(),
            dtype=self.text("dtype"),
            kv_dtype=self.text("kv-cache-dtype"),
            offloaded_bytes=int((self.number("cpu-offload-gb", most=10**6) or 0) * GIB),
        )

    def memory_flags(self) -> dict[str, str]:
        """Unknown flags are kept, since they may matter. Numbers are normalised once they have been read."""
        return {
            storable(name): mask_text(_as_text(value))
            for name, value in sorted(self._values.items())
            if name != self._dialect.fraction and name not in self._dialect.harmless and not _is_aside(name)
        }


def _is_aside(name: str) -> bool:
    words = name.split("-")
    return is_secret_name(name) or not {"log", "logging", "ssl", "parser", "metrics", "template"}.isdisjoint(words)


def _decoded(text: str) -> Any:
    if text.count("{") + text.count("[") > 100:  # deep nesting would exhaust the stack when it is written again
        return text
    try:
        return msgspec.json.decode(storable(text))
    except msgspec.DecodeError:
        return storable(text)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value, order="sorted").decode()


def _whole_number(text: str) -> int | None:
    text = text.strip()
    try:
        return int(float(text[:-1]) * _SUFFIXES[text[-1]]) if text[-1:] in _SUFFIXES else int(text)
    except (ValueError, OverflowError):
        return None
