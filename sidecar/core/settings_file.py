"""Reads the settings file. Each mistake is reported with its line, and the nearest right key or value."""

import difflib
import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import yaml

from sidecar.core.errors import InputError
from sidecar.core.settings import Address, File, ModelSettings, Settings, Size, Url
from sidecar.core.text import unseen_space
from sidecar.core.units import MIB, parse_size

_LARGEST_FILE = MIB
_DEEPEST_NESTING = 16
_MOST_VALUES = 200_000  # aliases can multiply a small file

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load_settings(path: str | None) -> Settings:
    if path is None:
        return Settings()
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read the settings in {path}: {error.strerror}") from error
    if len(content) > _LARGEST_FILE:
        raise InputError(f"{path} is larger than the 1 MiB that settings may have")
    root = _compose(path, content)
    settings: Settings = Settings() if root is None or root.tag == _NULL else _Reader(path).read(root, Settings, "")
    return settings


def _compose(path: str, content: bytes) -> yaml.Node | None:
    """Nodes, not values: YAML's own typing would turn `guard: off` into false and version 0.20 into 0.2."""
    try:
        depth = 0
        for event in yaml.parse(content, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _DEEPEST_NESTING:
                raise InputError(f"{path} is nested more than {_DEEPEST_NESTING} levels deep")
        root: yaml.Node | None = yaml.compose(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = unseen_space(content.decode(errors="replace"), error.problem_mark.line if error.problem_mark else 0)
        # YAML's own message quotes the file, which may hold a secret.
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text, or holds control characters") from None
    return root


def _nearest(word: str, choices: Sequence[str]) -> str:
    if word.lower() == "false" and "off" in choices:
        return "did you mean 'off'?"
    close = difflib.get_close_matches(word.lower().replace("-", "_"), choices, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def _hint_for_key(word: str, known: Sequence[str]) -> str:
    if word not in known and word in Settings.__struct_fields__:
        return "it belongs at the top level"
    if word not in known and word in ModelSettings.__struct_fields__:
        return "it belongs under a model, in `models:`"
    return _nearest(word, known)


class _Reader:
    """Walks the nodes beside the annotations of `Settings`, so that what msgspec refuses can be given its line."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._values = 0

    def read(self, node: yaml.Node, kind: Any, name: str) -> Any:
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
        if kind in (Settings, ModelSettings):
            return kind(**dict(self._fields(node, kind, name)))
        if get_origin(kind) is dict:
            keys, values = get_args(kind)
            if values == Size and not isinstance(node, yaml.MappingNode):
                raise self._error(node, name, "expected a size for each GPU, such as {0: 1.5GiB}")
            return {
                self.read(key, keys, name): self.read(value, values, f"{name}.{key.value}")
                for key, value in self._pairs(node, name)
                if value.tag != _NULL
            }
        if get_origin(kind) is list:
            if not isinstance(node, yaml.SequenceNode):
                raise self._error(node, name, "expected a list of GPU indexes, such as [0, 1]")
            indexes = [self.read(item, get_args(kind)[0], name) for item in node.value]
            if len(set(indexes)) < len(indexes):
                raise self._error(node, name, "a GPU is listed twice")
            return indexes
        return self._scalar(node, kind, name)

    def _fields(self, node: yaml.Node, struct: type[msgspec.Struct], name: str) -> Iterator[tuple[str, Any]]:
        kinds = {field.name: field.type for field in msgspec.structs.fields(struct)}
        for key, value in self._pairs(node, name):
            if key.value not in kinds:
                word = key.value.partition(":")[0]  # `token:abc`, with no space, is one key that holds a secret
                raise self._error(key, name, f"unknown key {word!r}; {_hint_for_key(word, list(kinds))}")
            if value.tag != _NULL:
                yield key.value, self.read(value, kinds[key.value], f"{name}.{key.value}".lstrip("."))

    def _scalar(self, node: yaml.Node, kind: Any, name: str) -> Any:
        word = self._text(node, name)
        try:
            return msgspec.convert(self._parsed(word, kind), kind)
        except (ValueError, msgspec.ValidationError):
            if get_origin(kind) is not Annotated:
                problem = f"{word!r} is not allowed; {_nearest(word, get_args(kind) or ('true', 'false'))}"
            else:  # a URL may hold a secret, so it is not repeated
                problem = f"{'this' if kind == Url else repr(word)} is not {get_args(kind)[1].description}"
            raise self._error(node, name, problem) from None

    def _parsed(self, word: str, kind: Any) -> object:
        if kind == Size:
            return 0 if word == "0" else parse_size(word)
        if kind == File:  # relative to the settings file, since the wrapper and the daemon run in different folders
            return os.path.normpath(os.path.join(os.path.dirname(self._path), os.path.expanduser(word)))
        if kind == Address and int(word.rpartition(":")[2]) > 65535:
            raise ValueError(word)
        if kind is bool:
            return _BOOLEANS.get(word.lower())
        if get_origin(kind) is Literal:
            return word.lower()
        return get_args(kind)[0](word) if get_origin(kind) is Annotated else word

    def _error(self, node: yaml.Node, name: str, problem: str) -> InputError:
        return InputError(f"{self._path}:{node.start_mark.line + 1}: {f'in {name}, ' if name else ''}{problem}")

    def _count(self, node: yaml.Node) -> None:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise self._error(node, "", f"aliases expand to more than {_MOST_VALUES:,} values")

    def _pairs(self, node: yaml.Node, name: str, depth: int = 0) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        """A mapping's entries, those merged in with `<<` first, so that its own win."""
        self._count(node)
        if not isinstance(node, yaml.MappingNode) or depth > _DEEPEST_NESTING:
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

    def _text(self, node: yaml.Node, name: str) -> str:
        self._count(node)
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, name, "expected a single value, not a list or a mapping")
        if "\0" in node.value:
            raise self._error(node, name, "holds a NUL character")
        return str(node.value).strip()
