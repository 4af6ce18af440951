"""llama-swap's `${name}` macros. Each is applied once, from the last declared to the first."""

import re
from collections import ChainMap
from collections.abc import Mapping
from datetime import date

from sidecar.swap import limits
from sidecar.swap.nodes import ConfigError, Items, Node, Place, Scalar, Table, Value, go_text, is_null, quoted

Scope = Mapping[str, tuple[int, Value]]  # each macro's position and value

_REFERENCE = re.compile(r"\$\{([A-Za-z0-9_-]+)\}")
_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}")
_RESERVED = ("PORT", "PID", "MODEL_ID")
_WORK_PER_REFERENCE = 200  # handling one costs about as much as scanning this many characters


def declared(node: Node | None, model: str | None = None) -> dict[str, Value]:
    """The checked content of a `macros` key."""
    if node is None or is_null(node):
        return {}
    if not isinstance(node, Table) or node.uses_merge_key:
        raise ConfigError(node.place, "`macros` must be a mapping, without `<<`", model)
    macros: dict[str, Value] = {}
    for name, value in node.values.items():
        if not isinstance(value, Scalar) or value.value is None or isinstance(value.value, date):
            problem = 'must be a string, a number or a boolean; write "" for an empty one, and quote a date'
        elif not _NAME.fullmatch(name):
            problem = "needs a name of 1 to 63 letters, digits, _ and -"
        elif name in _RESERVED:
            problem = "has a reserved name"
        elif f"${{{name}}}" in value.text:
            problem = "refers to itself"
        else:
            macros[name] = value.value
            continue
        raise ConfigError(node.keys[name].place, f"macro {quoted(name)} {problem}", model)
    return macros


def scope_of(macros: Mapping[str, Value]) -> dict[str, tuple[int, Value]]:
    return {name: (position, value) for position, (name, value) in enumerate(macros.items())}


def model_scope(model: str, shared: dict[str, tuple[int, Value]], own: Mapping[str, Value]) -> Scope:
    """`MODEL_ID`, then the global macros, then the model's new ones. An override takes the global's position."""
    added = {
        name: (shared[name][0] if name in shared else len(shared) + position, value)
        for name, (position, value) in scope_of(own).items()
    }
    return ChainMap(added, shared, {"MODEL_ID": (-1, model)})


class Expander:
    """Expands the macros of one config, within the limits."""

    def __init__(self) -> None:
        self._work = 0
        self._growth = 0

    def expand(self, node: Node, scope: Scope, model: str | None = None) -> Node:
        if isinstance(node, Items):
            return Items(node.place, [self.expand(item, scope, model) for item in node.items])
        if isinstance(node, Table):
            return node if node.odd_key() else self.expand_values(node, scope, model)
        if isinstance(node.value, str) and "${" in node.value:
            return Scalar(node.place, self._value(node.value, scope, node.place, model))
        return node

    def expand_values(self, table: Table, scope: Scope, model: str | None = None) -> Table:
        return table.with_values({name: self.expand(value, scope, model) for name, value in table.values.items()})

    def _value(self, written: str, scope: Scope, place: Place, model: str | None) -> Value:
        text, reached = written, float("inf")
        while names := _REFERENCE.findall(text):
            self._work += len(text) + _WORK_PER_REFERENCE * (len(names) + 4)
            if self._work > limits.MACRO_WORK:
                raise ConfigError(place, "macros take too many steps to expand: the limit is reached here", model)
            usable = [(macro[0], name) for name in set(names) if (macro := scope.get(name)) and macro[0] < reached]
            if not usable:
                break
            reached, name = max(usable)
            reference, value = f"${{{name}}}", scope[name][1]
            if text == reference and not isinstance(value, str):
                return value
            replacement = go_text(value)
            if len(text) + names.count(name) * (len(replacement) - len(reference)) > limits.VALUE_TEXT:
                cause = f"macro {quoted(name)} expands past the limit of {limits.VALUE_TEXT:,} characters for a value"
                raise ConfigError(place, cause, model)
            text = text.replace(reference, replacement)
        self._growth += len(text) - len(written)
        if self._growth > limits.TEXT:
            raise ConfigError(place, f"macros expand past the limit of {limits.TEXT:,} characters in all", model)
        return text


def reject_leftovers(node: Node, field: str, scope: Scope, model: str | None = None) -> None:
    if isinstance(node, Items):
        for item in node.items:
            reject_leftovers(item, field, scope, model)
    elif isinstance(node, Table):
        if not node.odd_key():
            for value in node.values.values():
                reject_leftovers(value, field, scope, model)
    elif isinstance(node.value, str):
        for name in _REFERENCE.findall(node.value):
            if (name, field) != ("PID", "cmdStop"):
                raise ConfigError(node.place, f"{quoted(field)} uses {_why_left(name, scope)}", model)


def _why_left(name: str, scope: Scope) -> str:
    reference = f"${{{name[:63]}}}"
    if name in scope:
        return f"{reference} through a macro that is declared before it; a macro can use only earlier ones"
    if name == "PORT":
        return f"{reference}, which is set only for a model whose `cmd` uses it"
    if name == "PID":
        return f"{reference}, which is set only in `cmdStop`"
    hint = f"; for an environment variable write ${{env.{name[:63]}}}" if name.isupper() else ""
    return f"the unknown macro {reference}{hint}"
