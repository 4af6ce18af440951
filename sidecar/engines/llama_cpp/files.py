"""Finds the GGUF files that a command loads, and reads each header once."""

import os
import re
from collections.abc import Iterator

from msgspec import Struct, structs

from sidecar.core.demand import EngineFiles, SizeUnknown
from sidecar.core.text import storable
from sidecar.engines.llama_cpp.flags import Flags
from sidecar.engines.llama_cpp.gguf import Header, read_header
from sidecar.engines.models.files import hub_cache
from sidecar.engines.site_scan import read_text

_DEFAULT_QUANTISATIONS = ("Q4_K_M", "Q8_0")
_NOT_MODELS = ("mmproj", "imatrix", "mtp-", "eagle3-")
_SHARD = r"-(\d{5})-of-(\d{5})\.gguf$"
_LARGEST_CONFIG = 2**20


class _Cached(Struct):
    stamp: tuple[int, int, int]
    header: Header | None = None
    problem: str = ""


class ModelFiles:
    """Its methods raise SizeUnknown."""

    def __init__(self, view: EngineFiles) -> None:
        self._view = view
        self.named_path = view.model_path  # by the model's settings
        self.changed = 0.0  # the latest change to any file read so far

    def config_texts(self) -> list[str]:
        env = self._view.env
        folders = ("/etc", env.get("XDG_CONFIG_HOME") or f"{env.get('HOME', '')}/.config")
        paths = (self._view.on_host(f"{folder}/llama.cpp/config.ini") for folder in folders)
        return [read_text(path, _LARGEST_CONFIG) for path in paths if path]

    def model_path(self, flags: Flags) -> str:
        if repository := flags.text("hf-repo"):
            return self._downloaded(repository, flags.text("hf-file"))
        if flags.text("model"):
            return self._on_host(flags.text("model"))
        if "model-url" in flags or "docker-repo" in flags:
            raise SizeUnknown("it downloads its model from a URL or a registry")
        raise SizeUnknown("its command names no model, as with a router or a script")

    def projector_bytes(self, flags: Flags, model_path: str) -> int:
        """The size of the multimodal projector, if one goes to a GPU."""
        if not (flags.is_on("mmproj-auto", True) and flags.is_on("mmproj-offload", True)):
            return 0
        if named := flags.text("mmproj"):
            return self._stat(self._on_host(named)).st_size
        if not (repository := flags.text("hf-repo")):
            return 0
        folder = os.path.dirname(model_path)
        found = (path for path in _ggufs(self._snapshot(repository)) if "mmproj" in os.path.basename(path))
        beside = [path for path in found if folder.startswith(os.path.dirname(path))]
        return self._stat(max(beside, key=lambda path: path.count("/"))).st_size if beside else 0

    def header(self, path: str) -> Header:
        """Only the first shard has the model's keys, and each lists its own tensors."""
        first = self._header(path)
        count = first.keys.get("split.count", 1)
        if not isinstance(count, int) or count <= 1:
            return first
        if not (shard := re.search(_SHARD, path)) or (int(shard[1]), int(shard[2])) != (1, count):
            raise SizeUnknown(f"{path} is one of {count} shards, and is not named as the first")
        whole = structs.replace(first, blocks={}, others={})
        for part in (first, *(self._header(_shard(path, at, count)) for at in range(2, count + 1))):
            whole.others |= part.others
            for layer, tensors in part.blocks.items():
                whole.blocks.setdefault(layer, {}).update(tensors)
        return whole

    def _header(self, path: str) -> Header:
        info, cache, key = self._stat(path), self._view.cache, f"gguf:{path}"
        stamp = (info.st_size, info.st_mtime_ns, info.st_ino)
        if not (known := cache.get(key, _Cached)) or known.stamp != stamp:
            try:
                known = _Cached(stamp, read_header(path))
            except SizeUnknown as cause:
                known = _Cached(stamp, problem=storable(str(cause)))
            except OSError as error:
                raise SizeUnknown(f"{path} cannot be read ({error.strerror})") from None
            cache.put(key, known)
        if known.header is None:
            raise SizeUnknown(known.problem)
        return known.header

    def _stat(self, path: str) -> os.stat_result:
        try:
            info = os.stat(path)
        except (OSError, ValueError) as error:
            raise SizeUnknown(f"{path} cannot be read ({getattr(error, 'strerror', error)})") from None
        self.changed = max(self.changed, info.st_ctime)
        return info

    def _on_host(self, path: str) -> str:
        if found := self._view.on_host(path):
            return found
        raise SizeUnknown(f"{path} is in no folder of this host that its container mounts")

    def _snapshot(self, repository: str) -> str:
        env, name = self._view.env, repository.partition(":")[0]
        folder = self._on_host(f"{env.get('LLAMA_CACHE') or hub_cache(env)}/models--{name.replace('/', '--')}")
        if commit := read_text(f"{folder}/refs/main", 64).strip():
            return f"{folder}/snapshots/{commit}"
        raise SizeUnknown(f"{name} has not been downloaded to {os.path.dirname(folder)}")

    def _downloaded(self, repository: str, file: str) -> str:
        snapshot, tag = self._snapshot(repository), repository.partition(":")[2]
        if file:
            return f"{snapshot}/{file}"
        models = [path for path in _ggufs(snapshot) if _begins_a_model(os.path.basename(path))]
        for quantisation in [tag] if tag else _DEFAULT_QUANTISATIONS:
            whole_part = re.compile(rf"(?<![a-z0-9]){re.escape(quantisation)}[.-]", re.IGNORECASE)
            if found := next((path for path in models if whole_part.search(path, len(snapshot))), None):
                return found
        if tag or not models:
            raise SizeUnknown(f"{repository} has not been downloaded to {snapshot}")
        return models[0]


def _ggufs(folder: str) -> Iterator[str]:
    for at, folders, names in os.walk(folder):
        folders.sort()
        yield from (f"{at}/{name}" for name in sorted(names) if name.endswith(".gguf"))


def _begins_a_model(name: str) -> bool:
    shard = re.search(_SHARD, name)
    return not any(word in name for word in _NOT_MODELS) and (not shard or int(shard[1]) == 1)


def _shard(path: str, number: int, count: int) -> str:
    return re.sub(_SHARD, f"-{number:05}-of-{count:05}.gguf", path)
