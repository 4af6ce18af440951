"""A plan while it is being made: the figures that the rules read, and what they have decided so far."""

from collections.abc import Mapping

from msgspec import structs

from sidecar.core.guard import Rescue
from sidecar.core.launches import GuardLevel
from sidecar.core.plans import Figure, Finding, GpuPlan, Level
from sidecar.core.readings import CLEAN_BELOW, HeldGpu
from sidecar.core.units import GIB, MIB
from sidecar.engines.sizing import Sizing
from sidecar.planner.blame import held_back, weigh_blame
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.kv import kv_model
from sidecar.planner.overhead import overhead_on, stray_size
from sidecar.planner.room import UNBOUNDED, room_evidence
from sidecar.planner.strays import stray_record, strays_left

LEAST_SLACK = 256 * MIB  # of KV cache above the context, when a value that would pass is lowered
_SMALLEST_BUDGET = GIB  # for a model of unknown size
_SMALLEST_CACHE = 64 * MIB
_OVERHEAD_DOUBT = {"estimated": 256 * MIB, "measured": 96 * MIB, "learned": 0}


def untouched_card(gpu: HeldGpu) -> GpuPlan:
    """The card before the engine has taken anything."""
    return GpuPlan(
        index=gpu.index, name=gpu.name, total=gpu.total, free=gpu.free, holders=gpu.holders, available=gpu.free
    )


