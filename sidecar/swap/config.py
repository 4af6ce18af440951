"""llama-swap's config, read as llama-swap reads it."""

import re
from collections.abc import Mapping

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.text import printable
from sidecar.swap import limits, macros, schema
from sidecar.swap.documents import ENV_REFERENCE, is_unresolved, read_document, read_texts
from sidecar.swap.nodes import (
    ConfigError,
    Items,
    Node,
    Place,
    Scalar,
    Table,
    Value,
    child,
    children,
    located,
    quoted,
    scalars_in,
    text_of,
)
from sidecar.swap.routers import UNKNOWN, read_routing
from sidecar.swap.routing import Routing
from sidecar.swap.source import ConfigSource
from sidecar.swap.splitting import drop_comments, split_command

_PORT = "${PORT}"
_DEFAULT_PROXY = f"http://localhost:{_PORT}"
_URL = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]*:(?P<rest>.*)|(?P<relative>[^:/]*(?:/.*)?))", re.DOTALL)
_AUTHORITY = re.compile(r"(?:\[[^\]]*\]|[^ \\^`{|}\[]*?)(?P<port>:[^:]*)?")
_LOG_STREAMS = {"proxy", "upstream", "http"}
_LOG_TARGETS_ALONE = {"both", "none"}
_SHORTEST_HEALTH_TIMEOUT = 15


class Entry(Struct, kw_only=True):
    id: str
    argv: list[str] = []  # empty if the entry has no command
    template: str = ""  # the command before it was split and given its port
    env: list[str] = []  # the entry's own `K=V` items
    proxy: str = ""
    aliases: list[str] = []
    check_endpoint: str = "/health"
    stop_command: str = ""  # not split, and with `${PID}` left in
    file: str = ""
    line: int = 0


class SwapConfig(Struct, kw_only=True):
    models: dict[str, Entry]  # in the order of the file
    health_timeout: int  # seconds
    api_keys: list[str]
    routing: Routing
    warnings: list[str]
    files: list[str]

    def find(self, name: str) -> Entry:
        """The entry with this ID or alias."""
        if name in self.models:
            return self.models[name]
        by_alias = {alias: entry for entry in self.models.values() for alias in entry.aliases}
        if name in by_alias:
            return by_alias[name]
        from difflib import get_close_matches

        nearest = get_close_matches(name, [*self.models, *by_alias], n=1, cutoff=0.4)
        hint = f"did you mean {quoted(nearest[0])}?" if nearest else "`sidecar models` lists them"
        raise InputError(f"no model {quoted(name)} in {printable(', '.join(self.files))}; {hint}")


def load_config(source: ConfigSource, env: Mapping[str, str]) -> SwapConfig:
    """`env` stands for llama-swap's environment. Raises InputError, naming the file, line, model and cause."""
    return config_from_texts(read_texts(source), env)


def config_from_texts(texts: Mapping[str, str], env: Mapping[str, str]) -> SwapConfig:
    warnings: list[str] = []
    root = read_document(texts, env, warnings)
    expander, shared = macros.Expander(), macros.scope_of(macros.declared(child(root, "macros")))
    known = {name: value for name, value in root.values.items() if name in schema.TOP_LEVEL}
    top = Table(root.place).with_values({name: expander.expand(value, shared) for name, value in known.items()})
    for name, value in top.values.items():
        macros.reject_leftovers(value, name, shared)
    _check_top_level(top, warnings)
    warnings += _about_unknown_keys(root)
    reader = _EntryReader(expander, shared, schema.number_at(top, "startPort", 5800, least=1))
    models = _read_models(root, reader, warnings)
    aliases = {model: entry.aliases for model, entry in models.items()}
    return SwapConfig(
        models=models,
        health_timeout=max(schema.number_at(top, "healthCheckTimeout", 120), _SHORTEST_HEALTH_TIMEOUT),
        api_keys=_api_keys(top),
        routing=read_routing(top, aliases, reader.tables, warnings),
        warnings=warnings,
        files=list(texts),
    )


