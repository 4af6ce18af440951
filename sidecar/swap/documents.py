"""From the config's files to one tree: encodings, `${env.NAME}`, and the merging of a folder."""

import codecs
import io
import os
import re
from collections.abc import Mapping

from sidecar.core.errors import InputError
from sidecar.core.text import printable
from sidecar.core.units import MIB
from sidecar.swap import limits
from sidecar.swap.nodes import ConfigError, Items, Node, Place, Scalar, Table, is_null, located, quoted
from sidecar.swap.parsing import Size, parse
from sidecar.swap.source import ConfigSource

ENV_REFERENCE = re.compile(r"\$\{env\.([A-Za-z_][A-Za-z0-9_]*)\}")

# Mappings whose children may each be defined in one file only.
_NAMED_ONCE = {
    *((name,) for name in ("models", "groups", "profiles", "selectors", "peers", "matrix")),
    *(("routing", "router", "settings", name) for name in ("groups", "matrix")),
}


def read_texts(source: ConfigSource) -> dict[str, str]:
    """Each file's text by its path, in merging order."""
    if not (files := source.files()):
        raise InputError(f"{printable(str(source))}: no *.yaml or *.yml file here")
    texts: dict[str, str] = {}
    left = limits.FILE_BYTES
    for path in files:
        if path in texts:
            raise InputError(f"{printable(path)}: given both as the config file and in the config folder")
        content = _read(path, left + 1)
        if (left := left - len(content)) < 0:
            raise InputError(f"{printable(path)}: too large: the limit is {limits.FILE_BYTES // MIB} MiB")
        texts[path] = _decode(content, path)
    return texts


def _read(path: str, most: int) -> bytes:
    try:
        # Opened without blocking, so that a pipe with no writer cannot hang a launch.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            return file.read(most)
    except OSError as error:
        raise InputError(f"{printable(path)}: cannot read llama-swap's config: {error.strerror}") from None


def _decode(content: bytes, path: str) -> str:
    """llama-swap reads UTF-8, and UTF-16 with a byte order mark."""
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        place = Place(path, content.count(b"\n", 0, error.start) + 1)
        raise ConfigError(place, "the encoding is not valid UTF-8; save the file as UTF-8") from None


def read_document(texts: Mapping[str, str], env: Mapping[str, str], warnings: list[str]) -> Table:
    """The merged tree. A reference to a variable that `env` lacks stays as text, with a warning."""
    size, unset = Size(), dict[str, Place]()
    trees = [_parse_with_env(text, path, env, size, unset) for path, text in texts.items()]
    for name, place in unset.items():
        cause = f"the environment variable {name} is not set here; llama-swap loads this file only if it has it"
        warnings.append(located(place, cause))
    root = Table(Place(next(iter(texts)), 1))
    owned = {id(root): root}
    for tree in trees:
        if isinstance(tree, Table):
            _merge_into(root, tree, (), owned)
        elif isinstance(tree, Items) and tree.items:
            raise ConfigError(tree.place, "the file must be a mapping, with keys such as `models`")
        elif isinstance(tree, Scalar) and tree.text:
            warnings.append(located(tree.place, "the file holds only text, so llama-swap takes it as empty"))
    return root


def _parse_with_env(text: str, path: str, env: Mapping[str, str], size: Size, unset: dict[str, Place]) -> Node | None:
    """llama-swap replaces references in the text. Those without a value pass the parser as plain tokens."""
    token = f"unset{os.urandom(6).hex()}_"
    masked: dict[str, int] = {}
    seen: dict[str, Place] = {}
    grown = 0

    def replace(reference: re.Match[str]) -> str:
        nonlocal grown
        value = env.get(reference[1])
        if value is None or any(char in value for char in "\r\n\0"):
            masked.setdefault(reference[1], reference.start())
            return f"{token}{reference[1]}.x"
        if (grown := grown + len(value)) > limits.TEXT:
            raise ConfigError(
                place_at(reference.start()), f"variables add more than the limit of {limits.TEXT:,} characters"
            )
        return value.replace("\\", "\\\\").replace('"', '\\"')

    def place_at(index: int) -> Place:
        return Place(path, text.count("\n", 0, index) + 1)

    def restore(scalar: str, place: Place) -> str:
        if token not in scalar:
            return scalar
        for name in re.findall(rf"{token}(\w+)\.x", scalar):
            seen.setdefault(name, place)
        return re.sub(rf"{token}(\w+)\.x", r"${env.\1}", scalar)

    tree = parse(ENV_REFERENCE.sub(replace, text), path, size, restore)
    if len(seen) < len(masked) and not _is_yaml(text):  # llama-swap then requires those in comments too
        first = next(name for name in masked if name not in seen)
        seen[first] = place_at(masked[first])
    for name, place in seen.items():
        if name in env:
            raise ConfigError(place, f"the environment variable {name} holds a line break, which llama-swap refuses")
        unset.setdefault(name, place)
    return tree


def _is_yaml(text: str) -> bool:
    try:
        parse(text, "", Size())
    except ConfigError:
        return False
    return True


def is_unresolved(node: Node | None) -> bool:
    """Whether a value depends on a variable that only llama-swap knows."""
    return isinstance(node, Scalar) and isinstance(node.value, str) and bool(ENV_REFERENCE.search(node.value))


def _merge_into(table: Table, other: Table, path: tuple[str, ...], owned: dict[int, Table]) -> None:
    for name, new in other.values.items():
        if name not in table.values:
            table.keys[name], table.values[name] = other.keys[name], new
        elif path in _NAMED_ONCE:
            cause = f"duplicate {quoted(name)} in `{path[-1]}`, first in {table.keys[name].place}"
            raise ConfigError(other.keys[name].place, cause)
        else:
            table.values[name] = _merged(table.values[name], new, (*path, name), owned)


def _merged(old: Node, new: Node, path: tuple[str, ...], owned: dict[int, Table]) -> Node:
    if isinstance(old, Table) and isinstance(new, Table):
        if id(old) not in owned:  # an alias may share it
            old = old.with_values({})
            owned[id(old)] = old
        old.uses_merge_key |= new.uses_merge_key
        _merge_into(old, new, path, owned)
        return old
    if path in _NAMED_ONCE:
        empty = new if isinstance(old, Table) else old
        raise ConfigError(empty.place, f"`{path[-1]}` is in several files, so it must be a mapping in each")
    if isinstance(old, Items) and isinstance(new, Items):
        return Items(old.place, old.items + new.items, old.inline)
    if is_null(new) or (is_unresolved(new) and not is_null(old)):
        return old
    if is_null(old) or is_unresolved(old):
        return new
    if isinstance(old, Scalar) and isinstance(new, Scalar) and (old.text, old.value) == (new.text, new.value):
        return old
    raise ConfigError(new.place, f"{quoted('.'.join(path))} has a different value in {old.place}")
