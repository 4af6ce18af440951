"""A YAML document as a tree that remembers where each part was written."""

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.secrets import mask_text
from sidecar.core.text import printable
from sidecar.swap.scalars import Value, go_text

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