def _check_top_level(top: Table, warnings: list[str]) -> None:
    schema.check(top, schema.TOP_LEVEL, "")
    for name in ("globalTTL", "unloadTimeout"):
        schema.number_at(top, name, 0, least=0)
    if (target := child(top, "logToStdout")) and not is_unresolved(target):
        names = {name.strip() for name in text_of(target).split(",")}
        if len(names) > 1 and names & _LOG_TARGETS_ALONE:
            raise ConfigError(target.place, "in 'logToStdout', both and none cannot be part of a list")
        if not names <= _LOG_STREAMS | _LOG_TARGETS_ALONE:
            warnings.append(located(target.place, f"the value of 'logToStdout' {UNKNOWN}"))


def _about_unknown_keys(root: Table) -> list[str]:
    """One warning for each name, however many models have it."""
    shape: schema.Shape = {**schema.TOP_LEVEL, "macros": {}, "models": {"*": schema.MODEL}}
    places: dict[str, Place] = {}
    for key in schema.unknown_keys(root, shape):
        places.setdefault(key.text.partition(":")[0], key.place)  # `key:secret`, with no space, is one key
    return [located(place, f"the key {quoted(name)} {UNKNOWN}") for name, place in places.items()]


def _api_keys(top: Table) -> list[str]:
    keys = [key for key in scalars_in(child(top, "apiKeys")) if not is_unresolved(key)]
    for key in keys:
        if not text_of(key) or " " in text_of(key):
            raise ConfigError(key.place, "an item of 'apiKeys' is empty or holds a space")
    return [text_of(key) for key in keys]


class _EntryReader:
    """Reads a config's entries. They must come in the order of their IDs, which is how ports are given out."""

    def __init__(self, expander: macros.Expander, shared: dict[str, tuple[int, Value]], first_port: int) -> None:
        self._expander, self._shared, self._next_port = expander, shared, first_port
        self._words = 0
        self.tables: dict[str, Table] = {}  # each entry with its macros expanded

    def read(self, model: str, place: Place, node: Node) -> tuple[Entry, list[Scalar], list[Scalar]]:
        """The entry, its `aliases`, and the keys of its `filters.setParamsByID`, which become aliases too."""
        if not isinstance(node, Table):
            schema.check(node, schema.MODEL, "", model)
            return Entry(id=model, file=place.file, line=place.line), [], []
        table, variants, template = self._expanded(model, place, node)
        self.tables[model] = table
        schema.check(table, schema.MODEL, "", model)
        schema.number_at(table, "ttl", -1, least=-1, model=model)
        schema.number_at(table, "unloadTimeout", 0, least=0, model=model)
        proxy = table.values["proxy"]
        if not is_unresolved(proxy) and not _is_url(text_of(proxy)):
            raise ConfigError(proxy.place, "'proxy' must be a URL, such as http://127.0.0.1:8000", model)
        argv = split_command(text_of(child(table, "cmd")))
        self._words += len(argv)
        if self._words > limits.WORDS:
            raise ConfigError(place, f"the commands have more than the limit of {limits.WORDS:,} words", model)
        entry = Entry(
            id=model,
            argv=argv,
            template=template,
            env=[text_of(item) for item in scalars_in(child(table, "env"))],
            proxy=text_of(proxy),
            check_endpoint=text_of(child(table, "checkEndpoint"), "/health"),
            stop_command=text_of(child(table, "cmdStop")),
            file=place.file,
            line=place.line,
        )
        return entry, scalars_in(child(table, "aliases")), variants

    def _expanded(self, model: str, place: Place, written: Table) -> tuple[Table, list[Scalar], str]:
        scope = macros.model_scope(model, self._shared, macros.declared(child(written, "macros"), model))
        prepared: dict[str, Node] = {"macros": Scalar(place, None)}
        prepared["proxy"] = child(written, "proxy") or Scalar(place, _DEFAULT_PROXY)
        for name in ("cmd", "cmdStop"):
            if isinstance(command := child(written, name), Scalar) and isinstance(command.value, str):
                prepared[name] = Scalar(command.place, drop_comments(command.value))
        table = self._expander.expand_values(written.with_values(prepared), scope, model)
        by_id = child(written, "filters", "setParamsByID")
        keys = Items(place, [*by_id.keys.values()] if isinstance(by_id, Table) else [])
        variants = self._expander.expand(keys, scope, model)
        template = text_of(child(table, "cmd"))
        if self._takes_port(model, table):
            port = macros.scope_of({"PORT": self._next_port})
            self._next_port += 1
            table = self._expander.expand_values(table, port, model)
            variants = self._expander.expand(variants, port, model)
        for name, value in table.values.items():
            if name in schema.MODEL:  # a newer key may have placeholders of its own
                macros.reject_leftovers(value, name, scope, model)
        macros.reject_leftovers(variants, "filters.setParamsByID", scope, model)
        return table, scalars_in(variants), template

    @staticmethod
    def _takes_port(model: str, table: Table) -> bool:
        command, proxy = child(table, "cmd"), table.values["proxy"]
        if command is not None:
            schema.check(command, str, "cmd", model)
        if _PORT in text_of(command):
            return True
        if _PORT not in text_of(proxy):
            return False
        if ENV_REFERENCE.search(text_of(command)):  # the variable may bring it
            return True
        cause = f"'proxy' uses {_PORT} (as it does by default) but 'cmd' does not; use it in 'cmd', or set 'proxy'"
        raise ConfigError(proxy.place, cause, model)


