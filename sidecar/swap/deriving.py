"""The text of a derived config: the source as one file, with some commands changed and nothing else."""

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from sidecar.core.errors import InputError
from sidecar.swap.config import Entry, config_from_texts
from sidecar.swap.documents import ENV_REFERENCE, is_unresolved, read_document, read_texts
from sidecar.swap.nodes import Items, Node, Place, Scalar, Table, child, children, located, text_of
from sidecar.swap.source import ConfigSource, derived_head
from sidecar.swap.splitting import join_command, respell

_INDENT = "  "
_LONGEST_SIMPLE_KEY = 1000
_ONLY_ESCAPED = r"[^\t\n\x20-\x7e\xa0-\u2027\u202a-\ud7ff\ue000-\ufefe\uff00-\ufffd\U00010000-\U0010ffff]"
_NEEDS_DOUBLE_QUOTES = re.compile(_ONLY_ESCAPED)
_ESCAPED = re.compile(rf'["\\\t\n]|{_ONLY_ESCAPED}')
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\t": "\\t", "\n": "\\n"}
_SPACE_AT_BREAK = re.compile(r"[ \t]\n|\n[ \t]")
_NOT_PLAIN = re.compile(r"""\A(?:[\s,\[\]{}#&*!|>'"%@`]|[-?:]\s)|:(?:\s|\Z)|\s#|\s\Z""", re.ASCII)
_UNCHANGED = "left as written, since a changed command would not read back as intended"


class Prefix(Struct):
    """Puts `words --model ID --` in front of the command."""

    words: list[str]


class Replacement(Struct):
    """Puts another command in, and adds to `env`."""

    template: list[str]  # with `${PORT}` and `${env.NAME}` still in it
    argv: list[str]  # the template once it is expanded
    env: list[str]


Edit = Prefix | Replacement


class Derivation:
    """Reads the files once, so that a save in the middle cannot mix two versions."""

    def __init__(self, source: ConfigSource, env: Mapping[str, str]) -> None:
        self._source, self._env, self._texts = source, env, read_texts(source)
        self.config = config_from_texts(self._texts, env)
        self.warnings = list(self.config.warnings)
        self._root = read_document(self._texts, {}, [])
        written = children(child(self._root, "models"))
        # An ID may itself come from a variable, so the two readings are matched by position.
        self._keys = (
            dict(zip(self.config.models, written, strict=True)) if len(written) == len(self.config.models) else {}
        )
        self.as_written = self._entries_as_written()

    def _entries_as_written(self) -> dict[str, Entry]:
        """With variables unexpanded. Decisions based on these do not depend on the environment."""
        try:
            plain = config_from_texts(self._texts, {}).models
        except InputError:
            plain = {}
        return {model: plain.get(self._keys.get(model, model), entry) for model, entry in self.config.models.items()}

    def text(self, edits: Mapping[str, Edit], note: str = "") -> tuple[str, list[str]]:
        """The derived config, read back and checked, and the models whose edit it holds."""
        while True:
            body = self._written(edits)
            wrong = self._wrong_models(body, edits)
            if not wrong:
                return derived_head(self._source) + (f"# {note}\n" if note else "") + body, list(edits)
            if not wrong & edits.keys():
                raise InputError(
                    f"{self._source}: cannot be written again with the same meaning; use the macro instead"
                )
            for model, entry in self.config.models.items():
                if model in wrong and model in edits:
                    self.warnings.append(located(Place(entry.file, entry.line), _UNCHANGED, entry.id))
            edits = {model: edit for model, edit in edits.items() if model not in wrong}

    def _written(self, edits: Mapping[str, Edit]) -> str:
        models = child(self._root, "models")
        if not isinstance(models, Table):
            return write_document(self._root)
        changed: dict[str, Node] = {}
        for model, edit in edits.items():
            entry = models.values.get(key := self._keys.get(model, ""))
            if isinstance(entry, Table) and isinstance(command := child(entry, "cmd"), Scalar):
                if isinstance(edit, Prefix):
                    changed[key] = entry.with_values({"cmd": _prefixed(command, edit, models.keys[key])})
                else:
                    changed[key] = _replaced(entry, command, edit, self.as_written[model].template)
        root = self._root.with_values({"models": models.with_values(changed)})
        return write_document(root)

    def _wrong_models(self, body: str, edits: Mapping[str, Edit]) -> set[str]:
        try:
            derived = config_from_texts({"the derived config": body}, self._env)
        except InputError as error:
            raise InputError(f"{self._source}: cannot be written again as a config that loads: {error}") from None
        found = {model: _meaning(entry) for model, entry in derived.models.items()}
        wanted = {model: _meaning(entry, edits.get(model)) for model, entry in self.config.models.items()}
        return {model for model in found | wanted if found.get(model) != wanted.get(model)}


def _meaning(entry: Entry, edit: Edit | None = None) -> Entry:
    entry = structs.replace(entry, template="", file="", line=0)
    if isinstance(edit, Prefix):
        entry.argv = [*edit.words, *_model_option(entry.id), "--", *entry.argv]
    elif edit:
        entry.argv, entry.env = edit.argv, entry.env + edit.env
    return entry


def _model_option(model: str) -> list[str]:
    return [f"--model={model}"] if model.startswith("-") else ["--model", model]


def _prefixed(command: Scalar, prefix: Prefix, key: Scalar) -> Scalar:
    option = "--model '${MODEL_ID}'" if is_unresolved(key) else join_command(_model_option(key.text))
    text = text_of(command)
    # On a line of its own, the prefix leaves a comment that opens the command, or its first macro, a comment.
    opens_with_word = text[:1].isalnum() or text.startswith("/")
    gap = " " if opens_with_word and command.style not in ("|", ">") else "\n"
    return _with_text(command, f"{join_command(prefix.words)} {option} --{gap}{text}")


def _with_text(command: Scalar, text: str) -> Scalar:
    return Scalar(command.place, text, text, command.style)


def _replaced(entry: Table, command: Scalar, edit: Replacement, template: str) -> Table:
    values: dict[str, Node] = {"cmd": _with_text(command, respell(template, edit.template))}
    if edit.env:
        env = child(entry, "env")
        own = env if isinstance(env, Items) else Items(entry.place, [])
        added = [Scalar(entry.place, item, item, '"') for item in edit.env]
        values["env"] = Items(own.place, [*own.items, *added], own.inline)
    return entry.with_values(values)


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
