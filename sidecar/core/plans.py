"""The planner's answer. Text for people is rendered from it, so the two cannot disagree."""

from typing import Literal

from msgspec import Struct, field

from sidecar.core.demand import Allocation
from sidecar.core.launches import Changes, EngineName, Installation, Launcher, Regime
from sidecar.core.readings import Holder, Running

Mode = Literal["observe", "fit", "max"]
Source = Literal["measured", "learned", "estimated"]
Verdict = Literal["unchanged", "corrected", "will_not_fit", "passthrough"]
Level = Literal["change", "warning", "advice", "info"]

SAME_VALUE = 0.0005  # planned values have three decimals
OVER_ITS_SHARE = 1.01  # as a multiple of the share; values are rounded, and a desktop moves


class Figure(Struct, frozen=True):
    bytes: int
    source: Source = "estimated"


class Need(Struct, frozen=True):
    """The least that a model serves with on one card, its CUDA context included."""

    gpu: int
    bytes: int
    source: Source
    lower_bound: bool = False  # part of the model could not be sized


class CardShare(Struct, kw_only=True):
    """The most that a model may take of one card, with its CUDA context and its room for load."""

    gpu: int
    bytes: int
    beside: list[str] = []  # the combination that leaves it least; empty if the share is a declared capacity


class Shortfall(Struct, kw_only=True):
    """Models that may run together, and do not fit on a card."""

    models: list[str]
    gpu: int
    bytes: int
    last: str | None  # the model whose start fails, if they do fit in another order
    source: Source
    companions: bool = True  # False: they would fit by sharing, but are not yet known to be meant to


class Finding(Struct, frozen=True):
    code: str  # stable, for programs
    level: Level
    text: str


class Utilization(Struct, kw_only=True):
    requested: float | None = None  # the user's value, or else the engine's default
    is_default: bool = False  # the command gives no value
    planned: float | None = None
    limit: float | None = None  # the highest value that passes the engine's start check


class GpuPlan(Struct, kw_only=True):
    """`free - overhead - strays = available`, and `available - budget = room`."""

    index: int
    name: str = ""
    total: int
    free: int  # with what is leaving counted as free, and what is starting as held
    holders: list[Holder] = []
    overhead: Figure = Figure(0)  # the rank's context and NCCL
    strays: Figure = Figure(0)
    reserve: int = 0  # to stay free for others: the setting, late strays, and in `max` mode the models beside it
    preloaded: int = 0  # its weights, where one of the holders keeps them for it
    available: int = 0
    budget: int = 0
    unspent: int = 0  # of the budget: never taken, since another card limits the KV cache
    room: int = 0
    idle: int = 0  # unused here only because another card is tighter, with `unspent`
    parts: Allocation | None = None  # of the budget, for an engine with no fraction


class Blame(Struct, kw_only=True):
    """What failed launches have shown about changes, which are named "guard", "raise", or after their variable."""

    suspects: dict[str, str] = {}  # to the cause of the failure; the next launch goes without them
    withdrawn: dict[str, float] = {}  # to the time of the launch that worked without them
    cleared: list[str] = []  # the launch failed alike without them


class Learned(Struct, kw_only=True):
    """What earlier launches taught, as this plan used it. In state of version 1 it is the only copy."""

    least_room: int = 0  # called for by running out of memory
    ran_out: float | None = None  # when that was
    growth: int | None = None  # the most that was used beyond the budget under load
    strays: dict[int, int] = {}  # the most seen on each GPU
    stray_roles: list[str] = []
    late_strays: dict[int, int] = {}
    blame: Blame = field(default_factory=Blame)


class FileEstimate(Struct, frozen=True):
    """What the model's files alone gave. Beside what the launch then showed, it tells how far off they are."""

    non_kv: int
    per_token: float


class Option(Struct, kw_only=True):
    """A change that would give more context, and what the planner makes of it. It is advice, and never applied."""

    change: str  # as it goes into the config, unless it is a holder to end
    kv_tokens: int | None
    max_context: int | None
    fits: bool  # the entry's context is then sure to fit
    flags: list[str] = []  # the engine's flags in `change`
    env: dict[str, str] = {}  # and its variables


class Plan(Struct, kw_only=True):
    model: str
    verdict: Verdict
    mode: Mode = "fit"
    engine: EngineName = "unknown"
    launcher: Launcher = "other"
    regime: Regime | None = None
    installation: Installation | None = None
    original_argv: list[str] = []
    argv: list[str] = []
    env: dict[str, str] = {}  # only overrides
    changes: Changes = field(default_factory=Changes)
    omitted: list[str] = []  # changes held back because a launch failed with them
    utilization: Utilization = field(default_factory=Utilization)
    limiting_gpu: int | None = None
    gpus: list[GpuPlan] = []
    needs: list[Need] = []
    shares: list[CardShare] = []  # only of the cards that are divided
    resident: int | None = None  # over all cards; with less than this on them, part of the model runs on the CPU
    probed: float | None = None  # when the probe behind the measured figures ran
    wanted_room: Figure | None = None
    weights: Figure | None = None
    non_kv: Figure | None = None
    from_files: FileEstimate | None = None
    kv_tokens: int | None = None
    kv_tokens_range: tuple[int, int] | None = None
    kv_tokens_requested: int | None = None  # at the requested value, were there room for it
    context: int | None = None  # the length to hold, or what `auto` would give
    max_context: int | None = None  # the longest length that is sure to start; 0 if none is
    full_requests: float | None = None  # how many requests of `context` tokens the cache holds
    options: list[Option] = []  # best first; only in the dry run of one model
    running: Running | None = None  # only in a dry run
    returned: int = 0  # bytes that the guard gives back, over all cards
    lessons: Learned = field(default_factory=Learned)
    findings: list[Finding] = []
    reasons: list[str] = []  # the findings' texts

    def has_finding(self, *codes: str) -> bool:
        return any(finding.code in codes for finding in self.findings)

    @property
    def limiting_card(self) -> GpuPlan | None:
        return next((card for card in self.gpus if card.index == self.limiting_gpu), None)