def _is_url(text: str) -> bool:
    """Whether Go's `url.Parse` takes it."""
    url = _URL.fullmatch(re.split(r"[?#]", text, maxsplit=1)[0])
    if not url or re.search(r"[\x00-\x1f\x7f]", text) or re.search(r"%(?![0-9A-Fa-f]{2})", url[0]):
        return False
    rest = url["relative"] if url["rest"] is None else url["rest"]
    if not rest.startswith("//"):
        return True
    host = _AUTHORITY.fullmatch(rest[2:].partition("/")[0].rpartition("@")[2])
    return bool(host and re.fullmatch(r":[0-9]*", host["port"] or ":"))


def _read_models(root: Table, reader: _EntryReader, warnings: list[str]) -> dict[str, Entry]:
    table = child(root, "models")
    if table:
        schema.check(table, {}, "models")
    if not isinstance(table, Table):
        return {}
    if len(table.keys) > limits.MODELS:
        raise ConfigError(table.place, f"too many models: the limit is {limits.MODELS:,}")
    if odd := table.odd_key():
        cause = "put this ID in quotes: with a numeric or boolean one, llama-swap v243 and later see no models at all"
        warnings.append(located(odd.place, cause, odd.text))
    read = {name: reader.read(name, table.keys[name].place, node) for name, node in sorted(children(table).items())}
    models = {name: read[name][0] for name in table.keys}
    owners: dict[str, str] = {}
    for entry, aliases, _ in read.values():
        for alias in aliases:
            _add_alias(entry, alias, owners)
            if text_of(alias) == entry.id:
                cause = "an alias equals the model's own ID, which llama-swap refuses from v274"
                warnings.append(located(alias.place, cause, entry.id))
    for entry, _, variants in read.values():
        for variant in variants:
            name = text_of(variant)
            if name != entry.id and name in models:
                raise ConfigError(variant.place, f"setParamsByID has another model's ID, {quoted(name)}", entry.id)
            if entry.id not in (name, owners.get(name)):
                _add_alias(entry, variant, owners)
    return models


def _add_alias(entry: Entry, alias: Scalar, owners: dict[str, str]) -> None:
    name = text_of(alias)
    if name in owners:
        raise ConfigError(alias.place, f"duplicate alias {quoted(name)}: model {quoted(owners[name])} has it", entry.id)
    owners[name] = entry.id
    entry.aliases.append(name)
