"""The rules of evidence: what one launch adds to what is known. The functions are pure."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import structs

from sidecar.core.guard import GuardReport, GuardSeen
from sidecar.core.launches import GUARD_PLUGIN
from sidecar.core.learned import LAPSES_AFTER, LearnedSetup, Shortage
from sidecar.core.plans import SAME_VALUE, Blame, Learned, Plan
from sidecar.core.records import LaunchRecord, Seen, Stray
from sidecar.core.units import MIB

# The names of changes, besides those of variables.
GUARD = "guard"
RAISE = "raise"
WAKES = "wakes"  # the finding that marks a launch which only woke a sleeping engine

MOST_SETUPS = 20  # of a model
AFTER_RUNNING_OUT = 512 * MIB
_CROWDING = 128 * MIB
_A_WAIT = 1.0  # seconds; planning alone takes less
_MOST_BESIDE = 200
_KEPT = {"ready": LAPSES_AFTER, "sized": 5, "served": 3, "refused": 2}  # launches of a kind; of other kinds, one


def learn(known: Sequence[LearnedSetup], record: LaunchRecord) -> list[LearnedSetup]:
    """A model's set-ups after one more launch, the most recently used first."""
    if is_wake(record) or (record.plan is None and record.seen == Seen()):
        return list(known)
    plan = _plan_of(record)
    # What a script ran is known only once the guard has reported it.
    if report := report_of(record):
        record = structs.replace(record, setup=record.setup | report.as_setup())
    before = next((each for each in known if each.setup == record.setup), None) or _from_old_plan(record, plan)
    seen, beyond = record.seen, beyond_budget(record, plan)
    early = seen.early_strays
    neighbours = {
        each.model for gpu in plan.gpus for each in gpu.holders if each.model and each.kind in ("model", "starting")
    }
    blame, blamed_once = _blame(before.blame, before.blamed_once, record, plan)
    after = LearnedSetup(
        setup=record.setup,
        launches=_newest_of_each_kind([_trimmed(record, plan), *before.launches]),
        most_beyond_budget=largest(before.most_beyond_budget, beyond if _served_to_the_end(seen) else {}),
        shortages=_shortages(before.shortages, record, plan, beyond),
        strays=largest(before.strays, by_gpu(early)),
        stray_roles=sorted({*before.stray_roles, *(stray.role for stray in early)}),
        late_strays=largest(before.late_strays, by_gpu(stray for stray in seen.strays if stray.late)),
        blame=blame,
        blamed_once=blamed_once,
        beside=sorted({*before.beside, *(neighbours - {record.model} if record.gpus else ())})[:_MOST_BESIDE],
    )
    return [after, *(each for each in known if each is not before)][:MOST_SETUPS]


def report_of(record: LaunchRecord) -> GuardReport | None:
    """Of an engine that only the guard could reach."""
    guard = record.seen.guard
    return guard.report if guard and record.command_stamp and not guard.several_engines else None


def is_wake(record: LaunchRecord) -> bool:
    return record.plan is not None and record.plan.has_finding(WAKES)


def _plan_of(record: LaunchRecord) -> Plan:
    """The budgets that the launch ran with, and the changes that it got."""
    plan, guard = record.plan or Plan(model=record.model, verdict="passthrough"), record.seen.guard
    is_unplanned = plan.limiting_gpu is None and report_of(record)
    return _as_the_guard_saw_it(plan, record.seen, guard) if guard and (guard.rescued or is_unplanned) else plan


