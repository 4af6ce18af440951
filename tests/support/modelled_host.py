"""A host and a vLLM in arithmetic, which share no sums with the planner. Sizes are MiB.

The planner, the store and the recorder of cards are the real ones. The engine follows the rules of vLLM's releases, and
what it did is written down as the daemon would have seen it: rounded, and from rank 0's log lines.
"""

from dataclasses import dataclass, field

from sidecar.core.launches import CacheLayout, ModelSize
from sidecar.core.plans import Finding, Plan
from sidecar.core.readings import HeldGpu, Holder, ProcessId, Reading, Snapshot
from sidecar.core.records import GpuSeen, LaunchRecord, Seen
from sidecar.core.units import GIB, MIB
from sidecar.occupancy.holders import Occupancy
from sidecar.planner.plan import make_plan
from sidecar.state.store import Store
from sidecar.watch.cards import CardRecorder
from sidecar.watch.frame import Frame
from tests.support.planning import inputs

RTX_3090, RTX_3060, H100 = 24_123.5, 12_037, 81_079
EPOCH = 1_800_000_000
NOTICED_MOVE = 96
OWN_MARGIN = 1024  # what a vLLM that sizes itself leaves free


@dataclass
class Mishap:
    """What goes wrong around one launch. Other programs use the first card."""

    at_check: float = 0  # held for a moment at the start check
    while_loading: float = 0  # gained between that check and the sizing of the cache, and kept for this launch
    under_load: float = 0  # held for a moment under load
    is_sampled: bool = False  # the daemon saw that
    allocation: float = 0  # one more, under load
    failure: dict = field(default_factory=dict)  # ends it for another cause, with these facts
    logged: dict = field(default_factory=dict)  # wrong figures in its log
    is_watched: bool = True


@dataclass
class Run:
    plan: Plan | None
    seen: Seen
    cache: float | None = None

    @property
    def value(self):
        return self.plan.utilization.planned or 1.0

    @property
    def started(self):
        return self.seen.ready_after is not None

    @property
    def served(self):
        return self.seen.outcome == "stopped"


