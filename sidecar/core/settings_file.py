"""Reads the settings file. Each mistake is reported with its line, and the nearest right key or value."""

import difflib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import yaml

from sidecar.core.errors import InputError
from sidecar.core.launches import Engine
from sidecar.core.plans import Mode
from sidecar.core.settings import GuardSetting, ModelSettings, Settings
from sidecar.core.units import MIB, parse_size

LARGEST_FILE = MIB
DEEPEST_NESTING = 16
MOST_VALUES = 200_000  # aliases can multiply a small file

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load_settings(path: str | None) -> Settings:
    if path is None:
        return Settings()
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read the settings in {path}: {error.strerror}") from error
    if len(content) > LARGEST_FILE:
        raise InputError(f"{path} is larger than the 1 MiB that settings may have")
    root = _compose(path, content)
    return Settings() if root is None or root.tag == _NULL else _Reader(path).settings(root)


def _compose(path: str, content: bytes) -> yaml.Node | None:
    """Nodes, not values: YAML's own typing would turn `guard: off` into false and version 0.20 into 0.2."""
    try:
        depth = 0
        for event in yaml.parse(content, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST_NESTING:
                raise InputError(f"{path} is nested more than {DEEPEST_NESTING} levels deep")
        root: yaml.Node | None = yaml.compose(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None  # its snippet may hold a secret
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text, or holds control characters") from None
    return root


def _nearest(word: str, choices: Sequence[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), choices, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


class _Reader:
    def __init__(self, path: str) -> None:
        self._path = path
        self._values = 0
        self._readers: dict[str, Callable[[yaml.Node, str], Any]] = {
            "mode": self._choice(get_args(Mode)),
            "guard": self._choice(get_args(GuardSetting)),
            "engine": self._choice(get_args(Engine)),
            "probe": self._boolean,
            "end_orphans": self._boolean,
            "probe_timeout": self._number(1, 3600),
            "sample_interval": self._number(0.1, 60),
            "keep_days": self._number(1, 36500),
            "reserve": self._reserve,
            "gpus": self._gpus,
            "models": self._models,
            "swap_url": self._url,
            "webhook": self._url,
            "listen": self._address,
            "value_env": self._variable,
            "value_flag": self._flag,
            **dict.fromkeys(
                ("swap_config", "swap_config_dir", "derived_config", "host_state_dir", "model_path"), self._file
            ),
        }

    def settings(self, root: yaml.Node) -> Settings:
        return Settings(**self._fields(root, "", Settings.__struct_fields__))

    def _error(self, node: yaml.Node, name: str, problem: str) -> InputError:
        return InputError(f"{self._path}:{node.start_mark.line + 1}: {f'in {name}, ' if name else ''}{problem}")

    def _count(self, node: yaml.Node) -> None:
        self._values += 1
        if self._values > MOST_VALUES:
            raise self._error(node, "", f"aliases expand to more than {MOST_VALUES:,} values")

    def _pairs(self, node: yaml.Node, name: str, depth: int = 0) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        """A mapping's entries, those merged in with `<<` first, so that its own win."""
        self._count(node)
        if not isinstance(node, yaml.MappingNode) or depth > DEEPEST_NESTING:
            raise self._error(node, name, "expected a mapping of keys to values")
        for merged in (value for key, value in node.value if key.tag == _MERGE):
            for source in reversed(merged.value) if isinstance(merged, yaml.SequenceNode) else [merged]:
                yield from self._pairs(source, name, depth + 1)
        written = set()
        for key, value in node.value:
            if (word := self._text(key, name)) in written:
                raise self._error(key, name, f"{word!r} is given twice")
            written.add(word)
            if key.tag != _MERGE:
                yield key, value

    def _fields(self, node: yaml.Node, prefix: str, known: Sequence[str]) -> dict[str, Any]:
        fields = {}
        for key, value in self._pairs(node, prefix.rstrip(".")):
            if key.value not in known:
                # `token:abc`, with no space, is one key; only its start is safe to repeat.
                word = key.value.partition(":")[0]
                raise self._error(key, prefix.rstrip("."), f"unknown key {word!r}; {self._where_else(word, known)}")
            if value.tag != _NULL:
                fields[key.value] = self._readers.get(key.value, self._text)(value, prefix + key.value)
        return fields

    @staticmethod
    def _where_else(word: str, known: Sequence[str]) -> str:
        if word not in known and word in Settings.__struct_fields__:
            return "it belongs at the top level"
        if word not in known and word in ModelSettings.__struct_fields__:
            return "it belongs under a model, in `models:`"
        return _nearest(word, known)

    def _models(self, node: yaml.Node, name: str) -> dict[str, ModelSettings]:
        known = ModelSettings.__struct_fields__
        return {
            key.value: ModelSettings(**self._fields(value, f"{name}.{key.value}.", known))
            for key, value in self._pairs(node, name)
            if value.tag != _NULL
        }

    def _text(self, node: yaml.Node, name: str) -> str:
        self._count(node)
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, name, "expected a single value, not a list or a mapping")
        if "\0" in node.value:
            raise self._error(node, name, "holds a NUL character")
        return str(node.value).strip()

    def _choice(self, choices: Sequence[str]) -> Callable[[yaml.Node, str], str]:
        def read(node: yaml.Node, name: str) -> str:
            word = self._text(node, name)
            if word.lower() not in choices:
                hint = (
                    "did you mean 'off'?" if word.lower() == "false" and "off" in choices else _nearest(word, choices)
                )
                raise self._error(node, name, f"{word!r} is not allowed; {hint}")
            return word.lower()

        return read

    def _boolean(self, node: yaml.Node, name: str) -> bool:
        word = self._text(node, name)
        if word.lower() not in _BOOLEANS:
            raise self._error(node, name, f"{word!r} is not allowed; {_nearest(word, ['true', 'false'])}")
        return _BOOLEANS[word.lower()]

    def _number(self, least: float, most: float) -> Callable[[yaml.Node, str], float]:
        def read(node: yaml.Node, name: str) -> float:
            word = self._text(node, name)
            try:
                number = float(word)
            except ValueError:
                number = math.nan
            if not least <= number <= most:
                raise self._error(node, name, f"{word!r} is not a number from {least:g} to {most:g}")
            return number

        return read

    def _index(self, node: yaml.Node, name: str) -> int:
        word = self._text(node, name)
        if not (word.isascii() and word.isdigit() and len(word) < 5):
            raise self._error(node, name, f"{word!r} is not a GPU index, as nvidia-smi numbers them")
        return int(word)

    def _gpus(self, node: yaml.Node, name: str) -> list[int]:
        if not isinstance(node, yaml.SequenceNode):
            raise self._error(node, name, "expected a list of GPU indexes, such as [0, 1]")
        indexes = [self._index(item, name) for item in node.value]
        if len(set(indexes)) < len(indexes):
            raise self._error(node, name, "a GPU is listed twice")
        return indexes

    def _reserve(self, node: yaml.Node, name: str) -> dict[int, int]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, name, "expected a size for each GPU, such as {0: 1.5GiB}")
        reserve = {}
        for key, value in self._pairs(node, name):
            word = self._text(value, name)
            try:
                reserve[self._index(key, name)] = 0 if word == "0" else parse_size(word)
            except ValueError as error:
                raise self._error(value, name, str(error)) from None
        return reserve

    def _file(self, node: yaml.Node, name: str) -> str:
        """Relative to the settings file, since the wrapper and the daemon run in different folders."""
        path = os.path.expanduser(self._text(node, name))
        return os.path.normpath(os.path.join(os.path.dirname(self._path), path))

    def _url(self, node: yaml.Node, name: str) -> str:
        url = self._text(node, name)
        scheme, _, rest = url.partition("://")
        if scheme not in ("http", "https") or not rest:
            raise self._error(node, name, "expected a URL that starts with http:// or https://")
        return url

    def _address(self, node: yaml.Node, name: str) -> str:
        address = self._text(node, name)
        _, colon, port = address.rpartition(":")
        if not (colon and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
            raise self._error(node, name, f"{address!r} is not HOST:PORT, such as 127.0.0.1:9477")
        return address

    def _variable(self, node: yaml.Node, name: str) -> str:
        word = self._text(node, name)
        if not (word.isascii() and word.isidentifier()):
            raise self._error(node, name, f"{word!r} is not a variable's name, such as GPU_MEM")
        return word

    def _flag(self, node: yaml.Node, name: str) -> str:
        word = self._text(node, name)
        if not word.startswith("-") or len(word.split()) != 1:
            raise self._error(node, name, f"{word!r} is not a flag, such as --gpu-mem")
        return word
