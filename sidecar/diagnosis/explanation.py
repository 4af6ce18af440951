"""The explanation of a launch. `why`, `report` and the page are rendered from this, so they cannot disagree."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.plans import Figure, Finding, Plan
from sidecar.core.readings import Reading
from sidecar.core.records import FAILURES, LaunchRecord
from sidecar.core.units import MIB, size_text
from sidecar.diagnosis.cures import find_since, was_good
from sidecar.diagnosis.ending import Ending, ending_of, with_outcome
from sidecar.diagnosis.guard import guard_changes, value_asked, value_used, with_guard_findings
from sidecar.diagnosis.shortage import is_own
from sidecar.engines.registry import engine_for
from sidecar.planner.explain import holders_text
from sidecar.state.store import unless_broken
from sidecar.survey.workspace import Workspace
from sidecar.watch.footprint import AT_FAILURE

_NOTABLE = 64 * MIB
_MOST_LAUNCHES = 500
_LISTS = ("plugins", "env", "flags", "cards")  # parts of the set-up of which only the differing items are shown
_STARTED_WITHOUT = (
    "Nothing was changed: it started while the sidecar was off, or without `sidecar exec`. `sidecar doctor` shows what "
    "is wrapped now."
)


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


class Explanation(Struct, kw_only=True):
    model: str
    changes: list[str]
    findings: list[Finding]
    evidence: list[Evidence]
    ending: Ending
    last_good: Comparison | None
    overrule: list[Overruling]
    launch: LaunchRecord


def find_launch(workspace: Workspace, name: str | None, number: int | None) -> tuple[str | None, LaunchRecord | None]:
    """The model that `name` means and its latest launch, or the launch with that number. A model's name goes first."""
    store, model = workspace.store, None
    if name is not None and number is None:
        try:
            model = workspace.recorded_model(name)
        except InputError:
            if not re.fullmatch("#?[0-9]{1,18}", name):
                raise
            number = int(name.lstrip("#"))
    if number is None:
        record = next(iter(store.launches(model, limit=1)), None)
    elif not (record := store.launch(number) if 0 < number < 2**63 else None):
        raise InputError(f"there is no launch {number} on record")
    return (record.model, with_outcome(record, store)) if record else (model, None)


def explain_launch(workspace: Workspace, record: LaunchRecord, reading: Reading | None = None) -> Explanation:
    """After a failure this makes the next plan, for which it reads the GPUs unless it is given a reading."""
    launches = unless_broken(lambda: workspace.store.launches(record.model, limit=_MOST_LAUNCHES)) or []
    earlier = [each for each in launches if each.id < record.id]
    good = next(filter(was_good, earlier), None)
    plan = record.plan
    return Explanation(
        model=record.model,
        changes=_change_texts(record, plan) if plan else [],
        findings=_findings(record),
        evidence=list(_evidence(record, plan, earlier)) if plan else [],
        ending=ending_of(record, find_since(workspace, record, launches, reading)),
        last_good=Comparison(good.id, good.time, _differences(good, record)) if good else None,
        overrule=_ways_to_overrule(record.model),
        launch=record,
    )


def _change_texts(record: LaunchRecord, plan: Plan) -> list[str]:
    changes, requested = plan.changes, plan.utilization.requested
    was = f"{requested:g}{' (the default)' * plan.utilization.is_default}" if requested else "unset"
    value = [f"value {was} -> {changes.utilization:g}"] if changes.utilization else []
    is_known = record.seen.guard or not record.command_stamp  # a script may drop the guard
    guard = [f"guard {changes.guard}"] if changes.guard != "off" and is_known else []
    return [*value, *guard_changes(record), *guard, *(f"{name}={setting}" for name, setting in changes.env.items())]


def _findings(record: LaunchRecord) -> list[Finding]:
    if not record.wrapped:
        return [Finding("not_wrapped", "info", _STARTED_WITHOUT)]
    if record.plan:
        return with_guard_findings(record, record.plan.findings)
    return [Finding("no_plan", "info", "No plan is on record for it.")]


def _evidence(record: LaunchRecord, plan: Plan, earlier: list[LaunchRecord]) -> Iterator[Evidence]:
    card = plan.limiting_card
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
        yield Evidence(when, f"Its stray CUDA contexts were seen to hold {sizes}.")
    for change, when in lessons.blame.withdrawn.items():
        yield Evidence(when, f"It started without a change with which it had failed: {change}.")
    for change in lessons.blame.suspects:
        when = next((each.time for each in earlier if each.seen.outcome in FAILURES), None)
        yield Evidence(when, f"A launch failed with this change: {change}.")

    figures = (
        ("A rank's CUDA context and NCCL", card.overhead, [each for each in alike if each.seen.gpus]),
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
    is_as_planned = not after.seen.kv_tokens and after.plan and after.plan.kv_tokens == before.seen.kv_tokens
    if before.seen.kv_tokens and not is_as_planned and (tokens := _tokens(after)):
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
        ("value asked", (value_asked(before), value_asked(after))),
        ("value used", (value_used(before), value_used(after))),
    ):
        yield Difference(part, *(f"{value:g}" if value else "" for value in values))
    yield Difference("mode", *(plan.mode if each.wrapped else "" for each, plan in ((before, was), (after, now))))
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
    """By name, since PIDs differ from one day to the next. At its failure, or else as it began."""
    held: dict[int, Counter[str]] = {}
    for gpu in record.plan.gpus if record.plan else ():
        sizes = held[gpu.index] = Counter()
        for holder in record.seen.holders.get(AT_FAILURE, {}).get(gpu.index, gpu.holders):
            if not is_own(holder, record):
                sizes[holder.model or holder.name] += holder.bytes or 0
    return held


def _tokens(record: LaunchRecord) -> str | None:
    if record.seen.kv_tokens:
        return f"{record.seen.kv_tokens:,}"
    return f"{record.plan.kv_tokens:,} (planned, not seen)" if record.plan and record.plan.kv_tokens else None
