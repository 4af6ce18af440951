"""What a running engine says about itself at /metrics."""

from collections.abc import Iterator

from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sidecar.engines.registry import ENGINES

_READERS = {name: engine for engine in ENGINES for name in engine.metric_names}
_WANTED = tuple(_READERS)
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
        if engine := _READERS.get(sample.name):
            engine.take_metric(report, sample.name, sample.labels, sample.value)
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
