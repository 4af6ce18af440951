"""From the config's files to one tree, as go-yaml reads them, with `${env.NAME}` replaced and a folder merged."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml
from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.text import printable, unseen_space
from sidecar.core.units import MIB
from sidecar.swap import limits
from sidecar.swap.nodes import (
    ConfigError,
    Items,
    Node,
    Place,
    Scalar,
    Table,
    children,
    is_null,
    located,
    quoted,
    resolve,
)
from sidecar.swap.source import ConfigSource

ENV_REFERENCE = re.compile(r"\$\{env\.([A-Za-z_][A-Za-z0-9_]*)\}")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # only the C one takes tabs as go-yaml does
_NOT_YAML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
_ESCAPE = re.compile(r"\\.", re.DOTALL)

# Mappings whose children may each be defined in one file only.
_NAMED_ONCE = {
    *((name,) for name in ("models", "groups", "profiles", "selectors", "peers", "matrix")),
    *(("routing", "router", "settings", name) for name in ("groups", "matrix")),
}


class _Size(Struct):
    """A running total, with aliases counted as what they stand for."""

    values: int = 0
    text: int = 0


def read_texts(source: ConfigSource) -> dict[str, str]:
    """Each file's text by its path, in merging order."""
    if not (files := source.files()):
        raise InputError(f"{printable(str(source))}: no *.yaml or *.yml file here")
    texts: dict[str, str] = {}
    left = limits.FILE_BYTES
    for path in files:
        if path in texts:
            raise InputError(f"{printable(path)}: given both as the config file and in the config folder")
        content = _read(path, left + 1)
        if (left := left - len(content)) < 0:
            raise InputError(f"{printable(path)}: too large: the limit is {limits.FILE_BYTES // MIB} MiB")
        texts[path] = _decode(content, path)
    return texts


def _read(path: str, most: int) -> bytes:
    try:
        # Opened without blocking, so that a pipe with no writer cannot hang a launch.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            return file.read(most)
    except OSError as error:
        raise InputError(f"{printable(path)}: cannot read llama-swap's config: {error.strerror}") from None


def _decode(content: bytes, path: str) -> str:
    """llama-swap reads UTF-8, and UTF-16 with a byte order mark."""
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        place = Place(path, content.count(b"\n", 0, error.start) + 1)
        raise ConfigError(place, "the encoding is not valid UTF-8; save the file as UTF-8") from None


def read_document(texts: Mapping[str, str], env: Mapping[str, str], warnings: list[str]) -> Table:
    """The merged tree. A reference to a variable that `env` lacks stays as text, with a warning."""
    size, unset = _Size(), dict[str, Place]()
    trees = [_parse_with_env(text, path, env, size, unset) for path, text in texts.items()]
    for name, place in unset.items():
        cause = f"the environment variable {name} is not set here; llama-swap loads this file only if it has it"
        warnings.append(located(place, cause))
    root = Table(Place(next(iter(texts)), 1))
    owned = {id(root): root}
    for tree in trees:
        if isinstance(tree, Table):
            _merge_into(root, tree, (), owned)
        elif isinstance(tree, Items) and tree.items:
            raise ConfigError(tree.place, "the file must be a mapping, with keys such as `models`")
        elif isinstance(tree, Scalar) and tree.text:
            warnings.append(located(tree.place, "the file holds only text, so llama-swap takes it as empty"))
    return root


def _parse_with_env(text: str, path: str, env: Mapping[str, str], size: _Size, unset: dict[str, Place]) -> Node | None:
    """llama-swap replaces references in the text. Those without a value pass the parser as plain tokens."""
    token = f"unset{os.urandom(6).hex()}_"
    masked: dict[str, int] = {}
    seen: dict[str, Place] = {}
    grown = 0

    def replace(reference: re.Match[str]) -> str:
        nonlocal grown
        value = env.get(reference[1])
        if value is None or any(char in value for char in "\r\n\0"):
            masked.setdefault(reference[1], reference.start())
            return f"{token}{reference[1]}.x"
        if (grown := grown + len(value)) > limits.TEXT:
            raise ConfigError(
                place_at(reference.start()), f"variables add more than the limit of {limits.TEXT:,} characters"
            )
        return value.replace("\\", "\\\\").replace('"', '\\"')

    def place_at(index: int) -> Place:
        return Place(path, text.count("\n", 0, index) + 1)

    def restore(scalar: str, place: Place) -> str:
        if token not in scalar:
            return scalar
        for name in re.findall(rf"{token}(\w+)\.x", scalar):
            seen.setdefault(name, place)
        return re.sub(rf"{token}(\w+)\.x", r"${env.\1}", scalar)

    tree = _parse(ENV_REFERENCE.sub(replace, text), path, size, restore)
    if len(seen) < len(masked) and not _is_yaml(text):  # llama-swap then requires those in comments too
        first = next(name for name in masked if name not in seen)
        seen[first] = place_at(masked[first])
    for name, place in seen.items():
        if name in env:
            raise ConfigError(place, f"the environment variable {name} holds a line break, which llama-swap refuses")
        unset.setdefault(name, place)
    return tree


