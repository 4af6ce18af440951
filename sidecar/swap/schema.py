"""llama-swap's keys and their types, as of v277."""

import math
from collections.abc import Iterator, Mapping

from sidecar.swap.documents import is_unresolved
from sidecar.swap.nodes import ConfigError, Items, Node, Scalar, Table, child, is_null, quoted

# A type, a list of one shape, or a mapping of shapes in which "*" stands for every key. `object` is anything.
Shape = type | list["Shape"] | Mapping[str, "Shape"]

_YES = ("y", "Y", "yes", "Yes", "YES", "on", "On", "ON")
_NO = ("n", "N", "no", "No", "NO", "off", "Off", "OFF")

_GROUPS: Shape = {"*": {"swap": bool, "exclusive": bool, "persistent": bool, "members": [str]}}
_MATRIX: Shape = {"vars": {"*": str}, "evict_costs": {"*": int}, "sets": {"*": str}}
_TIMEOUTS = ("connect", "keepalive", "responseHeader", "tlsHandshake", "expectContinue", "idleConn")

MODEL: Mapping[str, Shape] = {
    **dict.fromkeys(("cmd", "cmdStop", "proxy", "checkEndpoint", "useModelName", "name", "description"), str),
    **dict.fromkeys(("ttl", "unloadTimeout", "concurrencyLimit", "healthCheckTimeout"), int),
    **dict.fromkeys(("unlisted", "sendLoadingState"), bool),
    **dict.fromkeys(("macros", "disableKeepAlives", "capacities", "evict_cost"), object),
    "aliases": [str],
    "env": [str],
    "metadata": {},
    "filters": {"stripParams": str, "strip_params": str, "setParams": {}, "setParamsByID": {"*": {}}},
    "timeouts": dict.fromkeys(_TIMEOUTS, int),
    "compat": {"ignoreWebsockets": bool},
    "capabilities": {},
}
TOP_LEVEL: Mapping[str, Shape] = {
    **dict.fromkeys(("healthCheckTimeout", "metricsMaxInMemory", "captureBuffer"), int),
    **dict.fromkeys(("globalTTL", "unloadTimeout", "startPort"), int),
    **dict.fromkeys(("logRequests", "sendLoadingState", "includeAliasesInList"), bool),
    **dict.fromkeys(("logLevel", "logTimeFormat"), str),
    **dict.fromkeys(("logToStdout", "globalConcurrencyLimit", "maxRequestBodyMB", "security", "tailcat"), object),
    **{name: {} for name in ("store", "ui", "performance", "upstream")},
    **{name: {"*": {}} for name in ("profiles", "selectors", "peers")},
    "apiKeys": [str],
    "hooks": {"on_startup": {"preload": [str], "profile": str}},
    "groups": _GROUPS,
    "matrix": _MATRIX,
    "routing": {
        "scheduler": {"use": str, "settings": {"fifo": {"priority": {"*": int}}}},
        "router": {"use": str, "settings": {"groups": _GROUPS, "matrix": _MATRIX, "capacity": {"pools": {}}}},
    },
}


def check(node: Node, shape: Shape, path: str, model: str | None = None) -> None:
    if shape is object or is_null(node) or is_unresolved(node):
        return
    if isinstance(shape, list) and isinstance(node, Items):
        for item in node.items:
            check(item, shape[0], f"{path}[]", model)
    elif isinstance(shape, Mapping) and isinstance(node, Table):
        for name, value in node.values.items():
            if (inner := shape.get(name, shape.get("*"))) is not None:
                check(value, inner, f"{path}.{name}" if path else name, model)
    elif not (isinstance(shape, type) and isinstance(node, Scalar) and _fits(node, shape)):
        subject = quoted(path) if path else "the entry"
        raise ConfigError(node.place, f"{subject} must be {_describe(shape)}, not {_kind(node)}", model)


def unknown_keys(node: Node | None, shape: Shape) -> Iterator[Scalar]:
    """Keys that begin with `x-`, `.` or `_` are the user's own, as a place for anchors."""
    if isinstance(node, Table) and isinstance(shape, Mapping) and shape:
        for name, value in node.values.items():
            if (inner := shape.get(name, shape.get("*"))) is not None:
                yield from unknown_keys(value, inner)
            elif not name.startswith(("x-", ".", "_")):
                yield node.keys[name]


def _fits(node: Scalar, kind: type) -> bool:
    if kind is bool:
        return isinstance(node.value, bool) or node.value in (*_YES, *_NO)
    if kind is int:
        value = node.value
        return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value) and value < 2**63
    return True


def _describe(shape: Shape) -> str:
    if isinstance(shape, type):
        return {str: "a string", int: "a whole number", bool: "true or false"}[shape]
    return "a list" if isinstance(shape, list) else "a mapping"


def _kind(node: Node) -> str:
    if not isinstance(node, Scalar):
        return "a list" if isinstance(node, Items) else "a mapping"
    return {bool: "a boolean", int: "this number", float: "this number"}.get(type(node.value), "text")


def number_at(node: Node | None, name: str, default: int, least: int | None = None, model: str | None = None) -> int:
    """A checked integer key."""
    found = child(node, name)
    if not isinstance(found, Scalar) or not isinstance(found.value, int | float):
        return default
    if least is not None and int(found.value) < least:
        raise ConfigError(found.place, f"{quoted(name)} must be {least} or more", model)
    return int(found.value)


def switch_at(node: Node | None, name: str, default: bool) -> bool:
    """A checked boolean key."""
    found = child(node, name)
    if not isinstance(found, Scalar) or is_unresolved(found):
        return default
    return found.value is True or found.value in _YES
