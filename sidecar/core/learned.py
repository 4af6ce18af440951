"""What launches have taught, by model and set-up, and what is known of the other users of each card.

`state.learning` writes these records, and the planner reads them.
"""

from msgspec import Struct, field

from sidecar.core.plans import Blame
from sidecar.core.records import LaunchRecord

LAPSES_AFTER = 5  # good launches, for what happened only once


class Shortage(Struct, kw_only=True):
    """A launch that ran out of memory. Sizes are what a rank holds beyond its budget, its overhead included."""

    time: float
    gpu: int
    had: int
    lacked: int  # what it held, and the allocation that failed
    wants: int  # more than that, since the crash cut the peak short
    unused: int = 0  # launches in a row that have served load within `had` since


class LearnedSetup(Struct, kw_only=True):
    setup: dict[str, str] = {}
    launches: list[LaunchRecord] = []  # the newest few of each kind, newest first, without their text and holders
    most_beyond_budget: dict[int, int] = {}  # by GPU, under load, overhead included
    shortages: list[Shortage] = []  # oldest first
    strays: dict[int, int] = {}  # the most seen on each GPU
    stray_roles: list[str] = []
    late_strays: dict[int, int] = {}
    blame: Blame = field(default_factory=Blame)
    blamed_once: dict[str, int] = {}  # changes, to the number of launches that have served with them since
    beside: list[str] = []  # the models that it has been launched beside, on one of its cards

    @property
    def last_ready(self) -> LaunchRecord | None:
        return next((record for record in self.launches if record.seen.ready_after is not None), None)


class CardPeriod(Struct, array_like=True):
    """A card from one launch on it to the next, or for a day at most."""

    began: float
    desktop_low: int
    desktop_high: int
    moved: int = 0  # the most that other programs' memory moved while the launch started
