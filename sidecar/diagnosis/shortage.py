"""The card on which a launch ran short of memory: who held it at that moment, and how much was missing."""

from msgspec import Struct

from sidecar.core.plans import GpuPlan
from sidecar.core.readings import WORTH_MOVING, Holder, size_of
from sidecar.core.records import LaunchRecord
from sidecar.core.text import listed
from sidecar.core.units import MIB, size_text
from sidecar.engines.cures import Failure
from sidecar.watch.footprint import AT_FAILURE

_WORTH_NAMING = 32 * MIB
_MOST_NAMED = 5


class ShortCard(Struct, kw_only=True):
    gpu: int
    at_failure: bool  # False where nobody read the card then: `holders` and `free` are as the launch began
    holders: list[Holder]  # other programs and models, largest first
    newcomers: list[Holder] = []  # those of them that came, or grew, after the launch began
    own: int | None = None  # stray CUDA contexts included
    free: int
    short: int | None = None  # at least


def is_own(holder: Holder, record: LaunchRecord) -> bool:
    """A launch's number can change after a reading, and a wake continues the processes of an earlier launch."""
    pids = {record.leader.pid, *(member.id.pid for member in record.seen.members)}
    is_woken = record.wakes and holder.kind == "sleeper" and holder.model == record.model
    return holder.launch == record.id or holder.pid in pids or is_woken


def shortage_of(record: LaunchRecord, failure: Failure) -> ShortCard | None:
    """None if no card of the launch is known."""
    cards = _at_failure(record) or _at_launch(record)
    if not cards:
        return None
    named = [card for card in cards if card.gpu == failure.gpu]
    if record.seen.cause in ("refused", "unbalanced"):  # these look at the cards before the ranks hold anything
        card = max(named or cards, key=lambda each: size_of(each.holders) + _strays_on(each.gpu, record))
    else:
        card = min(named or cards, key=lambda each: each.free)
    logged = record.seen.reported_free.get(card.gpu) if record.seen.cause == "refused" else record.seen.failed_free
    if card.at_failure and logged is not None:
        card.free = logged
    card.short = failure.short or _short_by_readings(record, card)
    return card


def _at_failure(record: LaunchRecord) -> list[ShortCard]:
    totals = {gpu.index: gpu.total for gpu in record.seen.gpus}
    cards = []
    for gpu, held in record.seen.holders.get(AT_FAILURE, {}).items():
        planned = _planned(record, gpu)
        if not (total := totals.get(gpu) or (planned.total if planned else 0)):
            continue
        others = [holder for holder in held if not is_own(holder, record)]
        before = {holder.pid: holder.bytes or 0 for holder in planned.holders} if planned else None
        gains = [(each, (each.bytes or 0) - before.get(each.pid, 0)) for each in others] if before is not None else []
        own = size_of(held) - size_of(others)
        if record.seen.cause == "out_of_memory":  # its memory may have begun to go before its error was read
            peak = sum(each.peak for each in record.seen.gpus if each.index == gpu) + _strays_on(gpu, record)
            own = max(own, min(peak, total - size_of(others)))
        cards.append(
            ShortCard(
                gpu=gpu,
                at_failure=True,
                holders=others,
                newcomers=[holder for holder, gain in gains if holder.pid and gain >= WORTH_MOVING],
                own=own or None,
                free=max(total - size_of(others) - own, 0),
            )
        )
    return cards


def _at_launch(record: LaunchRecord) -> list[ShortCard]:
    """A plan that does not know the launch's cards lists all of them."""
    planned = record.plan.gpus if record.plan else []
    known = record.gpus or [gpu.index for gpu in (record.seen.gpus or (planned if len(planned) == 1 else ()))]
    return [
        ShortCard(
            gpu=card.index,
            at_failure=False,
            holders=[holder for holder in card.holders if not is_own(holder, record)],
            free=card.free,
        )
        for card in planned
        if card.index in known
    ]


def _planned(record: LaunchRecord, gpu: int) -> GpuPlan | None:
    return next((card for card in (record.plan.gpus if record.plan else ()) if card.index == gpu), None)


def _strays_on(gpu: int, record: LaunchRecord) -> int:
    return sum(stray.bytes for stray in record.seen.strays if stray.gpu == gpu)


def _short_by_readings(record: LaunchRecord, card: ShortCard) -> int | None:
    """For a log that gives no shortfall. The launch may have grown since the reading, so this is a lower bound."""
    seen, planned = record.seen, _planned(record, card.gpu)
    short = 0
    if seen.cause == "out_of_memory" and seen.failed_allocation:
        short = seen.failed_allocation - card.free
    elif seen.cause == "refused" and planned:
        short = -planned.room
    return short if short > 0 else None


def shortage_text(card: ShortCard, record: LaunchRecord) -> str:
    named = [each for each in card.holders if each.bytes is None or each.bytes >= _WORTH_NAMING]
    others = listed([_holder_text(each, each in card.newcomers) for each in named], _MOST_NAMED)
    free = f"{size_text(card.free)} was free"
    if not card.at_failure:
        return (
            f"As it began, {free} on GPU{card.gpu}{f', where {others}' if others else ''}. {_short_text(card, record)}"
        )
    strays = _strays_on(card.gpu, record)
    in_strays = f" ({size_text(strays)} of that in stray CUDA contexts)" if 0 < strays <= (card.own or 0) else ""
    own = f"the model itself held {size_text(card.own)}{in_strays}, " if card.own else ""
    return f"On GPU{card.gpu}, {others or 'no other program held memory'}, {own}and {free}. {_short_text(card, record)}"


def _holder_text(holder: Holder, is_new: bool) -> str:
    if holder.kind == "unattributed":
        return f"{size_text(holder.bytes)} belonged to no process"
    kinds = {"desktop": "desktop", "orphan": "orphan", "sleeper": "asleep", "leaving": "still stopping"}
    about = (holder.pid and f"pid {holder.pid}", kinds.get(holder.kind), is_new and "taken after the launch began")
    details = ", ".join(part for part in about if part)
    return f"{holder_name(holder)}{f' ({details})' if details else ''} held {size_text(holder.bytes)}"


def holder_name(holder: Holder) -> str:
    return f"the model {holder.model}" if holder.model else holder.name


def _short_text(card: ShortCard, record: LaunchRecord) -> str:
    asked = record.seen.failed_allocation if record.seen.cause == "out_of_memory" else None
    if card.short and record.seen.cause == "kv_too_small":
        return f"Its KV cache was at least {size_text(card.short)} short."
    if card.short:
        return f"It was at least {size_text(card.short)} short" + (
            f": it asked for {size_text(asked)}." if asked else "."
        )
    if asked:
        return f"It was up to {size_text(asked)} short, which is what it last asked for."
    return "Its log does not say how much it was short."


def holders_to_move(card: ShortCard) -> list[Holder]:
    """The fewest that would make up the shortfall, or none. Newcomers go first, and a desktop is left alone."""
    movable = [each for each in card.holders if each.kind not in ("desktop", "unattributed")]
    movable = [each for each in movable if (each.bytes or 0) >= WORTH_MOVING]
    chosen: list[Holder] = []
    for holder in sorted(movable, key=lambda each: each not in card.newcomers):
        chosen.append(holder)
        if size_of(chosen) >= (card.short or 0):
            return chosen
    return []
