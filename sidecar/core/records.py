"""A launch on record. The wrapper writes what was planned; the daemon writes what it then saw."""

from typing import Literal

from msgspec import Struct, field

from sidecar.core.guard import GuardSeen
from sidecar.core.launches import Container, EngineName, Launcher
from sidecar.core.plans import Plan
from sidecar.core.readings import Holder, ProcessId

Role = Literal["api_server", "engine_core", "worker", "other"]
Outcome = Literal[
    "stopped",  # it became ready, and nothing shows that it failed later
    "cancelled",  # stopped, or timed out, before it was ready
    "failed_start",
    "crashed",
    "unseen",  # nobody watched it end
]
FAILURES: tuple[Outcome, ...] = ("failed_start", "crashed")
Cause = Literal[
    "refused",  # the engine's start check
    "out_of_memory",
    "kv_too_small",
    "memory_freed",  # a neighbour let go during profiling; a retry cures it
    "unbalanced",  # SGLang's check
    "bad_flag",
    "bad_model",
    "port_in_use",
    "timeout",
    "cuda_error",
    "unknown",
]
FailedIn = Literal["weights", "sizing", "kv_cache", "warm_up", "serving", "wake"]  # "sizing" lies before the cache
OutsideCause = Literal["network", "disk", "missing_module", "host_memory", "permission"]  # no plan bears on these
MEMORY_CAUSES: tuple[Cause, ...] = ("refused", "out_of_memory", "kv_too_small")


class Member(Struct, frozen=True):
    """A process of the launch."""

    id: ProcessId
    name: str
    role: Role = "other"


class Stray(Struct, frozen=True):
    """Memory of the launch's own process on a card where that process does not compute."""

    gpu: int
    pid: int
    name: str
    role: Role
    bytes: int
    late: bool = False  # it appeared after the engine was ready


class GpuSeen(Struct, kw_only=True):
    """The launch on one card. Strays are left out of every size here."""

    index: int
    total: int
    overhead: int | None = None  # context and NCCL at the engine's snapshot, only where its log gave that exactly
    at_ready: int | None = None
    peak: int = 0
    free_at_peak: int = 0  # the least that was free while it stood at its peak
    asleep: int | None = None


class Seen(Struct, kw_only=True):
    """What watching a launch has shown so far."""

    members: list[Member] = []
    containers: list[str] = []
    gpus: list[GpuSeen] = []
    strays: list[Stray] = []
    watched_start: bool = False  # sampled from before its first memory, so no stray was missed
    disturbed: bool = False  # others' memory moved during its start, so its KV size is no guide
    moved: dict[int, int] = {}  # by GPU, the furthest that it moved then
    ready_after: float | None = None  # seconds from the exec
    served: bool = False  # it has answered real requests
    asleep: bool = False
    utilization: float | None = None  # the value in force, as the engine or the guard reports it
    guard: GuardSeen | None = None  # None: no line of the guard was seen
    weights: int | None = None
    kv_bytes: int | None = None  # per rank; below zero if the budget was too small
    kv_of_first_rank: bool | None = None  # only rank 0 logged `kv_bytes`; another may have had less
    kv_tokens: int | None = None
    context: int | None = None
    context_bytes: int | None = None  # the KV cache that its context needs, from a start that had too little
    intruded: int = 0  # what others had gained on one of its cards since the launch, lately or at its end
    reported_free: dict[int, int] = {}  # by GPU, at the engine's snapshot, where its log gives that
    sizes_itself: bool | None = None  # where its release can, and the log shows whether it did
    fixed_cache: bool = False  # a flag set its KV cache's size
    failed_in: FailedIn | None = None  # what it was doing when it ran out of memory
    failed_device: int | None = None  # among its visible devices
    failed_allocation: int | None = None
    failed_free: int | None = None  # on that device then, by the error's account
    fitting_context: int | None = None  # the length that its error says would fit
    fitting_sequences: int | None = None  # likewise, of requests at once
    least_value: float | None = None  # that its error asks for
    outside_cause: OutsideCause | None = None  # named by its error; `cause` is then "unknown" or "bad_model"
    phases: dict[str, float] = {}  # "context", "weights", "kv_cache", "ready", "ended": seconds from the exec
    holders: dict[str, dict[int, list[Holder]]] = {}  # by GPU, at "before_load", "after_weights" and "after_kv_cache"
    lines: list[str] = []  # the engine's lines on memory, and any patcher's summary; masked
    leader_gone: float | None = None  # uptime
    ended: float | None = None  # wall time at which its last process went
    outcome: Outcome | None = None
    cause: Cause | None = None
    detail: str | None = None  # the line that shows the cause; masked

    @property
    def early_strays(self) -> list[Stray]:
        """Those of the start."""
        return [stray for stray in self.strays if not stray.late]

    @property
    def own_value(self) -> float | None:
        """The value that the engine was given, before the guard lowered it."""
        return self.guard.report.value if self.guard and self.guard.report else self.utilization


class Surroundings(Struct, kw_only=True):
    """What llama-swap gave a launch before the entry's `env`, so that a dry run resolves the command alike."""

    cwd: str
    env: dict[str, str] = {}  # only the variables that steer a launch; no secrets


class LaunchRecord(Struct, kw_only=True):
    id: int = 0
    model: str
    time: float
    boot: str
    began: float  # uptime at which the wrapper started
    launched: float | None = None  # uptime of the exec; None while the wrapper waits and plans
    leader: ProcessId
    group: int | None = None  # its process group, if it has one to itself
    wrapped: bool = True  # False: the daemon found it running
    planned_by: ProcessId | None = None  # the wrapper that reached the engine's own command
    engine: EngineName = "unknown"
    launcher: Launcher = "other"
    argv: list[str] = []  # as given, masked
    command_stamp: str | None = None  # of a command that hides its engine, with its scripts
    gpus: list[int] | None = None
    url: str | None = None
    wakes: bool = False
    sleep_mode: bool = False
    container: Container | None = None
    surroundings: Surroundings | None = None
    setup: dict[str, str] = {}  # engine, plugins, env, model, driver, cards, flags: what its numbers depend on
    plan: Plan | None = None  # masked
    seen: Seen = field(default_factory=Seen)


class Sample(Struct, array_like=True):
    """A point of a launch's timeline, with one entry per GPU of `Seen.gpus`."""

    t: float  # seconds from the exec
    own: list[int]  # strays included
    used: list[int]  # by everyone