@dataclass
class ModelledHost:
    totals: list = field(default_factory=lambda: [RTX_3090])
    desktop: float = 0  # on the first card
    regime: str = "C2"
    value: float | None = 0.9
    mode: str = "fit"
    plugin: bool = False
    context: int | None = 8192  # None: `auto`
    own_length: int = 131_072
    per_token: float = 1 / 8
    weights: float = 12_000
    activations: float = 600
    overhead: float = 300
    load: tuple = (500,)  # allocations beyond the budget
    estimate: tuple | None = (-300, 0, 700)  # the errors of the low, likely and high size from its files

    def __post_init__(self):
        self.store, self.now = Store(None), 0.0
        self._recorder = CardRecorder(self.store)
        self._look([])

    # What happens on the host

    def plan(self):
        options = {"auto_length": True} if self.context is None else {"max_model_len": self.context}
        given = inputs(
            self._cards(),
            self.value,
            regime=self.regime,
            mode=self.mode,
            model_size=self._size(),
            plugins={"patcher": "1"} if self.plugin else None,
            learned=self.store.learned("m"),
            card_periods={at: self.store.card_periods().get(f"GPU-{at}", []) for at in range(len(self.totals))},
            **options,
        )
        self.setup = given.setup
        return make_plan(given)

    def launch(self, mishap=None, load=None):
        mishap, plan = mishap or Mishap(), self.plan()
        run = self.run(plan.changes.utilization or self.value, mishap, load)
        run.plan = plan
        record = self._record("m", plan=plan, setup=self.setup, gpus=list(range(len(self.totals))))
        if mishap.is_watched:
            record.seen = run.seen
            self._look([record])
            self.store.save_seen(record.id, run.seen)
        self.store.close_launch(record.id)
        return run

    def launches(self, count, **options):
        return [self.launch(**options) for _ in range(count)]

    def move_desktop(self, *sizes):
        for self.desktop in sizes:
            self._look([])

    def wakes(self, count):
        plan = Plan(model="m", verdict="passthrough", findings=[Finding("wakes", "info", "")])
        for _ in range(count):
            self.store.save_seen(self._record("m", plan=plan).id, Seen(ready_after=1.0, served=True, ended=1.0))

    def other_models_run(self, count):
        for number in range(count):
            self.store.close_launch(self._record(f"other-{number % 70}").id)
        self.store.prune(keep_days=0)

    # The engine

    def run(self, value, mishap=None, load=None):
        """A launch at that value, of which nothing is recorded."""
        mishap, others = mishap or Mishap(), self._others()
        value = value or {"D": 1.0, "C2": 0.92, "C3": 0.92}.get(self.regime, 0.9)
        seen = Seen(watched_start=True, ended=EPOCH + self.now, outcome="failed_start")
        if mishap.failure and mishap.failure["outcome"] != "crashed":
            return Run(None, Seen(**{"ended": seen.ended, **mishap.failure}))
        for at, total in enumerate(self.totals):
            free = total - others[at] - self.overhead - (mishap.at_check if at == 0 else 0)
            if self.regime not in ("A", "D") and free < value * total:
                seen.cause, seen.reported_free = "refused", {at: logged(max(0, free))} if mishap.is_sampled else {}
                return self._ended(seen, self.overhead, others)
        others[0] += mishap.while_loading
        seen.moved, seen.disturbed = {0: int(mishap.while_loading * MIB)}, mishap.while_loading > NOTICED_MOVE
        non_kv = self.weights + self.activations
        if any(others[at] + self.overhead + non_kv > total for at, total in enumerate(self.totals)):
            seen.cause = "out_of_memory"
            return self._ended(seen, self.overhead, others)
        caches = [self._budget(at, value, others[at], mishap) - non_kv for at in range(len(self.totals))]
        cache, held = min(caches), self.overhead + non_kv
        seen.weights, seen.kv_of_first_rank = logged(self.weights), self.regime in ("C2", "C3")
        seen.kv_bytes = logged(caches[0] if seen.kv_of_first_rank else cache)
        if cache < (self.context or 16) * self.per_token:
            seen.cause = "kv_too_small"
            if cache > 0 and self.context:
                seen.kv_bytes, seen.kv_of_first_rank = logged(cache), False
                seen.context, seen.context_bytes = self.context, logged(self.context * self.per_token)
            return self._ended(seen, held, others)
        seen.kv_tokens = int(cache / self.per_token) // 16 * 16
        seen.context, seen.ready_after = self.context or min(self.own_length, seen.kv_tokens), 20.0
        for name, figure in mishap.logged.items():
            setattr(seen, name, figure)
        return self._under_load(seen, held + cache, cache, others, mishap, self.load if load is None else load)

    def _budget(self, at, value, others, mishap):
        total = self.totals[at]
        if self.regime == "A":
            return value * total - others - self.overhead
        share = value * total - (mishap.while_loading if at == 0 else 0)
        return min(share, total - others - self.overhead - OWN_MARGIN) if self.regime == "D" else share

    def _under_load(self, seen, held, cache, others, mishap, load):
        free = min(total - others[at] - (at == 0) * mishap.under_load for at, total in enumerate(self.totals)) - held
        if mishap.is_sampled:
            others[0] += mishap.under_load
            seen.intruded = int(mishap.under_load * MIB)
        seen.outcome, seen.served = "stopped", True
        for allocation in filter(None, (*load, mishap.allocation)):
            if allocation > free:
                seen.outcome, seen.cause, seen.failed_allocation = "crashed", "out_of_memory", int(allocation * MIB)
                break
            held, free = held + allocation, free - allocation
        else:
            for name, fact in mishap.failure.items():
                setattr(seen, name, fact)
        return self._ended(seen, held, others, cache)

    def _ended(self, seen, held, others, cache=None):
        seen.gpus = [
            GpuSeen(
                index=at,
                total=int(total * MIB),
                peak=int(held * MIB),
                free_at_peak=int(max(0, total - others[at] - held) * MIB),
            )
            for at, total in enumerate(self.totals)
        ]
        return Run(None, seen, cache)

    # What the sidecar can read

    def _others(self):
        return [self.desktop, *[0] * (len(self.totals) - 1)]

    def _cards(self):
        return [
            HeldGpu(
                index=at,
                uuid=f"GPU-{at}",
                name="card",
                capability=(8, 6),
                total=int(total * MIB),
                free=int(total * MIB) - int(held * MIB),
                holders=[Holder(pid=42, name="Xorg", bytes=int(held * MIB), kind="desktop")] if held else [],
            )
            for at, (total, held) in enumerate(zip(self.totals, self._others(), strict=True))
        ]

    def _size(self):
        if self.estimate is None:
            return False
        low, likely, high = (int((self.weights + self.activations + error) * MIB) for error in self.estimate)
        cache = CacheLayout(per_token=int(self.per_token * MIB))
        return ModelSize(
            weights=min(low, int(self.weights * MIB)),
            non_kv=likely,
            non_kv_low=low,
            non_kv_high=high,
            cache=cache,
            own_length=self.own_length,
        )

    def _record(self, model, **fields):
        self.now += 10
        times = {"time": EPOCH + self.now, "began": self.now, "launched": self.now}
        record = LaunchRecord(model=model, boot="b", leader=ProcessId(1, self.now), **times, **fields)
        self.store.add_launch(record)
        return record

    def _look(self, records):
        self.now += 1
        reading = Reading(time=EPOCH + self.now, uptime=self.now)
        self._recorder.step(Frame(reading, Occupancy(Snapshot(gpus=self._cards()), [])), records)


def logged(mib):
    """In bytes, from a log line with two decimals of a GiB."""
    return round(round(mib / 1024, 2) * GIB)