def _is_yaml(text: str) -> bool:
    try:
        _parse(text, "", _Size())
    except ConfigError:
        return False
    return True


def is_unresolved(node: Node | None) -> bool:
    """Whether a value depends on a variable that only llama-swap knows."""
    return isinstance(node, Scalar) and isinstance(node.value, str) and bool(ENV_REFERENCE.search(node.value))


def _merge_into(table: Table, other: Table, path: tuple[str, ...], owned: dict[int, Table]) -> None:
    for name, new in other.values.items():
        if name not in table.values:
            table.keys[name], table.values[name] = other.keys[name], new
        elif path in _NAMED_ONCE:
            cause = f"duplicate {quoted(name)} in `{path[-1]}`, first in {table.keys[name].place}"
            raise ConfigError(other.keys[name].place, cause)
        else:
            table.values[name] = _merged(table.values[name], new, (*path, name), owned)


def _merged(old: Node, new: Node, path: tuple[str, ...], owned: dict[int, Table]) -> Node:
    if isinstance(old, Table) and isinstance(new, Table):
        if id(old) not in owned:  # an alias may share it
            old = old.with_values({})
            owned[id(old)] = old
        old.uses_merge_key |= new.uses_merge_key
        _merge_into(old, new, path, owned)
        return old
    if path in _NAMED_ONCE:
        empty = new if isinstance(old, Table) else old
        raise ConfigError(empty.place, f"`{path[-1]}` is in several files, so it must be a mapping in each")
    if isinstance(old, Items) and isinstance(new, Items):
        return Items(old.place, old.items + new.items, old.inline)
    if is_null(new) or (is_unresolved(new) and not is_null(old)):
        return old
    if is_null(old) or is_unresolved(old):
        return new
    if isinstance(old, Scalar) and isinstance(new, Scalar) and (old.text, old.value) == (new.text, new.value):
        return old
    raise ConfigError(new.place, f"{quoted('.'.join(path))} has a different value in {old.place}")


class _Anchored(Struct):
    node: Node
    values: int
    text: int
    height: int


def _parse(
    text: str, file: str, size: _Size, restore: Callable[[str, Place], str] = lambda text, _: text
) -> Node | None:
    """The first document. Each scalar's text passes through `restore`, and `size` grows by what is read."""
    if odd := _NOT_YAML.search(text):
        place = Place(file, text.count("\n", 0, odd.start()) + 1)
        raise ConfigError(place, f"YAML does not allow the character U+{ord(odd[0]):04X}; save the file as UTF-8 text")
    builder = _Builder(text, file, size, restore)
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file, builder.model()) from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str, model: str | None) -> ConfigError:
    line = error.problem_mark.line if error.problem_mark else 0
    cause = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != line:
        cause += f" ({error.context} that begins on line {error.context_mark.line + 1})"
    return ConfigError(Place(file, line + 1), cause + unseen_space(text, line), model)