class Draft:
    def __init__(self, inputs: PlanInputs, requested: float) -> None:
        self.inputs, self.args, self.engine = inputs, inputs.launch.args, inputs.engine
        self.requested = requested  # the user's value, or else the engine's default
        self.overheads = {gpu.index: overhead_on(gpu, inputs) for gpu in inputs.gpus}
        self.bound_room(UNBOUNDED)
        self.blame, self.strays, self.kv = weigh_blame(inputs), stray_record(inputs), kv_model(inputs)

        self.value = requested
        self.why, self.reason = "fine", ""  # the code and the words of the last rule that chose the value
        self.on_trial = False  # the value is to be tried even if the sums say that it fails
        self.may_raise = inputs.settings.mode == "max"
        self.squeezed = False  # headroom was given up to hold the context
        self.guard: GuardLevel = "off"
        self.rescue: Rescue | None = None
        self.env: dict[str, str] = {}
        self.saved = 0  # bytes on each card, by a tuned setting
        self.omitted: list[str] = []
        self.findings: list[Finding] = []
        self.withheld: list[Finding] = []  # why the value, or every change, is not applied
        self.applies_value = self.applies_env = True
        self._reserved: list[Mapping[int, int]] = [inputs.settings.reserve, self.strays.late]
        self.resize()

    def choose(self, value: float, why: str, reason: str, *, on_trial: bool = False) -> None:
        """`reason` completes "Lowers 0.9 to 0.85: ", "Raises 0.5 to 0.9: " or "Keeps 0.9: "."""
        self.value, self.why, self.reason, self.on_trial = value, why, reason, on_trial

    def note(self, code: str, level: Level, text: str) -> None:
        self.findings.append(Finding(code, level, text))

    def omits(self, change: str) -> bool:
        """Whether failed launches speak against a change. If so, the plan says that it is left out."""
        if finding := held_back(self.blame, change, self.inputs.model):
            self.omitted.append(change)
            self.findings.append(finding)
        return finding is not None

    def bound_room(self, bound: int) -> None:
        """Works out `headroom`, with no more than `bound` of learned room."""
        self.headroom = room_evidence(self.inputs, {gpu: each.bytes for gpu, each in self.overheads.items()}, bound)

    def reserve(self, sizes: Mapping[int, int]) -> None:
        """Keeps so many bytes of each GPU free for others."""
        self._reserved.append(sizes)
        self.resize()

    def release(self, sizes: Mapping[int, int]) -> None:
        """Undoes `reserve`."""
        self._reserved.remove(sizes)
        self.resize()

    def resize(self) -> None:
        """Works out `sizing` again, after a change to the guard or to what a setting saves."""
        self.sizing = self.sizing_under(self.guard)

    def sizing_under(self, guard: GuardLevel) -> Sizing:
        launch, cards = self.inputs.launch, []
        has_plugins = bool(launch.installation and launch.installation.plugins)
        left = strays_left(self.strays, guard, has_plugins=has_plugins, servers=self.engine.unreleased_servers(launch))
        for gpu in self.inputs.gpus:
            overhead = Figure(max(0, self.overheads[gpu.index].bytes - self.saved), self.overheads[gpu.index].source)
            strays = left.get(gpu.index, Figure(0, "learned" if self.strays.latest else "estimated"))
            cards.append(
                structs.replace(
                    untouched_card(gpu),
                    overhead=overhead,
                    strays=strays,
                    reserve=sum(sizes.get(gpu.index, 0) for sizes in self._reserved),
                    available=gpu.free - overhead.bytes - strays.bytes,
                )
            )
        sizing = self.engine.sizing(launch, cards)
        sizing.stages = self.kv.stages if self.kv else {}
        return sizing

    def tokens_with(self, sizing: Sizing) -> int | None:
        """What the chosen value gives on the cards as `sizing` has them."""
        return self.kv.tokens(sizing.spendable(self.value)) if self.kv else None

    @property
    def is_learned(self) -> bool:
        """Whether the model's size comes from a watched launch."""
        return self.kv is not None and self.kv.source == "learned"

    @property
    def wanted(self) -> Figure:
        """The headroom that load needs."""
        return self.headroom.wanted(closely=self.may_raise)

    def value_leaving(self, headroom: int) -> float:
        """The highest value that leaves so much on every card."""
        return min(self.sizing.value_leaving(card, headroom) for card in self.sizing.cards)

    def usual_headroom(self, card: GpuPlan) -> int:
        """What the user's value may expect: what load needs, but no more than it has on clean cards."""
        if card.total - card.free + card.strays.bytes + card.reserve < CLEAN_BELOW:
            return 0
        return min(self.headroom.wanted().bytes, self.sizing.clean_room(card, self.requested))

    @property
    def context_floor(self) -> float:
        """The lowest value that is sure to hold the context; 1 if none is."""
        if self.kv is None or self.kv.context_bytes is None:
            return 1.0
        return self.sizing.value_spending(self.kv.non_kv_high + self.kv.context_bytes)

    @property
    def slack(self) -> int:
        """An engine takes what others gain during its start out of its KV cache."""
        return max(LEAST_SLACK, *(2 * self.inputs.others_move(gpu.index) for gpu in self.inputs.gpus))

    @property
    def safe_floor(self) -> float:
        """The lowest value that starts on the worst figures, with slack; 1 if the model's size is not known.

        An automatic length counts as the shortest that there is.
        """
        kv = self.kv
        if kv is None or (kv.context_bytes is None and not self.args.auto_length):
            return 1.0
        cache = max(_SMALLEST_CACHE, 0 if self.args.auto_length else kv.context_bytes or 0)
        doubt = self.sizing.spendable(self.requested) - self.spendable_range(self.requested)[0]
        return self.sizing.value_spending(kv.non_kv_high + cache + self.slack + doubt * (kv.source != "learned"))

    @property
    def possible_strays(self) -> int:
        """How many strays may land on the first card, until a start with these plugins has been watched."""
        launch = self.inputs.launch
        if self.strays.most or self.strays.latest or not (launch.installation and launch.installation.plugins):
            return 0
        return launch.args.ranks + 1 if self.engine.has_own_workers(launch) else 1

    def spendable_range(self, value: float) -> tuple[int, int]:
        """Where the engine sizes its budget by what is free, the budget is as unsure as the overhead and the strays."""
        first = self.inputs.gpus[0]

        def spendable(sign: int, strays: int) -> int:
            cards = [structs.replace(card) for card in self.sizing.cards]
            for card in cards:
                card.available += sign * _OVERHEAD_DOUBT[card.overhead.source] - strays * (card.index == first.index)
            return structs.replace(self.sizing, cards=cards).spendable(value)

        return spendable(-1, self.possible_strays * stray_size(first)), spendable(1, 0)

    def max_context(self, value: float) -> int | None:
        """The longest length that is sure to start at that value."""
        fitting, allowed = self._longest_in_memory(value), self.exceeded_length
        return min(fitting, allowed) if fitting and allowed else fitting

    @property
    def exceeded_length(self) -> int | None:
        """The model's own length, if the command asks for more and the engine will refuse that."""
        launch, variable = self.inputs.launch, self.engine.longer_length_variable
        own = (launch.size and launch.size.own_length) or 0
        is_stretched = variable in launch.env or "rope-scaling" in self.args.memory_flags
        is_refused = variable and not is_stretched and not self.inputs.known.last_ready
        return own if is_refused and 0 < own < (self.args.max_model_len or 0) else None

    def _longest_in_memory(self, value: float) -> int | None:
        if self.kv is None:
            return None
        if fixed := self.args.kv_cache_bytes:
            least = min(self.sizing.for_limiting_stage(card, card.available) for card in self.sizing.cards)
            return self.kv.max_context_in(fixed if fixed + self.kv.non_kv_high <= least else 0)
        return self.kv.max_context(self.spendable_range(value)[0] if self.sizing.passes(value) else 0)

    @property
    def value_without_context(self) -> float:
        """The value that a launch whose context does not fit would get with a shorter one."""
        if self.sizing.passes(self.requested):
            return self.requested
        return max(0, min(self.value_leaving(self.headroom.wanted().bytes), self.requested))

    def cannot_start(self, value: float) -> bool:
        """True only if the start fails even on the most hopeful figures."""
        sizing, kv, args = self.sizing, self.kv, self.args
        if value <= 0 or not sizing.passes(value):
            return True
        if args.kv_cache_bytes:
            needed = args.kv_cache_bytes + (kv.non_kv_low if kv else 0)
            return any(needed > sizing.for_limiting_stage(card, card.available) for card in sizing.cards)
        if kv is None:
            return value < self.requested and sizing.spendable(value) < _SMALLEST_BUDGET
        cache = _SMALLEST_CACHE if args.auto_length else kv.context_bytes or 0
        return self.spendable_range(value)[1] < kv.non_kv_low + cache
