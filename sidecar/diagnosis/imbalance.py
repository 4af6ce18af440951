"""When one card came to hold more than another, and whose the excess is."""

from collections.abc import Iterator
from typing import Literal, get_args

from msgspec import Struct

from sidecar.core.readings import Holder, size_of
from sidecar.core.records import LaunchRecord
from sidecar.core.units import MIB
from sidecar.diagnosis.shortage import is_own

NOTABLE = 128 * MIB  # less than any context, more than ranks differ by chance
STEPS = {"before_load": "before the load", "after_weights": "after the weights", "after_kv_cache": "after the KV cache"}
AT_LAUNCH = "at the launch"

Owner = Literal["outsider", "stray", "rank"]
Cards = dict[int, list[Holder]]


class Excess(Struct, kw_only=True):
    owner: Owner
    gpu: int
    bytes: int
    since: str  # the first moment from which it stayed
    holders: list[Holder] = []


def moments_of(record: LaunchRecord) -> dict[str, Cards]:
    """In their order. The first is the wrapper's own reading, which needs no daemon."""
    planned = {gpu.index: gpu.holders for gpu in record.plan.gpus} if record.plan and record.gpus else {}
    watched = {label: record.seen.holders.get(step) for step, label in STEPS.items()}
    return {label: cards for label, cards in {AT_LAUNCH: planned, **watched}.items() if cards}


def owner_of(holder: Holder, gpu: int, record: LaunchRecord | None) -> Owner:
    if record is None or not is_own(holder, record):
        return "outsider"
    return "stray" if any((stray.gpu, stray.pid) == (gpu, holder.pid) for stray in record.seen.strays) else "rank"


def excesses(moments: dict[str, Cards], record: LaunchRecord | None) -> list[Excess]:
    """Judged by the last reading: ranks load at different speeds, so an earlier difference may be temporary."""
    found = list(_of_the_start(moments, record)) if moments else []
    if record:
        found += _strays_between_readings(record, found)
        found += _under_load(record)
    return found


def _of_the_start(moments: dict[str, Cards], record: LaunchRecord | None) -> Iterator[Excess]:
    last = list(moments.values())[-1]
    # Until the KV cache is there, one rank may simply be a step ahead.
    owners = [owner for owner in get_args(Owner) if owner != "rank" or STEPS["after_kv_cache"] in moments]

    def holders(cards: Cards, gpu: int, owner: Owner) -> list[Holder]:
        return [holder for holder in cards.get(gpu, ()) if owner_of(holder, gpu, record) == owner]

    def size(cards: Cards, gpu: int, owner: Owner) -> int:
        return sum(holder.bytes or 0 for holder in holders(cards, gpu, owner))

    def excess(cards: Cards, gpu: int, owner: Owner) -> int:
        """With one card there is nothing to compare, but what is not the rank's still costs it room."""
        if len(last) == 1:
            return 0 if owner == "rank" else size(cards, gpu, owner)
        return size(cards, gpu, owner) - min(size(cards, other, owner) for other in last)

    for gpu in last:
        for owner in owners:
            since = None
            for label, cards in moments.items():
                since = (since or label) if excess(cards, gpu, owner) >= NOTABLE else None
            if since:
                held = holders(last, gpu, owner)
                yield Excess(owner=owner, gpu=gpu, bytes=excess(last, gpu, owner), since=since, holders=held)


def _strays_between_readings(record: LaunchRecord, known: list[Excess]) -> list[Excess]:
    """Late ones, and those of a start that failed before a reading could show them."""
    has_all_readings = "after_kv_cache" in record.seen.holders
    shown = {each.gpu for each in known if each.owner == "stray"}
    groups: dict[tuple[int, bool], list[Holder]] = {}
    for stray in record.seen.strays:
        if stray.late or not (has_all_readings or stray.gpu in shown):
            holder = Holder(pid=stray.pid, name=stray.name, bytes=stray.bytes)
            groups.setdefault((stray.gpu, stray.late), []).append(holder)
    return [
        Excess(
            owner="stray",
            gpu=gpu,
            bytes=size_of(holders),
            since="after it was ready" if late else "during the start",
            holders=holders,
        )
        for (gpu, late), holders in groups.items()
    ]


def _under_load(record: LaunchRecord) -> list[Excess]:
    gains = {gpu.index: gpu.peak - gpu.at_ready for gpu in record.seen.gpus if gpu.at_ready}
    least = min(gains.values(), default=0)
    return [
        Excess(owner="rank", gpu=gpu, bytes=gain - least, since="at its peak")
        for gpu, gain in gains.items()
        if gain - least >= NOTABLE
    ]
