"""All that `sidecar why` says of a launch. The text is rendered from this, so it cannot disagree with the JSON."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec import Struct

from sidecar.cli.why.differences import Difference, differences
from sidecar.cli.why.ending import Ending, ending_of
from sidecar.core.plans import Figure, Finding, Plan
from sidecar.core.records import LaunchRecord
from sidecar.core.units import size_text
from sidecar.planner.explain import holders_text
from sidecar.watch.outcome import FAILURES

_STARTED_WITHOUT = "It was started without the wrapper, so nothing was changed. `sidecar doctor` shows what is wrapped."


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
        last_good=Comparison(good.id, good.time, differences(good, record)) if good else None,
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
    for label, figure, teachers in figures:
        if figure and figure.bytes:
            when = teachers[0].time if teachers and figure.source == "learned" else None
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
