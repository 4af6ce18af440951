"""The simulated engine's command line, read into an object shaped like vLLM's `VllmConfig`."""

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NoReturn

VERSION: str = import_module("vllm").__version__  # of the simulated installation that runs this
_CAN_SIZE_ITSELF = tuple(map(int, VERSION.split(".")[:2])) >= (0, 34)

_SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dpl": "data-parallel-size-local",
    "-dcp": "decode-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-cc": "compilation-config",
    "-O": "optimization-level",
    "-q": "quantization",
    "-n": "nnodes",
}
_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _refuse(problem: str) -> NoReturn:
    print(f"usage: vllm serve [model_tag] [options]\nvllm: error: {problem}", file=sys.stderr)
    sys.exit(2)


def _full_name(word: str, known: list[str]) -> str:
    """A flag's long name. Any unique beginning will do, with `_` for `-`."""
    written = word.partition(".")[0].replace("_", "-")
    if short := _SHORT.get(written.rstrip("0123")):
        return short
    name = written.removeprefix("--")
    if name in known or name.removeprefix("no-") in known:
        return name
    matches = [flag for flag in known if flag.startswith(name)]
    if len(matches) > 1:
        _refuse(f"ambiguous option: {word} could match --{', --'.join(matches)}")
    return matches[0] if matches else _refuse(f"unrecognized arguments: {word}")


def _read_flags(words: list[str]) -> dict[str, list[str]]:
    """Each flag's values; the last mention wins. Words ahead of any flag are under ""."""
    with open(os.path.join(os.path.dirname(__file__), "flags.txt")) as file:
        known = file.read().split() + ["enable-extensible-kv-cache"] * _CAN_SIZE_ITSELF
    flags: dict[str, list[str]] = {"": []}
    values = flags[""]
    for word in words:
        if word.startswith("-") and word.lstrip("-")[:1].isalpha():
            name, equals, value = word.partition("=")
            values = flags[_full_name(name, known)] = [value] if equals else []
        else:
            values.append(word)
    return flags


def _file_words(path: str) -> list[str]:
    """A flat `--config` file as arguments."""
    words = []
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, _, value = (part.strip(" \r\n'\"") for part in line.partition(" #")[0].partition(":"))
            if line[0].isalpha() and value != "false":
                words += [f"--{name}"] if value == "true" else [f"--{name}", value]
    return words


def _count(text: str) -> int:
    if text == "auto":
        return -1
    return int(float(text[:-1]) * _SUFFIXES[text[-1]]) if text[-1:] in _SUFFIXES else int(text)


class CacheConfig(SimpleNamespace):
    @property
    def resolved_gpu_memory_utilization(self) -> float:
        return self.gpu_memory_utilization or 1.0


class EngineArgs:
    """Has the method that the guard wraps, and the fields that it reports."""

    def __init__(self, words: list[str]) -> None:
        """Exits with status 2 on a bad flag, as vLLM does."""
        self.config = config = _read_config(words)
        vars(self).update(vars(config.parallel_config), **vars(config.model_config), **vars(config.cache_config))
        self.kv_cache_dtype = config.cache_config.cache_dtype

    def create_engine_config(self, usage_context: object = None, headless: bool = False) -> SimpleNamespace:
        _measure_model(self.config)
        return self.config


sys.modules["vllm.engine.arg_utils"] = sys.modules[__name__]


def _read_config(words: list[str]) -> SimpleNamespace:
    flags = _read_flags(words)
    if "--config" in words and flags["config"]:
        flags = _read_flags(_file_words(flags["config"][0])) | flags

    def value(name: str, default: Any = None, convert: Callable[[str], object] = str) -> Any:
        if name not in flags:
            return default
        if not flags[name]:
            _refuse(f"argument --{name}: expected one argument")
        try:
            return convert(flags[name][0])
        except ValueError:
            _refuse(f"argument --{name}: invalid {convert.__name__.strip('_')} value: {flags[name][0]!r}")

    model = flags[""][0] if flags[""] else value("model", "Qwen/Qwen3-0.6B")
    tp, pp = value("tensor-parallel-size", 1, int), value("pipeline-parallel-size", 1, int)
    is_fixed = "kv-cache-memory-bytes" in flags or "no-enable-extensible-kv-cache" in flags
    sizes_itself = _CAN_SIZE_ITSELF and not is_fixed
    return SimpleNamespace(
        host=value("host", "127.0.0.1"),
        port=value("port", 8000, int),
        api_key=value("api-key", os.environ.get("VLLM_API_KEY")),
        model_config=SimpleNamespace(
            model=model,
            served_model_name=value("served-model-name", model),
            max_model_len=value("max-model-len", None, _count),
            enable_sleep_mode="enable-sleep-mode" in flags,
            io_processor_plugin=value("io-processor-plugin"),
            multimodal_config=SimpleNamespace(
                mm_tensor_ipc=value("mm-tensor-ipc", "direct_rpc"), mm_processor_kwargs=value("mm-processor-kwargs")
            ),
        ),
        cache_config=CacheConfig(
            gpu_memory_utilization=value("gpu-memory-utilization", None if sizes_itself else 0.92, float),
            enable_extensible_kv_cache=sizes_itself if _CAN_SIZE_ITSELF else None,
            kv_cache_memory_bytes=value("kv-cache-memory-bytes", None, _count),
            cache_dtype=value("kv-cache-dtype", "auto"),
        ),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            world_size=tp * pp,
            data_parallel_size=value("data-parallel-size", 1, int),
            nnodes=value("nnodes", 1, int),
            assigned_physical_gpu_ids=value("device-ids"),
            distributed_executor_backend=value("distributed-executor-backend", "mp" if tp * pp > 1 else "uni"),
        ),
        device_config=SimpleNamespace(device_type="cuda"),
        kv_transfer_config=value("kv-transfer-config"),
    )


def _measure_model(config: SimpleNamespace) -> None:
    """Adds a rank's `weights` and `token_bytes`, and the model's own context, from the model's folder."""
    model, parallel = config.model_config, config.parallel_config
    if not os.path.isfile(f"{model.model}/config.json"):
        raise OSError(f"{model.model} is not a local folder and is not a valid model identifier")
    with open(f"{model.model}/config.json", encoding="utf-8") as file:
        shape = json.load(file)
    shards = [entry for entry in os.scandir(model.model) if entry.name.endswith(".safetensors")]
    model.weights = sum(shard.stat().st_size for shard in shards) // 2**20 * 2**20 // parallel.world_size
    heads = max(1, shape["num_key_value_heads"] // parallel.tensor_parallel_size)
    width = shape.get("head_dim") or shape["hidden_size"] // shape["num_attention_heads"]
    layers = -(-shape["num_hidden_layers"] // parallel.pipeline_parallel_size)
    model.token_bytes = 2 * heads * width * layers * (1 if config.cache_config.cache_dtype.startswith("fp8") else 2)
    model.auto_fit = model.max_model_len == -1
    if model.max_model_len in (None, -1):
        model.max_model_len = shape["max_position_embeddings"]
