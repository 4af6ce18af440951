"""What a running engine says about itself at /metrics."""

import math
from collections.abc import Iterator

from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_REQUEST_COUNTERS = ("vllm:request_success_total", "sglang:num_requests_total")
_WANTED = ("vllm:cache_config_info", "vllm:engine_sleep_state", "sglang:max_total_num_tokens", *_REQUEST_COUNTERS)
_LONGEST_LINE = 8192


class EngineReport(Struct, kw_only=True):
    """None means that the engine did not say."""

    utilization: float | None = None
    kv_tokens: int | None = None
    asleep: bool | None = None
    requests: int | None = None  # finished since it started


def read_metrics(text: str) -> EngineReport:
    report = EngineReport()
    for sample in _samples(text):
        if sample.name == "vllm:cache_config_info":
            value = _positive(sample.labels.get("gpu_memory_utilization"))
            report.utilization = value if value and value <= 1 else None
            report.kv_tokens = _kv_tokens(sample.labels)
        elif sample.name == "vllm:engine_sleep_state" and sample.labels.get("sleep_state") == "awake":
            report.asleep = bool(report.asleep) or sample.value == 0
        elif sample.name == "sglang:max_total_num_tokens":
            report.kv_tokens = int(sample.value) or None
        elif sample.name in _REQUEST_COUNTERS:
            report.requests = (report.requests or 0) + int(sample.value)
    return report


def _samples(text: str) -> Iterator[Sample]:
    """Parses only the few lines of interest, one at a time, so that a broken line costs nothing else."""
    for line in text.splitlines():
        if line.startswith(_WANTED) and len(line) <= _LONGEST_LINE:
            try:
                samples = [sample for family in text_string_to_metric_families(line) for sample in family.samples]
            except (ValueError, IndexError, OverflowError):
                continue
            yield from (sample for sample in samples if 0 <= sample.value < 2**53)


def _positive(label: str | None) -> float | None:
    try:
        number = float(label or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and 0 < number < 2**31 else None


def _kv_tokens(labels: dict[str, str]) -> int | None:
    if stated := _positive(labels.get("kv_cache_size_tokens")):
        return int(stated)
    if _positive(labels.get("mamba_block_size")):
        return None  # a hybrid model's blocks are shared among groups of layers, so the product would be too high
    return int((_positive(labels.get("num_gpu_blocks")) or 0) * (_positive(labels.get("block_size")) or 0)) or None