class _Builder:
    """Builds nodes from the parser's events, so that the limits apply before the memory is spent."""

    def __init__(self, text: str, file: str, size: _Size, restore: Callable[[str, Place], str]) -> None:
        self._text, self._file, self._size, self._restore = text, file, size, restore
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self._anchors: dict[str, _Anchored] = {}
        self._path: list[str] = []
        self._deepest = 0
        self._in_brackets = False

    def model(self) -> str | None:
        """The model that is being read."""
        return self._path[1] if len(self._path) > 1 and self._path[0] == "models" else None

    def document(self) -> Node | None:
        next(self._events)
        if not isinstance(next(self._events), yaml.DocumentStartEvent):
            return None
        root = self._node(next(self._events), 1)
        next(self._events)
        return root

    def _error(self, place: Place, cause: str) -> ConfigError:
        return ConfigError(place, cause, self.model())

    def _count(self, place: Place, values: int, text: int, depth: int) -> None:
        self._size.values += values
        self._size.text += text
        self._deepest = max(self._deepest, depth)
        if depth > limits.DEPTH:
            raise self._error(place, f"nested too deeply: the limit is {limits.DEPTH} levels")
        if self._size.values > limits.VALUES:
            raise self._error(place, f"too many values, with aliases expanded: the limit is {limits.VALUES:,}")
        if self._size.text > limits.TEXT:
            raise self._error(place, f"too much text, with aliases expanded: the limit is {limits.TEXT:,} characters")

    def _node(self, event: Any, depth: int) -> Node:
        place = Place(self._file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if not (target := self._anchors.get(event.anchor or "")):
                # The name stays out of the message: an unquoted password that opens with * is read as one.
                raise self._error(place, "an alias (*name) must come after the end of its anchor, in the same file")
            self._count(place, target.values, target.text, depth + target.height)
            return target.node
        if not event.anchor:
            return self._content(event, place, depth)
        self._anchors.pop(event.anchor, None)
        values, text, deepest, self._deepest = self._size.values, self._size.text, self._deepest, depth
        node = self._content(event, place, depth)
        height, self._deepest = self._deepest - depth, max(deepest, self._deepest)
        self._anchors[event.anchor] = _Anchored(node, self._size.values - values, self._size.text - text, height)
        return node

    def _content(self, event: Any, place: Place, depth: int) -> Node:
        if isinstance(event, yaml.ScalarEvent):
            return self._scalar(event, place, depth)
        self._count(place, 1, 0, depth)
        outer, self._in_brackets = self._in_brackets, bool(event.flow_style)
        node = (self._table if isinstance(event, yaml.MappingStartEvent) else self._items)(place, depth + 1)
        self._in_brackets = outer
        return node

    def _items(self, place: Place, depth: int) -> Items:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, depth))
        return Items(place, items, self._in_brackets)

    def _scalar(self, event: Any, place: Place, depth: int) -> Scalar:
        self._count(place, 1, len(event.value), depth)
        if len(event.value) > limits.VALUE_TEXT:
            raise self._error(place, f"this value is too long: the limit is {limits.VALUE_TEXT:,} characters")
        style, tag = event.style or "", None if event.tag == "!" else event.tag
        if style == '"' and "\\/" in _ESCAPE.findall(self._text, event.start_mark.index, event.end_mark.index):
            raise self._error(place, "llama-swap does not accept \\/ in double quotes; write /")
        if self._in_brackets and not style:
            if "?" in event.value:
                raise self._error(place, "llama-swap does not accept an unquoted ? between brackets")
            if not event.value:
                style = "'"  # llama-swap writes the document out and reads it again, and `{key: }` gains quotes
        text = self._restore(event.value, place)
        return Scalar(place, resolve(text, style, tag), text, style, tag)

    def _table(self, place: Place, depth: int) -> Table:
        table = Table(place)
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, depth)
            if not isinstance(key, Scalar):
                raise self._error(key.place, "a key cannot be a list or a mapping; quote text that opens with { or [")
            if earlier := table.keys.get(key.text):
                raise self._error(key.place, f"duplicate key {quoted(key.text)}, first on line {earlier.place.line}")
            self._path.append(key.text)
            table.keys[key.text], table.values[key.text] = key, self._node(next(self._events), depth)
            self._path.pop()
        if "<<" in table.keys and not table.keys["<<"].style:
            self._merge(table)
        return table

    def _merge(self, table: Table) -> None:
        """`<<` is shallow: the mapping's own keys win, then the earlier of a list."""
        place, merged = table.keys.pop("<<").place, table.values.pop("<<")
        table.uses_merge_key = True
        for other in merged.items if isinstance(merged, Items) else [merged]:
            if not isinstance(other, Table):
                raise self._error(place, "`<<` takes a mapping or a list of mappings")
            for name, value in children(other).items():
                if name not in table.keys:
                    table.keys[name], table.values[name] = other.keys[name], value
