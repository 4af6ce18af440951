"""The daemon's view of the host: `GET /status`, the page and `sidecar status` all show this."""

from typing import Literal

from msgspec import Struct

from sidecar.core.launches import EngineName
from sidecar.core.readings import HeldGpu, Running
from sidecar.core.records import LaunchRecord

AlertKind = Literal[
    "growth",
    "imbalance",
    "intruder",
    "low_headroom",
    "orphan",
    "stray_context",
    "sleep_residue",
    "spill",
    "degraded",
    "launch_failed",
    "gpu_lost",
    "config_invalid",
]
ModelState = Literal["stopped", "waiting", "starting", "ready", "asleep", "stopping", "orphaned", "failed"]
ShareKind = Literal["weights", "kv", "overhead", "model", "stray", "orphan", "outsider", "idle", "free"]


class Alert(Struct, kw_only=True):
    key: str  # the same while the condition lasts
    kind: AlertKind
    model: str | None = None
    gpu: int | None = None
    pid: int | None = None
    bytes: int | None = None
    launch: int | None = None
    message: str  # what is wrong
    cure: str  # what to do
    opened: float = 0.0
    closed: float | None = None
    count: int = 1  # how many launches in a row have raised it
    repeated: float | None = None  # when the latest of several did


class Share(Struct, kw_only=True):
    """A piece of a card's bar. "model" is a model's memory where its parts are not known."""

    kind: ShareKind
    bytes: int
    name: str = ""  # the model, or the outsider


class GpuStatus(HeldGpu, kw_only=True):
    shares: list[Share] = []  # they add up to `total`


class ModelStatus(Struct, kw_only=True):
    state: ModelState = "stopped"
    engine: EngineName = "unknown"
    engine_title: str | None = None  # as people spell it, if it is one that the sidecar knows
    kv_tokens: int | None = None  # as the running engine reports them
    launch: LaunchRecord | None = None  # the latest
    running: Running | None = None  # only where no daemon gives the status; a daemon raises alerts instead


class Status(Struct, kw_only=True):
    version: str
    time: float
    sample_age: float | None = None  # seconds; None before the first sample
    stale: bool = False  # sampling has stalled
    simulated: bool = False
    enabled: bool = True  # False after `sidecar off`
    swap: str = "unknown"  # "connected", or why llama-swap cannot be asked
    error: str | None = None  # why the GPUs cannot be read
    gpus: list[GpuStatus] = []
    models: dict[str, ModelStatus] = {}
    alerts: list[Alert] = []
