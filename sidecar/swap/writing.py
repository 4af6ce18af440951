"""Nodes to YAML text with the same meaning to llama-swap.

A scalar keeps its style, because llama-swap puts a variable's value into the text before it parses, and what a quote
or a `#` in that value does depends on the style around it. PyYAML's emitter changes styles as it sees fit.
"""

import re
from collections.abc import Iterator

from sidecar.swap.documents import ENV_REFERENCE, is_unresolved
from sidecar.swap.nodes import Items, Node, Scalar, Table

_INDENT = "  "
_LONGEST_SIMPLE_KEY = 1000
_ONLY_ESCAPED = r"[^\t\n\x20-\x7e\xa0-\u2027\u202a-\ud7ff\ue000-\ufefe\uff00-\ufffd\U00010000-\U0010ffff]"
_NEEDS_DOUBLE_QUOTES = re.compile(_ONLY_ESCAPED)
_ESCAPED = re.compile(rf'["\\\t\n]|{_ONLY_ESCAPED}')
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\t": "\\t", "\n": "\\n"}
_SPACE_AT_BREAK = re.compile(r"[ \t]\n|\n[ \t]")
_NOT_PLAIN = re.compile(r"""\A(?:[\s,\[\]{}#&*!|>'"%@`]|[-?:]\s)|:(?:\s|\Z)|\s#|\s\Z""", re.ASCII)


def write_document(root: Table) -> str:
    return "".join(_table(root, "")) or "{}\n"


def _table(table: Table, indent: str) -> Iterator[str]:
    for name, node in table.values.items():
        key = _one_line(table.keys[name])
        yield f"{indent}{key}:" if len(key) < _LONGEST_SIMPLE_KEY else f"{indent}? {key}\n{indent}:"
        yield from _value(node, indent + _INDENT)


def _value(node: Node, indent: str) -> Iterator[str]:
    """What follows a key's colon or an item's dash."""
    if isinstance(node, Scalar):
        yield f" {_scalar(node, indent)}\n"
    elif isinstance(node, Table):
        yield "\n" if node.values else " {}\n"
        yield from _table(node, indent)
    elif _stays_inline(node):
        yield f" [{', '.join(_one_line(item) for item in node.items if isinstance(item, Scalar))}]\n"
    else:
        yield "\n" if node.items else " []\n"
        for item in node.items:
            yield f"{indent}-"
            yield from _value(item, indent + _INDENT)


def _stays_inline(node: Items) -> bool:
    """In `[${env.KEYS}]`, commas in the variable's value separate items."""
    scalars = [item for item in node.items if isinstance(item, Scalar)]
    return node.inline and len(scalars) == len(node.items) and any(is_unresolved(s) and not s.style for s in scalars)


def _one_line(node: Scalar) -> str:
    if isinstance(node.value, str) and (node.style in ("|", ">") or "\n" in node.value):
        return _double_quoted(node.value)
    return _scalar(node, "")


def _scalar(node: Scalar, indent: str) -> str:
    text = node.value
    if not isinstance(text, str):
        return f"!<{node.tag}> {_double_quoted(node.text)}" if node.tag else node.text or "null"
    if node.style == '"' or _NEEDS_DOUBLE_QUOTES.search(text) or not text.strip():
        return _double_quoted(text)
    if node.style in ("|", ">"):
        return _literal(text, indent)
    if _SPACE_AT_BREAK.search(text):
        return _double_quoted(text)
    if node.style or _NOT_PLAIN.search(text) or (node.tag and not ENV_REFERENCE.search(text)):
        text = "'" + text.replace("'", "''") + "'"
    tag = f"!<{node.tag}> " if node.tag else ""
    return tag + re.sub(r"\n+", lambda breaks: f"\n{breaks[0]}{indent}", text)  # one break alone reads as a space


def _double_quoted(text: str) -> str:
    return '"' + _ESCAPED.sub(lambda odd: _ESCAPES.get(odd[0]) or f"\\u{ord(odd[0]):04x}", text) + '"'


def _literal(text: str, indent: str) -> str:
    ending = "+" if text.endswith("\n\n") else "" if text.endswith("\n") else "-"
    width = str(len(_INDENT)) if text[0] in " \t\n" else ""
    lines = text.removesuffix("\n").split("\n")
    return f"|{width}{ending}" + "".join(f"\n{indent}{line}" if line else "\n" for line in lines)
