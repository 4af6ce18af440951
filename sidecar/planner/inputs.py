"""All that a plan depends on."""

from collections.abc import Collection, Sequence

from msgspec import Struct, field

from sidecar.core.launches import Launch
from sidecar.core.learned import LAPSES_AFTER, CardPeriod, LearnedSetup
from sidecar.core.plans import CardShare, Plan, Shortfall
from sidecar.core.probes import ProbeResult, Tuning
from sidecar.core.readings import CLEAN_BELOW, HeldGpu, Snapshot
from sidecar.core.records import LaunchRecord
from sidecar.core.settings import ModelSettings
from sidecar.core.units import GIB, MIB
from sidecar.engines.base import Engine
from sidecar.engines.registry import engine_for

# Larger moves are a neighbour or a game that came or went. Slack for those would stop every lowering.
_LARGEST_MOVE = GIB
_LARGEST_SWING = 512 * MIB
_LARGEST_ODD_RISE = 2 * GIB  # of a desktop, until it has recurred
_WITH_FLAGS = ("flags", "reported")  # the parts of a set-up that list flags


class Sharing(Struct, kw_only=True):
    """What llama-swap's config means for one model's cards."""

    companions: list[str] = []  # meant to run beside it, on one of its cards
    shares: list[CardShare] = []
    unknown: list[str] = []  # of itself and its companions, those whose size is not known
    short: Shortfall | None = None  # of its fullest combination
    growth: list[CardShare] = []  # what the running models on each card have yet to take under load, at least
    freed: dict[int, int] = {}  # by GPU, what running companions would have taken too, were they not held to shares
    beside_fixed: list[CardShare] = []  # what is left of a card once companions that cannot adapt have come
    over_share: list[str] = []  # running companions that would be held to less at their next start
    router_is_known: bool = True


class PlanInputs(Struct, kw_only=True):
    model: str
    launch: Launch
    snapshot: Snapshot  # the cards as the engine will find them
    settings: ModelSettings
    probe: ProbeResult | None = None
    tuning: Tuning | None = None
    setup: dict[str, str] = {}
    learned: list[LearnedSetup] = []  # of this model, the most recently used set-up first
    card_periods: dict[int, list[CardPeriod]] = {}  # by GPU, newest first
    # Bytes by GPU that models which may run beside this one have yet to take; None if that is not known.
    beside: dict[int, int] | None = {}
    sharing: Sharing = field(default_factory=Sharing)
    guard_obstacle: str | None = None  # why the guard's files cannot be put in place

    @property
    def engine(self) -> Engine:
        return engine_for(self.launch.engine)

    @property
    def gpus(self) -> list[HeldGpu]:
        """The launch's cards, in rank order."""
        by_index = {gpu.index: gpu for gpu in self.snapshot.gpus}
        return [by_index[index] for index in dict.fromkeys(self.launch.gpus or ()) if index in by_index]

    @property
    def known(self) -> LearnedSetup:
        """What was learned under this very set-up."""
        return next((each for each in self.learned if each.setup == self.setup), LearnedSetup())

    @property
    def rests_on_hints(self) -> bool:
        """The command hides its engine, and the guard has not reported it, so it may have other flags."""
        return bool(self.launch.command_stamp and not self.launch.report)

    @property
    def assumes_value(self) -> bool:
        """A script that the settings describe can be capped before its own value is known."""
        launch = self.launch
        is_hidden = self.rests_on_hints and launch.guard_only and launch.takes_value and not launch.args.utilization
        return is_hidden and not any(record.seen.own_value for record in self.known.launches)

    def setups_alike(self, parts: Sequence[str]) -> list[LearnedSetup]:
        """Those that agree with this one in these parts."""
        return [each for each in self.learned if all(each.setup.get(part) == self.setup.get(part) for part in parts)]

    @property
    def history(self) -> list[LaunchRecord]:
        """The launches that were kept, of every set-up, newest first."""
        return [record for record, _ in self.alike(())]

    def started_with_no_more(self) -> list[tuple[LaunchRecord, Plan]]:
        """The launches of this set-up that became ready, and had no more free on any card than there is now."""
        free = {gpu.index: gpu.free + CLEAN_BELOW for gpu in self.gpus}
        ready = [(record, plan) for record, plan in self.alike() if record.seen.ready_after is not None and plan.gpus]
        return [each for each in ready if all(card.free <= free.get(card.index, 0) for card in each[1].gpus)]

    def alike(self, parts: Sequence[str] | None = None) -> list[tuple[LaunchRecord, Plan]]:
        """The launches that were kept, newest first: of this set-up, or of all that agree with it in these parts."""
        return _launches_of([self.known] if parts is None else self.setups_alike(parts))

    def alike_but_for(self, flags: Collection[str]) -> list[tuple[LaunchRecord, Plan]]:
        """Those whose set-up differs from this one at most in these flags, which are named without dashes."""

        def rest(setup: dict[str, str]) -> list[str]:
            words = " ".join(setup.get(part, "") for part in _WITH_FLAGS).split()
            return [word for word in words if word.removeprefix("--").partition("=")[0] not in flags]

        setups = self.setups_alike([part for part in self.setup if part not in _WITH_FLAGS])
        return _launches_of([each for each in setups if rest(each.setup) == rest(self.setup)])

    def desktop_rise(self, gpu: int) -> int:
        card = next((each for each in self.snapshot.gpus if each.index == gpu), None)
        return desktop_rise(card, self.card_periods.get(gpu, [])) if card else 0

    def others_move(self, gpu: int) -> int:
        """The most that others' memory has been seen to move: while an engine started, or a desktop's at any time."""
        periods = self.card_periods.get(gpu, ())
        swing = _usual([period.desktop_high - period.desktop_low for period in periods])
        return max(min(_usual([period.moved for period in periods]), _LARGEST_MOVE), min(swing, _LARGEST_SWING))


def _launches_of(setups: list[LearnedSetup]) -> list[tuple[LaunchRecord, Plan]]:
    records = sorted((record for each in setups for record in each.launches), key=lambda record: -record.id)
    return [(record, record.plan) for record in records if record.plan]


def desktop_rise(gpu: HeldGpu, periods: Sequence[CardPeriod]) -> int:
    """How far the desktop's usual peak is above what it holds now. A desktop that has gone is not expected back."""
    desktop = [holder.bytes or 0 for holder in gpu.holders if holder.kind == "desktop"]
    rises = [period.desktop_high - sum(desktop) for period in periods]
    return max(0, min(_usual(rises), _LARGEST_ODD_RISE), _repeated(rises)) if desktop else 0


def _usual(sizes: list[int]) -> int:
    """The largest that is recent or repeated. `sizes` has one for each period, newest first."""
    return max([*sizes[:LAPSES_AFTER], _repeated(sizes)])


def _repeated(sizes: list[int]) -> int:
    """The largest that was reached in three periods, since one event can reach into two."""
    return sorted(sizes)[-3] if len(sizes) >= 3 else 0
