"""A YAML document as a tree with line numbers, whose scalars are typed and printed as in Go."""

import math
import re
from contextlib import suppress
from datetime import date
from decimal import Decimal

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.secrets import mask_text
from sidecar.core.text import printable

Value = str | int | float | bool | date | None

_WORDS: dict[str, Value] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **{sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")},
}
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "timestamp")}
_DATE = re.compile(r"(\d{4})-(\d\d?)-(\d\d?)(?:[Tt][\d:.,]{5,}(?:Z|[-+]\d\d:\d\d)| [\d:.,]{5,})?", re.ASCII)
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|(0[0-7]*)|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_LINE_BEFORE_INDENTED = re.compile(r"^[^ \t\n].*\n(?=\n*[ \t])", re.MULTILINE)
_FORBIDS_BLOCK_STYLE = re.compile(r" \n| \Z|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe-\U0010ffff]")
_LONGEST_NAME = 120


class Place(Struct, frozen=True, gc=False):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{printable(self.file)}, line {self.line}"


class Scalar(Struct, gc=False):
    place: Place
    value: Value
    text: str = ""  # before it was given a type
    style: str = ""  # empty if plain, else one of ' " | >
    tag: str | None = None


class Items(Struct, gc=False):
    place: Place
    items: list["Node"]
    inline: bool = False  # written in brackets


class Table(Struct, gc=False):
    place: Place
    keys: dict[str, Scalar] = {}
    values: dict[str, "Node"] = {}
    uses_merge_key: bool = False

    def with_values(self, values: dict[str, "Node"]) -> "Table":
        """A copy with these values replaced or added. Aliases share nodes, so no node is changed in place."""
        added = {name: Scalar(self.place, name, name) for name in values if name not in self.keys}
        return Table(self.place, self.keys | added, self.values | values, self.uses_merge_key)

    def odd_key(self) -> Scalar | None:
        """A key that is not a string. llama-swap does not look inside a mapping that has one."""
        return next((key for key in self.keys.values() if not isinstance(key.value, str)), None)


Node = Scalar | Items | Table


def is_null(node: Node | None) -> bool:
    return node is None or (isinstance(node, Scalar) and node.value is None)


def child(node: Node | None, *path: str) -> Node | None:
    """The node at `path`; None if it is missing or null."""
    for name in path:
        node = node.values.get(name) if isinstance(node, Table) else None
    return None if is_null(node) else node


def children(node: Node | None) -> dict[str, Node]:
    return node.values if isinstance(node, Table) else {}


def text_of(node: Node | None, default: str = "") -> str:
    return go_text(node.value) if isinstance(node, Scalar) else default


def scalars_in(node: Node | None) -> list[Scalar]:
    """A list's items, without the null ones."""
    items = node.items if isinstance(node, Items) else []
    return [item for item in items if isinstance(item, Scalar) and item.value is not None]


def quoted(name: str) -> str:
    """A name from the config, fit for a message."""
    return f"'{printable(mask_text(name[:_LONGEST_NAME]))}'"


def located(place: Place, cause: str, model: str | None = None) -> str:
    return f"{place}: {cause}" if model is None else f"{place}: model {quoted(model)}: {cause}"


class ConfigError(InputError):
    """Names keys and never quotes values, which may be secrets."""

    def __init__(self, place: Place, cause: str, model: str | None = None) -> None:
        super().__init__(located(place, cause, model))


def resolve(text: str, style: str, tag: str | None) -> Value:
    """`style` is empty for a plain scalar, else its first character."""
    if tag in _TYPED_TAGS or not (style or tag):
        return _resolve_plain(text)
    if style == ">" and "\n" in text and not _FORBIDS_BLOCK_STYLE.search(text):
        # llama-swap writes the document out and reads it again, and go-yaml's writer adds these lines.
        return _LINE_BEFORE_INDENTED.sub("\\g<0>\n", text)
    return text


def _resolve_plain(text: str) -> Value:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if day := _DATE.fullmatch(text):
        with suppress(ValueError):
            return date(*map(int, day.groups()))
    digits = text if text[0] == "." else text.replace("_", "")
    if integer := _INTEGER.fullmatch(digits):
        number = int(digits, 8 if integer[1] else 0)
        if -(2**63) <= number < 2**64:
            return number
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return text


def go_text(value: Value) -> str:
    """The value as it appears in a command."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return _float_text(value)
    if isinstance(value, date):
        return f"{value}T00:00:00Z"
    return "" if value is None else str(value)


def _float_text(number: float) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "+Inf" if number > 0 else "-Inf"
    shortest = Decimal(repr(number)).normalize()
    exponent = shortest.adjusted()
    return f"{shortest:f}" if -4 <= exponent < 6 else f"{shortest.scaleb(-exponent):f}e{exponent:+03d}"
