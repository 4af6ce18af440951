"""YAML text to nodes, as go-yaml reads it. Built from the parser's events, so that limits apply before memory goes."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml
from msgspec import Struct

from sidecar.swap import limits
from sidecar.swap.nodes import ConfigError, Items, Node, Place, Scalar, Table, children, quoted, resolve

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # only the C one takes tabs as go-yaml does
_NOT_YAML = re.compile(r"[^\t\n\r\x20-\x7e\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_ESCAPE = re.compile(r"\\.", re.DOTALL)


class Size(Struct):
    """A running total, with aliases counted as what they stand for."""

    values: int = 0
    text: int = 0


class _Anchored(Struct):
    node: Node
    values: int
    text: int
    height: int


def parse(text: str, file: str, size: Size, restore: Callable[[str, Place], str] = lambda text, _: text) -> Node | None:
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
    if error.problem_mark and text[error.problem_mark.index :].startswith("\t"):
        cause += "; indent with spaces, not tabs"
    elif any("\xa0" in each for each in text.split("\n", line + 1)[max(line - 1, 0) : line + 1]):
        cause += "; there is a no-break space on this line or the one before"
    return ConfigError(Place(file, line + 1), cause, model)


class _Builder:
    def __init__(self, text: str, file: str, size: Size, restore: Callable[[str, Place], str]) -> None:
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
