"""One model's entry: its macros, its port and its command."""

import re

from msgspec import Struct

from sidecar.swap import limits, macros, schema
from sidecar.swap.documents import ENV_REFERENCE, is_unresolved
from sidecar.swap.nodes import ConfigError, Items, Node, Place, Scalar, Table, child, scalars_in, text_of
from sidecar.swap.scalars import Value
from sidecar.swap.splitting import drop_comments, split_command

_PORT = "${PORT}"
_DEFAULT_PROXY = f"http://localhost:{_PORT}"
_URL = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]*:(?P<rest>.*)|(?P<relative>[^:/]*(?:/.*)?))", re.DOTALL)
_AUTHORITY = re.compile(r"(?:\[[^\]]*\]|[^ \\^`{|}\[]*?)(?P<port>:[^:]*)?")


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


class EntryReader:
    """Reads a config's entries. They must come in the order of their IDs, which is how ports are given out."""

    def __init__(self, expander: macros.Expander, shared: dict[str, tuple[int, Value]], first_port: int) -> None:
        self._expander, self._shared, self._next_port = expander, shared, first_port
        self._words = 0

    def read(self, model: str, place: Place, node: Node) -> tuple[Entry, list[Scalar], list[Scalar]]:
        """The entry, its `aliases`, and the keys of its `filters.setParamsByID`, which become aliases too."""
        if not isinstance(node, Table):
            schema.check(node, schema.MODEL, "", model)
            return Entry(id=model, file=place.file, line=place.line), [], []
        table, variants, template = self._expanded(model, place, node)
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
