"""What the folders on a Python path say about an engine, without importing any of it.

This file's text also runs inside container images, so it uses only the standard library of Python 3.9.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_NCCL_IN_WHEEL = "nvidia/nccl/lib/libnccl.so.2"


def read_text(path: str, limit: int = 512 * 1024) -> str:
    """The start of a file; empty if it cannot be read. A pipe in its place does not block."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, limit).decode(errors="replace")
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return ""


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (OSError, ValueError):
        return []


def scan(
    package: str,
    folders: Sequence[str],
    plugin_groups: Sequence[str],
    read_code: "Callable[[Callable[[str], str]], dict[str, Any]] | None",
) -> dict[str, Any]:
    """The fields of an Installation that `folders` show; empty if the package is not in them."""
    distributions: dict[str, str] = {}
    for folder in folders:
        for entry in list_folder(folder):
            if entry.endswith((".dist-info", ".egg-info")):
                name = entry.rpartition(".")[0].partition("-")[0].lower()
                distributions.setdefault(name, f"{folder}/{entry}")
    metadata = distributions.get(package)
    source = _first_file(folders, f"{package}/__init__.py")
    if metadata is None and source is None:
        return {}
    nccl = next((path for name, path in distributions.items() if name.startswith("nvidia_nccl")), None)
    found: dict[str, Any] = {
        "version": _version(metadata),
        "torch": _version(distributions.get("torch")),
        "nccl": _version(nccl),
        "flashinfer": "flashinfer_python" in distributions,
        "nccl_library": _first_file(folders, _NCCL_IN_WHEEL),
    }
    if plugin_groups:
        others = [path for name, path in distributions.items() if name != package]
        found["plugins"] = {name: _version(path) or "" for path in others for name in _plugins(path, plugin_groups)}
    if read_code and (code := os.path.dirname(source) if source else _editable_source(metadata, package)):
        found.update(read_code(lambda name: read_text(f"{code}/{name}")))
    return found


def _first_file(folders: Sequence[str], relative: str) -> "str | None":
    return next((path for folder in folders if os.path.isfile(path := f"{folder}/{relative}")), None)


def _version(metadata: "str | None") -> "str | None":
    if metadata is None:
        return None
    head = read_text(f"{metadata}/METADATA", 4096) or read_text(f"{metadata}/PKG-INFO", 4096)
    for line in head.splitlines():
        if line.startswith("Version:"):
            return line.partition(":")[2].strip()
    return os.path.basename(metadata).rpartition(".")[0].partition("-")[2].partition("-")[0] or None


def _editable_source(metadata: "str | None", package: str) -> "str | None":
    """Where an editable install that works through an import hook keeps the code."""
    _, found, rest = read_text(f"{metadata}/direct_url.json", 8192).partition('"file://')
    if not found:
        return None
    path = rest.partition('"')[0]
    if "%" in path:
        from urllib.parse import unquote

        path = unquote(path)
    return f"{path}/{package}"


def _plugins(metadata: str, groups: Sequence[str]) -> Iterator[str]:
    text = read_text(f"{metadata}/entry_points.txt", 65536)
    if not any(group in text for group in groups):
        return
    section = ""
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            section = line.strip("[]")
        elif section in groups and "=" in line and not line.startswith(("#", ";")):
            yield line.partition("=")[0].strip()
