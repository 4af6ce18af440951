"""What the folders on a Python path say about an engine, without importing any of it.

This file's text also runs inside container images, so it uses only the standard library of Python 3.9.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

_PLUGIN_GROUPS = ("[vllm.general_plugins]", "[vllm.platform_plugins]")  # the kinds that load in every process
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


def scan(package: str, folders: Sequence[str]) -> dict[str, Any]:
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
        "nccl_library": _first_file(folders, _NCCL_IN_WHEEL),
    }
    if package == "vllm":
        code = os.path.dirname(source) if source else _editable_source(metadata)
        others = [path for name, path in distributions.items() if name != "vllm"]
        found["plugins"] = {name: _version(path) or "" for path in others for name in _plugin_names(path)}
        found.update(_vllm_markers(code) if code else {})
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


def _editable_source(metadata: "str | None") -> "str | None":
    """Where an editable install that works through an import hook keeps the code."""
    _, found, rest = read_text(f"{metadata}/direct_url.json", 8192).partition('"file://')
    if not found:
        return None
    path = rest.partition('"')[0]
    if "%" in path:
        from urllib.parse import unquote

        path = unquote(path)
    return f"{path}/vllm"


def _plugin_names(metadata: str) -> Iterator[str]:
    text = read_text(f"{metadata}/entry_points.txt", 65536)
    if "[vllm." not in text:
        return
    section = ""
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            section = line
        elif section in _PLUGIN_GROUPS and "=" in line and not line.startswith(("#", ";")):
            yield line.partition("=")[0].strip()


def _vllm_markers(code: str) -> dict[str, Any]:
    """Development builds carry a nearby release's number, so the code is the better witness."""
    worker = read_text(f"{code}/v1/worker/gpu_worker.py")
    if not worker:
        return {}
    cache = read_text(f"{code}/config/cache.py")
    distributed_init = worker.find("init_worker_distributed_environment(")
    regime: str | None
    if "enable_extensible_kv_cache" in cache:
        regime = "D"
    elif "total_consumed" in read_text(f"{code}/utils/mem_utils.py"):
        regime = "C3"
    elif distributed_init >= 0 and "MemorySnapshot(" in worker[distributed_init:]:
        default = cache.partition("gpu_memory_utilization: float")[2].partition("\n")[0]
        regime = "C2" if "0.92" in default else "C1" if "0.9" in default else "C"
    elif "requested_memory" in worker:
        regime = "B"
    else:
        regime = "A" if distributed_init >= 0 else None
    variable = "VLLM_INIT_SNAPSHOT_BEFORE_NCCL"
    return {"regime": regime, "reads_early_snapshot": variable in worker or variable in read_text(f"{code}/envs.py")}
