"""All that `sidecar why` says of a launch. The text is rendered from this, so it cannot disagree with the JSON."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from sidecar.core.plans import Figure, Finding, Plan
from sidecar.core.records import FAILURES, LaunchRecord
from sidecar.core.units import MIB, size_text
from sidecar.diagnosis.ending import Ending, ending_of
from sidecar.engines.registry import engine_for
from sidecar.planner.explain import holders_text

_NOTABLE = 64 * MIB
_LISTS = ("plugins", "env", "flags", "cards")  # parts of the set-up of which only the differing items are shown
_STARTED_WITHOUT = "It was started without the wrapper, so nothing was changed. `sidecar doctor` shows what is wrapped."


class Difference(Struct):
    """An empty side means that it was not there."""

    part: str
    before: str
    after: str


class Evidence(Struct):
    time: float | None  # None for an estimate, and where the record has no date
    text: str


class Comparison(Struct):
    launch: int
    time: float
    differences: list[Difference]


class Overruling(Struct):
    how: str
    effect: str


class Account(Struct, kw_only=True):
    model: str
    changes: list[str]
    findings: list[Finding]
    evidence: list[Evidence]
    ending: Ending
    last_good: Comparison | None
    overrule: list[Overruling]
    launch: LaunchRecord


def account_of(record: LaunchRecord, launches: Sequence[LaunchRecord]) -> Account:
    """`launches` are the model's, newest first."""
    earlier = [each for each in launches if each.id < record.id]
    good = next((each for each in earlier if _was_good(each)), None)
    plan = record.plan
    return Account(
        model=record.model,
        changes=change_texts(plan) if plan else [],
        findings=findings_of(record),
        evidence=list(_evidence(record, plan, earlier)) if plan else [],
        ending=ending_of(record),
        last_good=Comparison(good.id, good.time, _differences(good, record)) if good else None,
        overrule=_ways_to_overrule(record.model),
        launch=record,
    )


def _was_good(record: LaunchRecord) -> bool:
    return record.seen.ready_after is not None and record.seen.outcome not in FAILURES


def change_texts(plan: Plan) -> list[str]:
    changes, requested = plan.changes, plan.utilization.requested
    was = f"{requested:g}" if requested else "unset"
    value = [f"memory fraction {was} -> {changes.utilization:g}"] if changes.utilization else []
    guard = [f"guard {changes.guard}"] if changes.guard != "off" else []
    return [*value, *guard, *(f"{name}={setting}" for name, setting in changes.env.items())]


def findings_of(record: LaunchRecord) -> list[Finding]:
    if record.plan:
        return record.plan.findings
    if not record.wrapped:
        return [Finding("not_wrapped", "info", _STARTED_WITHOUT)]
    return [Finding("no_plan", "info", "No plan is on record for it.")]


def _evidence(record: LaunchRecord, plan: Plan, earlier: list[LaunchRecord]) -> Iterator[Evidence]:
    card = next((gpu for gpu in plan.gpus if gpu.index == plan.limiting_gpu), None)
    if card is None:
        return
    free = f"GPU{card.index}, the tightest card, had {size_text(card.free)} free of {size_text(card.total)}."
    yield Evidence(record.time, f"{free} {holders_text(card)}" if card.holders else free)

    alike = [each for each in earlier if each.setup == record.setup]
    lessons = plan.lessons
    if lessons.ran_out:
        text = f"It ran out of memory, so it gets at least {size_text(lessons.least_room)} of room."
        yield Evidence(lessons.ran_out, text)
    if lessons.strays:
        sizes = ", ".join(f"{size_text(size)} on GPU{gpu}" for gpu, size in lessons.strays.items())
        when = next((each.time for each in alike + earlier if each.seen.strays), None)
        yield Evidence(when, f"Its stray contexts were seen to hold {sizes}.")
    for change, when in lessons.blame.withdrawn.items():
        yield Evidence(when, f"It started without a change with which it had failed: {change}.")
    for change in lessons.blame.suspects:
        when = next((each.time for each in earlier if each.seen.outcome in FAILURES), None)
        yield Evidence(when, f"A launch failed with this change: {change}.")

    figures = (
        ("A rank's context and NCCL", card.overhead, [each for each in alike if each.seen.gpus]),
        ("The room that load needs", plan.wanted_room, [each for each in alike if each.seen.served]),
        ("Weights and activations", plan.non_kv, [each for each in alike if each.seen.kv_bytes is not None]),
    )
    for label, figure, watched in figures:
        if figure and figure.bytes:
            when = watched[0].time if watched and figure.source == "learned" else None
            when = plan.probed if figure.source == "measured" else when
            yield Evidence(when, f"{label}: {_figure_text(figure)}.")


