"""llama-swap's config, read as llama-swap reads it."""

from collections.abc import Mapping
from difflib import get_close_matches

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.text import printable
from sidecar.swap import limits, macros, schema
from sidecar.swap.documents import is_unresolved, read_document, read_texts
from sidecar.swap.entries import Entry, EntryReader
from sidecar.swap.nodes import ConfigError, Scalar, Table, child, children, located, quoted, scalars_in, text_of
from sidecar.swap.routers import read_routing
from sidecar.swap.routing import Routing
from sidecar.swap.source import ConfigSource

__all__ = ["Entry", "SwapConfig", "config_from_texts", "load_config"]

_LOG_TARGETS = ("proxy", "upstream", "both", "none")
_SHORTEST_HEALTH_TIMEOUT = 15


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
    _check_top_level(top)
    reader = EntryReader(expander, shared, schema.number_at(top, "startPort", 5800, least=1))
    models = _read_models(root, reader, warnings)
    return SwapConfig(
        models=models,
        health_timeout=max(schema.number_at(top, "healthCheckTimeout", 120), _SHORTEST_HEALTH_TIMEOUT),
        api_keys=_api_keys(top),
        routing=read_routing(top, models, warnings),
        warnings=warnings,
        files=list(texts),
    )


def _check_top_level(top: Table) -> None:
    schema.check(top, schema.TOP_LEVEL, "")
    for name in ("globalTTL", "unloadTimeout"):
        schema.number_at(top, name, 0, least=0)
    target = child(top, "logToStdout")
    if target and not is_unresolved(target) and text_of(target) not in _LOG_TARGETS:
        raise ConfigError(target.place, f"'logToStdout' must be one of {', '.join(_LOG_TARGETS)}")


def _api_keys(top: Table) -> list[str]:
    keys = [key for key in scalars_in(child(top, "apiKeys")) if not is_unresolved(key)]
    for key in keys:
        if not text_of(key) or " " in text_of(key):
            raise ConfigError(key.place, "an item of 'apiKeys' is empty or holds a space")
    return [text_of(key) for key in keys]


def _read_models(root: Table, reader: EntryReader, warnings: list[str]) -> dict[str, Entry]:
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