def _as_the_guard_saw_it(plan: Plan, seen: Seen, guard: GuardSeen) -> Plan:
    """With the budgets of the value in force. They stay unknown where the ranks' differ, since the log mixes them."""
    used = {gpu.index for gpu in seen.gpus if gpu.peak}
    cards = [card for card in plan.gpus if card.index in used or len(plan.gpus) == 1]
    if len({card.total for card in cards}) != 1 or (guard.rescued and len(cards) > 1):
        return plan
    budget = math.ceil((guard.value or 1.0) * cards[0].total)
    cards = [structs.replace(card, budget=budget, room=max(0, card.available - budget)) for card in cards]
    is_checked = guard.value is not None and not seen.sizes_itself
    values = structs.replace(plan.utilization, planned=guard.value, limit=guard.value if is_checked else None)
    return structs.replace(plan, gpus=cards, utilization=values)


def _from_old_plan(record: LaunchRecord, plan: Plan) -> LearnedSetup:
    """A set-up's first entry. State of version 1 kept the lessons of pruned launches only in the later plans."""
    lessons = plan.lessons
    known = LearnedSetup(strays=lessons.strays, stray_roles=lessons.stray_roles, late_strays=lessons.late_strays)
    if lessons.growth is not None:
        known.most_beyond_budget = {gpu.index: gpu.overhead.bytes + lessons.growth for gpu in plan.gpus}
    if lessons.least_room and plan.gpus:
        card = plan.gpus[0]
        had = card.overhead.bytes + min(lessons.least_room // 2, lessons.least_room - AFTER_RUNNING_OUT)  # at most
        wants = card.overhead.bytes + lessons.least_room
        when = lessons.ran_out or record.time
        known.shortages = [Shortage(time=when, gpu=card.index, had=had, lacked=had, wants=wants)]
    return known


# The launches that are kept


def _trimmed(record: LaunchRecord, plan: Plan) -> LaunchRecord:
    cards = [structs.replace(gpu, holders=[]) for gpu in plan.gpus]
    plan = structs.replace(plan, original_argv=[], argv=[], env={}, gpus=cards, findings=[], reasons=[])
    plan.lessons = Learned(least_room=plan.lessons.least_room)
    seen = structs.replace(record.seen, members=[], containers=[], holders={}, lines=[])
    return structs.replace(record, argv=[], container=None, surroundings=None, plan=plan, seen=seen)


def _newest_of_each_kind(launches: Iterable[LaunchRecord]) -> list[LaunchRecord]:
    """However many launches of another kind follow, they do not push these out."""
    kept, counts = [], Counter[str]()
    for record in sorted(launches, key=lambda record: -record.id):
        kinds = [kind for kind in _kinds(record) if counts[kind] < _KEPT.get(kind, 1)]
        counts.update(kinds)
        if kinds:
            kept.append(record)
    return kept


def _kinds(record: LaunchRecord) -> Iterator[str]:
    seen, plan = record.seen, _plan_of(record)
    is_sized = (seen.kv_bytes is not None or seen.kv_tokens is not None) and followed_its_plan(record, plan)
    kinds = {
        "latest": True,
        "reported": report_of(record) is not None,
        "ready": seen.ready_after is not None,
        "timed": bool(seen.ready_after),
        "served": seen.served,
        "served as written": served_as_written(seen, plan),
        "sized": is_sized and not seen.disturbed,
        "disturbed": is_sized and seen.disturbed,
        "overhead": any(gpu.overhead for gpu in seen.gpus) and not seen.disturbed,
        "own sizing": seen.sizes_itself is not None,
        "own value": seen.own_value is not None and plan.changes.utilization is None,
        f"strays with the guard {plan.changes.guard}": showed_strays(seen),
        str(seen.cause): seen.cause in ("refused", "kv_too_small", "out_of_memory"),
        "timed out after a wait": timed_out_after_a_wait(record),
    }
    return (kind for kind, applies in kinds.items() if applies)


def timed_out_after_a_wait(record: LaunchRecord) -> bool:
    waited, lasted = (record.launched or 0) - record.began, (record.seen.leader_gone or 0) - record.began
    return record.seen.cause == "timeout" and waited >= max(_A_WAIT, lasted / 20)


def followed_its_plan(record: LaunchRecord, plan: Plan) -> bool:
    """False if the budgets on record are not the ones that the engine had."""
    planned, reported = plan.utilization.planned, record.seen.utilization
    if plan.changes.cap and not (record.seen.guard and record.seen.guard.capped):
        return False
    has_budgets = any(gpu.budget for gpu in plan.gpus)
    return has_budgets and (planned is None or reported is None or abs(planned - reported) < SAME_VALUE)


def showed_strays(seen: Seen) -> bool:
    """Whether the launch got far enough, under watch, for a lack of strays to mean something."""
    was_refused = seen.cause == "refused" and bool(seen.reported_free) and not seen.disturbed
    return seen.ready_after is not None or was_refused or (bool(seen.strays) and seen.outcome != "cancelled")


def by_gpu(strays: Iterable[Stray]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for stray in strays:
        sizes[stray.gpu] = sizes.get(stray.gpu, 0) + stray.bytes
    return sizes


def largest(*tables: Mapping[int, int]) -> dict[int, int]:
    return {gpu: max(each[gpu] for each in tables if gpu in each) for table in tables for gpu in table}


# Room


def beyond_budget(record: LaunchRecord, plan: Plan) -> dict[int, int]:
    """By GPU, what the launch held at its peak beyond its budget. Empty where that was not seen."""
    had_only_a_ceiling = plan.limiting_gpu is None and plan.utilization.limit is None
    if not followed_its_plan(record, plan) or had_only_a_ceiling:
        return {}
    budgets = {gpu.index: gpu.budget for gpu in plan.gpus}
    measured = (gpu for gpu in record.seen.gpus if 0 < gpu.peak <= gpu.total and gpu.index in budgets)
    return {gpu.index: gpu.peak - budgets[gpu.index] for gpu in measured}


def served_as_written(seen: Seen, plan: Plan) -> bool:
    """Its room was then enough. A room that the sidecar or an intruder chose must not become the rule."""
    return _served_to_the_end(seen) and not (plan.changes.value or seen.disturbed or seen.intruded)


def _served_to_the_end(seen: Seen) -> bool:
    return seen.served and seen.cause != "out_of_memory"


def _shortages(earlier: list[Shortage], record: LaunchRecord, plan: Plan, beyond: dict[int, int]) -> list[Shortage]:
    if shortage := _shortage(record, plan, beyond):
        # Two of about one size say all that more would.
        alike = [each for each in earlier if _size_class(each) == _size_class(shortage)]
        return [*(each for each in earlier if each not in alike[:-1]), shortage]
    if not _served_to_the_end(record.seen) or not beyond:  # without sizes, a launch cannot show that it used no room
        return earlier
    return [
        structs.replace(each, unused=0 if _would_have_failed(each, beyond) else each.unused + 1)
        if each.unused < LAPSES_AFTER
        else each
        for each in earlier
    ]


def _would_have_failed(shortage: Shortage, beyond: Mapping[int, int]) -> bool:
    return max(beyond.values()) > shortage.had


def _size_class(shortage: Shortage) -> int:
    return round(4 * math.log2(max(shortage.lacked, MIB)))


def _shortage(record: LaunchRecord, plan: Plan, beyond: Mapping[int, int]) -> Shortage | None:
    seen = record.seen
    # Running out before the KV cache is sized means that the weights do not fit, which no room cures.
    was_sized = seen.ready_after is not None or seen.kv_tokens is not None or seen.kv_bytes is not None
    if seen.cause != "out_of_memory" or not was_sized or not followed_its_plan(record, plan):
        return None
    cards, allocation = {gpu.index: gpu for gpu in plan.gpus}, seen.failed_allocation or 0
    if fullest := min((gpu for gpu in seen.gpus if gpu.index in beyond), key=lambda g: g.free_at_peak, default=None):
        card = cards[fullest.index]
        held, had = beyond[card.index], beyond[card.index] + fullest.free_at_peak
    else:  # the driver gives no sizes by process, so the plan's own figures are all there is
        card = min(plan.gpus, key=lambda gpu: gpu.room)
        held, had = card.overhead.bytes, card.overhead.bytes + card.room
    overhead = card.overhead.bytes
    room, growth = max(0, had - overhead), held - overhead
    # What others gained during the start came out of the KV cache, and only what they gained later out of the room.
    if seen.intruded - seen.moved.get(card.index, 0) >= _CROWDING and growth + allocation <= card.room:
        return None
    cache = card.budget - max(plan.non_kv.bytes if plan.non_kv else 0, seen.weights or 0)
    if growth + allocation > max(room, card.room) + (cache if seen.kv_bytes is None else seen.kv_bytes):
        return None  # it would fail with no KV cache at all
    wants = max(2 * room, room + allocation + AFTER_RUNNING_OUT)
    return Shortage(time=record.time, gpu=card.index, had=had, lacked=held + allocation, wants=overhead + wants)


# Blame


def changes_of(plan: Plan) -> list[str]:
    """The changes that could do harm. A lowered value is judged by the KV cache that it leaves."""
    requested, changed = plan.utilization.requested, plan.changes.utilization
    raised = [RAISE] if changed is not None and requested is not None and changed > requested else []
    return [*([GUARD] if plan.changes.loads_guard else []), *raised, *plan.changes.env]


def unexplained_failure(seen: Seen) -> str | None:
    """The kind of a failure that a change may have caused."""
    if seen.outside_cause and GUARD_PLUGIN not in (seen.detail or ""):  # unless the guard's own file is at fault
        return None
    if seen.outcome == "failed_start" and seen.cause in (None, "unknown", "cuda_error"):
        return seen.cause or "unknown"
    return "crash" if seen.outcome == "crashed" and seen.cause == "cuda_error" else None


def _lost_module(record: LaunchRecord) -> str | None:
    """A script may set PYTHONPATH only where it is unset, so the guard's own PYTHONPATH can cost it a module."""
    seen = record.seen
    is_lost = seen.outcome == "failed_start" and seen.outside_cause == "missing_module"
    return seen.outside_cause if is_lost and record.launcher in ("script", "other") else None


def _blame(
    before: Blame, blamed_once: dict[str, int], record: LaunchRecord, plan: Plan
) -> tuple[Blame, dict[str, int]]:
    """A change is withdrawn after two failures with it, each followed by a success without it."""
    seen, made = record.seen, changes_of(plan)
    # The plan's own list has what was withdrawn under other flags, or in state of version 1.
    blame = structs.replace(before, withdrawn=plan.lessons.blame.withdrawn | before.withdrawn)
    on_trial = {name: cause for name, cause in before.suspects.items() if name not in made}
    if failure := unexplained_failure(seen) or _lost_module(record):
        blame.cleared = sorted({*before.cleared, *(name for name, cause in on_trial.items() if cause == failure)})
        blame.suspects = {name: failure for name in [*on_trial, *made] if name not in blame.cleared}
    elif seen.cause == "refused" and plan.has_finding("passthrough"):
        # Only the guard could have lowered this value, so a trial without it would never end.
        blame.suspects = {name: cause for name, cause in before.suspects.items() if name != GUARD}
    elif seen.ready_after is not None:
        # A crash under load is disproved only by serving load.
        proven = [name for name, cause in on_trial.items() if cause != "crash" or seen.served]
        blame.suspects = {name: cause for name, cause in on_trial.items() if name not in proven}
        blame.withdrawn |= {name: record.time for name in proven if name in blamed_once}
        blame.cleared = [name for name in before.cleared if name not in made]
        counts = {name: count + (name in made and seen.served) for name, count in blamed_once.items()}
        counts |= dict.fromkeys(proven, 0)
        blamed_once = {name: n for name, n in counts.items() if n < LAPSES_AFTER and name not in blame.withdrawn}
    return blame, blamed_once