def _figure_text(figure: Figure) -> str:
    sources = {"measured": "measured by the probe", "learned": "learned from watched launches"}
    return f"{size_text(figure.bytes)}, {sources.get(figure.source, figure.source)}"


def _ways_to_overrule(model: str) -> list[Overruling]:
    word = f"-- {shlex.quote(model)}" if model.startswith("-") else shlex.quote(model)
    return [
        Overruling("mode: observe", "in the settings, at the top or under this model: report, and change nothing"),
        Overruling("guard: off", "likewise: never load the guard into vLLM"),
        Overruling(f"sidecar forget {word}", "drop what was learned about this model"),
        Overruling("sidecar off", "run every launch as written, until `sidecar on`"),
    ]


def _differences(before: LaunchRecord, after: LaunchRecord) -> list[Difference]:
    """A part that one of the records lacks is unknown, and so no difference."""
    found = [*_in_setup(before, after), *_in_plan(before, after), *_in_holders(before, after)]
    if before.seen.kv_tokens and (tokens := _tokens(after)):
        found.append(Difference("KV tokens", f"{before.seen.kv_tokens:,}", tokens))
    return [each for each in found if each.before != each.after]


def _in_setup(before: LaunchRecord, after: LaunchRecord) -> Iterator[Difference]:
    for part, was in before.setup.items():
        now = after.setup.get(part, was)
        yield _between(part, _items(was), _items(now)) if part in _LISTS else Difference(part, was, now)
    if not (before.setup and after.setup) or before.setup.get("flags") == after.setup.get("flags"):
        yield _between("command", *(_command_items(record) for record in (before, after)))


def _command_items(record: LaunchRecord) -> list[str]:
    """Without the fraction, if the plans' values show that."""
    flag = engine_for(record.engine).value_flag if record.plan else None
    return [item for item in _with_values(record.argv) if not (flag and item.replace("_", "-").startswith(flag))]


def _between(part: str, before: list[str], after: list[str]) -> Difference:
    gone, new = Counter(before) - Counter(after), Counter(after) - Counter(before)
    return Difference(part, " ".join(gone.elements()), " ".join(new.elements()))


def _items(text: str) -> list[str]:
    """Splits at spaces, but not inside a JSON value."""
    words: list[str] = []
    depth = 0
    for word in text.split():
        words.append(f"{words.pop()} {word}" if depth > 0 else word)
        depth = max(0, depth + sum(map(word.count, "{[")) - sum(map(word.count, "}]")))
    return _with_values(words)


def _with_values(words: list[str]) -> list[str]:
    """A flag and the word after it are one item."""
    items: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        is_value = previous.startswith("-") and "=" not in previous and not word.startswith("-")
        items.append(f"{items.pop()} {word}" if is_value else word)
    return items


def _in_plan(before: LaunchRecord, after: LaunchRecord) -> Iterator[Difference]:
    if not (before.plan and after.plan):
        return
    was, now = before.plan, after.plan
    for part, values in (
        ("value asked", (was.utilization.requested, now.utilization.requested)),
        ("value used", (was.utilization.planned, now.utilization.planned)),
    ):
        yield Difference(part, *(f"{value:g}" if value else "" for value in values))
    yield Difference("mode", was.mode, now.mode)
    yield Difference("guard", was.changes.guard, now.changes.guard)
    overrides = ([f"{name}={value}" for name, value in plan.changes.env.items()] for plan in (was, now))
    yield _between("env overrides", *overrides)


def _in_holders(before: LaunchRecord, after: LaunchRecord) -> Iterator[Difference]:
    was, now = _holders(before), _holders(after)
    for gpu in sorted(was.keys() & now.keys()):
        names = [name for name in was[gpu] | now[gpu] if abs(was[gpu][name] - now[gpu][name]) >= _NOTABLE]
        sides = (
            ", ".join(f"{name} {size_text(held[name])}" for name in names if held[name])
            for held in (was[gpu], now[gpu])
        )
        yield Difference(f"holders on GPU{gpu}", *sides)


def _holders(record: LaunchRecord) -> dict[int, Counter[str]]:
    """By name, since PIDs differ from one day to the next."""
    held: dict[int, Counter[str]] = {}
    for gpu in record.plan.gpus if record.plan else ():
        sizes = held[gpu.index] = Counter()
        for holder in gpu.holders:
            sizes[holder.model or holder.name] += holder.bytes or 0
    return held


def _tokens(record: LaunchRecord) -> str | None:
    if record.seen.kv_tokens:
        return f"{record.seen.kv_tokens:,}"
    return f"{record.plan.kv_tokens:,} (planned, not seen)" if record.plan and record.plan.kv_tokens else None
