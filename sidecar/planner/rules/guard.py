"""When the guard is loaded, and what it is asked to do. Only its own log line shows later that it was done."""

from sidecar.core.guard import Rescue
from sidecar.core.launches import Changes, GuardLevel
from sidecar.core.plans import Finding, Plan
from sidecar.core.readings import CLEAN_BELOW
from sidecar.core.units import size_text
from sidecar.engines.registry import GUARDED_ENGINE, engine_for
from sidecar.planner.advice import GUARD_DOES
from sidecar.planner.blame import held_back, weigh_blame
from sidecar.planner.draft import Draft
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.strays import RELEASED_ROLES, StrayRecord, stray_record
from sidecar.state.learning import GUARD


def add_guard(draft: Draft) -> None:
    launch, level = draft.inputs.launch, _wanted_level(draft.inputs, draft.strays)
    if level == "off" or not draft.engine.has_guard:
        return
    if level == "full" and (reason := draft.engine.release_obstacle(launch)):
        draft.note("no_release", "info", f"The guard releases nothing here: {reason}.")
        level = "pin"
    obstacle = draft.inputs.guard_obstacle
    if not launch.takes_guard:
        obstacle = "it cannot be delivered to this command"
    elif level == "pin":
        obstacle = draft.engine.pin_obstacle(launch) or obstacle
    if obstacle:
        matters = launch.args.ranks > 1 or level == "full"
        draft.note("no_guard", "warning" if matters else "info", f"The guard is not used: {obstacle}.")
    elif not draft.omits(GUARD):
        draft.guard = level
        draft.resize()


def _wanted_level(inputs: PlanInputs, strays: StrayRecord) -> GuardLevel:
    setting, installation = inputs.settings.guard or "auto", inputs.launch.installation
    if setting != "auto":
        return setting
    if any(role in RELEASED_ROLES for role in strays.roles):
        return "full"
    return "pin" if "worker" in strays.roles or (installation and installation.plugins) else "off"


def add_rescue(draft: Draft) -> None:
    """A command whose value can be rewritten gets the guard for this alone only if it is still expected to fail."""
    inputs, launch, sizing = draft.inputs, draft.inputs.launch, draft.sizing
    if not launch.takes_guard or inputs.settings.guard == "off":
        return
    if inputs.assumes_value:
        text = f"The script's own value is not known until a launch has been watched; {draft.requested:g} is assumed."
        draft.note("value_assumed", "info", text)
    value = draft.value if launch.takes_value else draft.requested
    is_wanted = launch.guard_only and (value < draft.requested or _may_be_crowded(inputs, draft.strays))
    least = _least_budget(draft)
    may_be_saved = not sizing.passes(value) and least < min(card.total for card in sizing.cards)
    if not (is_wanted or draft.guard != "off" or may_be_saved):
        return
    if inputs.guard_obstacle:
        draft.findings = [finding for finding in draft.findings if finding.code != "no_guard"]
        draft.note("no_guard", "warning", f"The guard is not used: {inputs.guard_obstacle}.")
    elif GUARD not in draft.omitted and not draft.omits(GUARD):
        # Where the plan gave up room to hold the context, so must a rescue.
        is_squeezed = draft.squeezed and sizing.passes(value)
        growth = max((each.bytes for each in inputs.sharing.growth), default=0)
        room = sizing.room(sizing.tightest(value), value) if is_squeezed else draft.wanted.bytes + growth
        draft.rescue = Rescue(max(0, room) + _reserve(inputs), least)
        draft.findings += _about_the_rescue(inputs, draft.rescue, is_loaded=draft.guard != "off")


def _least_budget(draft: Draft) -> int:
    """On the most hopeful figures. A start that cannot succeed should not first fill a card that others use."""
    if not draft.kv or draft.args.kv_cache_bytes or draft.inputs.rests_on_hints:
        return 0
    return draft.kv.non_kv_low + (0 if draft.args.auto_length else draft.kv.context_bytes or 0)


def guard_unplanned(plan: Plan, inputs: PlanInputs) -> None:
    """For a launch of which too little is known for a plan. The guard needs none of it, and reports what it finds."""
    if not inputs.launch.takes_guard or inputs.settings.guard == "off" or plan.mode == "observe":
        return
    strays, blame = stray_record(inputs), weigh_blame(inputs)
    level = _wanted_level(inputs, strays)
    if level == "off" and not _may_be_crowded(inputs, strays):
        return
    plan.lessons.blame = blame
    if inputs.guard_obstacle:
        plan.findings.append(Finding("no_guard", "warning", f"The guard is not used: {inputs.guard_obstacle}."))
    elif finding := held_back(blame, GUARD, inputs.model):
        plan.omitted.append(GUARD)
        plan.findings.append(finding)
    else:
        rescue = Rescue(engine_for(GUARDED_ENGINE).estimated_room + _reserve(inputs))
        plan.changes = Changes(guard=level, rescue=rescue)
        if level != "off":
            plan.verdict = "corrected"
            plan.findings.append(Finding("guard", "change", GUARD_DOES[level]))
        plan.findings += _about_the_rescue(inputs, rescue, is_loaded=level != "off")


def _may_be_crowded(inputs: PlanInputs, strays: StrayRecord) -> bool:
    """Without any of these signs, a script's environment and a Compose service stay exactly as they are."""
    cards = inputs.snapshot.gpus if inputs.launch.gpus is None else inputs.gpus
    is_held = any(card.total - card.free >= CLEAN_BELOW for card in cards if not (card.error or card.mig))
    # A refusal can be over between two samples, and then leaves no strays on record.
    was_refused = not inputs.launch.report and any(
        record.seen.cause == "refused" and not plan.changes.loads_guard for record, plan in inputs.alike()[:1]
    )
    return is_held or was_refused or bool(strays.most or inputs.sharing.companions)


def _reserve(inputs: PlanInputs) -> int:
    gpus = inputs.launch.gpus
    return max((size for gpu, size in inputs.settings.reserve.items() if gpus is None or gpu in gpus), default=0)


def _about_the_rescue(inputs: PlanInputs, rescue: Rescue, *, is_loaded: bool) -> list[Finding]:
    launch, title = inputs.launch, engine_for(GUARDED_ENGINE).title
    subject = title if inputs.engine.has_guard else f"this is {title} and it"
    text = (
        f"{'Adds its rescue' if is_loaded else 'Adds the guard (rescue)'}: if {subject} would refuse to start, "
        f"the guard lowers the value to what is free then, less {size_text(rescue.room)}."
    )
    doubts = [Finding("guard_doubt", "warning", launch.guard_doubt)] if launch.guard_doubt else []
    return [Finding("rescue", "change", text), *doubts]
