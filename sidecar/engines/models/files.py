"""A model's files, in a folder or in the Hugging Face cache. Nothing is ever downloaded."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from sidecar.core.launches import EngineArgs
from sidecar.engines.site_scan import list_folder, read_text

HostPath = Callable[[str], str | None]

_LARGEST_CONFIG = 8 * 2**20  # quantised models list every layer
_LARGEST_INDEX = 64 * 2**20
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "adapter_model", "mmproj")


class ModelFiles(msgspec.Struct):
    config: dict[str, Any]
    weight_bytes: int | None  # None: the weights are not there, or not all of them
    stamp: str
    embeds: bool = False  # it is packaged for sentence-transformers


class _IndexMetadata(msgspec.Struct):
    total_size: float = 0


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: _IndexMetadata | None = None


def find_model_files(args: EngineArgs, env: Mapping[str, str], cwd: str, host_path: HostPath) -> ModelFiles | None:
    """None if neither the model's config.json nor its weights are on this host."""
    if not args.model:
        return None
    local = host_path(os.path.join(cwd, args.model))
    if local and os.path.isfile(local):  # one GGUF file, whose config is beside it or named by a flag
        folders, single = [os.path.dirname(local)], _gguf_parts(local)
    elif local and os.path.isdir(local):
        folders, single = [local], None
    else:
        folders, single = list(_snapshots(args, env, cwd, host_path)), None
    elsewhere = args.memory_flags.get("hf-config-path")
    config_folders = [host_path(os.path.join(cwd, elsewhere))] if elsewhere else folders

    def read(name: str) -> str:
        # With --download-dir the weights go there, while config.json stays in the usual cache.
        return next(filter(None, (read_text(f"{at}/{name}", _LARGEST_CONFIG) for at in config_folders if at)), "")

    text = read("config.json")
    config = _decode(text, dict[str, Any]) or {}
    weights = _total(single) if single else next(filter(None, map(_weight_bytes, folders)), None)
    if not config and not weights:
        return None
    # Older ModelOpt checkpoints, NVFP4 among them, describe their quantisation in a file of its own.
    if stored := (_decode(read("hf_quant_config.json"), dict[str, Any]) or {}).get("quantization"):
        config.setdefault("quantization_config", stored)
    return ModelFiles(config, weights, f"{zlib.crc32(text.encode()):08x}-{weights or 0}", bool(read("modules.json")))


def _decode(text: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except RecursionError:
        return None
    except msgspec.DecodeError:
        # Python's json writes Infinity, as in Mamba 2's time_step_limit.
        return _decode(text.replace("Infinity", "0"), kind) if "Infinity" in text else None


def hub_cache(env: Mapping[str, str]) -> str:
    home = env.get("HOME") or os.path.expanduser("~")
    hf_home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{hf_home}/hub"
    return home + cache[1:] if cache.startswith("~/") else cache


def _snapshots(args: EngineArgs, env: Mapping[str, str], cwd: str, host_path: HostPath) -> Iterator[str]:
    name, revision = "models--" + (args.model or "").replace("/", "--"), args.revision or "main"
    for cache in filter(None, (args.download_dir, hub_cache(env))):
        if repository := host_path(os.path.join(cwd, cache, name)):
            commit = read_text(f"{repository}/refs/{revision}", 64).strip() or revision
            yield f"{repository}/snapshots/{commit}"


def _total(paths: list[str]) -> int | None:
    try:
        return sum(map(os.path.getsize, paths)) or None
    except (OSError, ValueError):
        return None


def _shard_count(name: str) -> int:
    """4 for `model-00001-of-00004.safetensors`; 0 if the name does not say."""
    _, found, count = name.rpartition(".")[0].rpartition("-of-")
    return int(count) if found and count.isdecimal() else 0


def _gguf_parts(path: str) -> list[str]:
    count = _shard_count(os.path.basename(path))
    if not 0 < count < 10_000:
        return [path]
    start, _, end = path.rpartition("-of-")
    stem = start.rstrip("0123456789")
    return [f"{stem}{number:0{len(start) - len(stem)}}-of-{end}" for number in range(1, count + 1)]


def _weight_bytes(folder: str) -> int | None:
    """One copy of the weights: a folder often holds the same ones in several formats."""
    names = [name for name in list_folder(folder) if not name.startswith(_NOT_WEIGHTS)]
    for suffix, index in ((".safetensors", "model.safetensors.index.json"), (".bin", "pytorch_model.bin.index.json")):
        files = [name for name in names if name.endswith(suffix)]
        files = [name for name in files if not name.startswith("consolidated")] or files
        counts = list(map(_shard_count, files))
        whole = set(counts) == {len(files)}  # then the index, which can take megabytes, would add nothing
        listed = (
            None if whole or index not in names else _decode(read_text(f"{folder}/{index}", _LARGEST_INDEX), _Index)
        )
        if listed and (size := _total([f"{folder}/{shard}" for shard in set(listed.weight_map.values())])):
            return size
        # An index whose files are missing is stale where other files are whole, as after quantising into one file.
        complete = [name for name in files if _shard_count(name) <= counts.count(_shard_count(name))]
        if complete:
            return _total([f"{folder}/{name}" for name in complete])
        if listed and listed.metadata and 0 < listed.metadata.total_size < 2**50:
            return int(listed.metadata.total_size)
        if files:
            return None
    return None
