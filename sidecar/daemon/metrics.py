"""The status as Prometheus metrics. A value that is not known is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from sidecar.core.status import AlertKind, Status
from sidecar.core.text import printable
from sidecar.daemon.shared import Counters

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
WEBHOOK_RESULTS = ("delivered", "failed", "dropped")

Row = tuple[Sequence[object], float | None]  # label values, and the value


def render_metrics(status: Status, counters: Counters) -> bytes:
    families = [*_daemon(status, counters), *_gpus(status), *_models(status), *_alerts(status, counters)]
    return generate_latest(_Collected(families))


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _family(name: str, meaning: str, labels: Sequence[str], rows: Iterable[Row]) -> Metric:
    """Rows with the same labels are added up, since each label set may appear only once."""
    sums: dict[tuple[str, ...], float] = {}
    for values, value in rows:
        if value is not None:
            key = tuple("" if label is None else printable(str(label)) for label in values)
            sums[key] = sums.get(key, 0) + value
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"sidecar_{name}", meaning, labels=labels)
    for key, total in sums.items():
        family.add_metric(key, total)
    return family


def _single(name: str, meaning: str, value: float | None) -> Metric:
    return _family(name, meaning, [], [((), value)])


def _counted(name: str, meaning: str, label: str, values: Iterable[str], counts: Counter[str]) -> Metric:
    return _family(name, meaning, [label], (([value], counts[value]) for value in values))


def _daemon(status: Status, counters: Counters) -> Iterator[Metric]:
    yield _family("build_info", "The sidecar's version.", ["version"], [([status.version], 1)])
    yield _single("enabled", "0 after `sidecar off`.", status.enabled)
    yield _single("simulated", "1 if the GPUs are simulated.", status.simulated)
    yield _single("swap_connected", "1 while llama-swap's API answers.", status.swap == "connected")
    nvml_works = None if status.sample_age is None and not status.error else status.error is None
    yield _single("nvml_up", "1 if the GPUs can be read.", nvml_works)
    yield _single("sampling_stalled", "1 if the latest sample is overdue.", status.stale)
    yield _single("sample_age_seconds", "The age of the latest sample.", status.sample_age)
    yield _single("samples_total", "Samples taken.", counters.samples)
    yield _single("sampler_restarts_total", "Sampling processes replaced after a fault.", counters.sampler_restarts)


def _gpus(status: Status) -> Iterator[Metric]:
    cards, readable = status.gpus, [gpu for gpu in status.gpus if gpu.error is None]
    yield _family("gpu_info", "Each card.", ["gpu", "uuid", "name"], (([g.index, g.uuid, g.name], 1) for g in cards))
    yield _family("gpu_up", "0 if the card cannot be read.", ["gpu"], (([g.index], not g.error) for g in cards))
    yield _family("gpu_capacity_bytes", "Memory that CUDA can use.", ["gpu"], (([g.index], g.total) for g in readable))
    yield _family("gpu_free_bytes", "Memory that is free.", ["gpu"], (([g.index], g.free) for g in readable))
    yield _family(
        "gpu_held_bytes",
        "Memory in use, by the kind of its holder.",
        ["gpu", "kind", "model"],
        (([gpu.index, holder.kind, holder.model], holder.bytes) for gpu in readable for holder in gpu.holders),
    )
    yield _family(
        "gpu_share_bytes",
        "All memory of the card, by what it is used for.",
        ["gpu", "kind", "model"],
        (
            ([gpu.index, share.kind, None if share.kind == "outsider" else share.name], share.bytes)
            for gpu in readable
            for share in gpu.shares
        ),
    )


def _models(status: Status) -> Iterator[Metric]:
    models = status.models.items()
    launches = [(name, model.launch) for name, model in models if model.launch]
    values = [(name, launch.plan.utilization) for name, launch in launches if launch.plan]
    yield _family(
        "model_state", "1 for the model's state.", ["model", "state"], (([name, m.state], 1) for name, m in models)
    )
    yield _family(
        "model_kv_tokens", "Tokens that its KV cache holds.", ["model"], (([name], m.kv_tokens) for name, m in models)
    )
    yield _family(
        "model_utilization_requested_ratio",
        "The memory fraction that its latest launch asked for.",
        ["model"],
        (([name], value.requested) for name, value in values),
    )
    yield _family(
        "model_utilization_planned_ratio",
        "The memory fraction that its latest launch was given.",
        ["model"],
        (([name], value.planned) for name, value in values),
    )
    yield _family(
        "model_launch_timestamp_seconds",
        "When its latest launch began.",
        ["model"],
        (([name], launch.time) for name, launch in launches),
    )
    yield _family(
        "model_start_duration_seconds",
        "How long its latest launch took to become ready.",
        ["model"],
        (([name], launch.seen.ready_after) for name, launch in launches),
    )


def _alerts(status: Status, counters: Counters) -> Iterator[Metric]:
    yield _family(
        "alerts",
        "Open alerts.",
        ["kind", "model", "gpu"],
        (([alert.kind, alert.model, alert.gpu], 1) for alert in status.alerts),
    )
    yield _counted("alerts_opened_total", "Alerts opened.", "kind", get_args(AlertKind), counters.alerts)
    yield _counted("webhook_posts_total", "Alerts meant for the webhook.", "result", WEBHOOK_RESULTS, counters.webhook)
