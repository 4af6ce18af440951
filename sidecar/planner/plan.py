"""The planner: a pure function from a situation to a plan. The command itself is rewritten elsewhere."""

from msgspec import structs

from sidecar.core.launches import Changes
from sidecar.core.plans import Figure, Finding, GpuPlan, Learned, Plan, Utilization
from sidecar.core.readings import HeldGpu
from sidecar.engines import sglang
from sidecar.engines.vllm.rules import default_utilization, effective_regime
from sidecar.planner import advice
from sidecar.planner.blame import RAISE, held_back, weigh_blame
from sidecar.planner.explain import explain_value
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.kv import kv_model
from sidecar.planner.overhead import overhead_on
from sidecar.planner.overrides import Overrides, add_tuned_setting, choose_overrides
from sidecar.planner.room import RoomEvidence, room_evidence
from sidecar.planner.sizing import Rule, Sizing
from sidecar.planner.strays import StrayRecord, stray_record, strays_left
from sidecar.planner.value import Choice, SizingInputs, choose_value


def make_plan(inputs: PlanInputs) -> Plan:
    launch = inputs.launch
    plan = Plan(
        model=inputs.model,
        verdict="passthrough",
        mode=inputs.settings.mode or "fit",
        engine=launch.engine,
        launcher=launch.launcher,
        regime=effective_regime(launch) if launch.engine == "vllm" else None,
        installation=launch.installation,
        utilization=Utilization(requested=launch.args.utilization, planned=launch.args.utilization),
        gpus=[_card(gpu) for gpu in (inputs.gpus if launch.gpus is not None else inputs.snapshot.gpus)],
    )
    if hindrance := _hindrance(inputs):
        plan.findings = [Finding("passthrough", "info", f"Passed through unchanged: {_sentence(hindrance)}")]
    else:
        _fill_in(plan, inputs)
    if launch.remedy:
        plan.findings.append(Finding("remedy", "advice", launch.remedy))
    plan.findings += [*advice.about_the_host(inputs), *(Finding("note", "info", note) for note in launch.notes)]
    plan.reasons = [finding.text for finding in plan.findings]
    return plan


def _card(gpu: HeldGpu) -> GpuPlan:
    """Before the engine has taken anything."""
    return GpuPlan(
        index=gpu.index, name=gpu.name, total=gpu.total, free=gpu.free, holders=gpu.holders, available=gpu.free
    )


def _sentence(text: str) -> str:
    return text if text.endswith(".") else f"{text}."


def _hindrance(inputs: PlanInputs) -> str | None:
    """Why any plan would be a guess."""
    launch, snapshot = inputs.launch, inputs.snapshot
    if launch.engine not in ("vllm", "sglang"):
        return launch.obstacle or "only vLLM and SGLang take a memory fraction"
    if snapshot.error or not snapshot.gpus:
        return f"the GPUs cannot be read ({snapshot.error})" if snapshot.error else "this host has no NVIDIA GPU"
    if broken := next((gpu for gpu in inputs.gpus if gpu.error or gpu.mig), None):
        return f"GPU{broken.index} " + (f"cannot be read ({broken.error})" if broken.error else "is split by MIG")
    if launch.args.problem or launch.args.multi_host or not launch.gpus or len(inputs.gpus) < len(launch.gpus):
        return launch.obstacle or launch.args.problem or "its GPUs are not known"
    if _requested(inputs) is None:
        return launch.obstacle or "the value that the script uses is not known until a launch has been watched"
    return None


def _requested(inputs: PlanInputs) -> float | None:
    launch = inputs.launch
    if launch.args.utilization is not None:
        return launch.args.utilization
    if launch.launcher == "script":  # it may have a default of its own, far below the engine's
        untouched = (record.seen for record, plan in inputs.alike() if plan.changes.utilization is None)
        inherited = (plan.utilization.requested for _, plan in inputs.alike())
        return next(filter(None, (*(seen.utilization for seen in untouched), *inherited)), None)
    if launch.engine == "sglang":
        return sglang.default_fraction(launch.args, min(gpu.total for gpu in inputs.gpus))
    return default_utilization(launch) or 1.0


def _rule(inputs: PlanInputs) -> Rule:
    if inputs.launch.engine == "sglang":
        return "of_free"
    regime = effective_regime(inputs.launch)
    return "inclusive" if regime == "A" else "self_sizing" if regime == "D" else "checked"


def _fill_in(plan: Plan, inputs: PlanInputs) -> None:
    launch = inputs.launch
    blame, strays = weigh_blame(inputs), stray_record(inputs)
    overheads = {gpu.index: overhead_on(gpu, inputs) for gpu in inputs.gpus}
    room = room_evidence(inputs, {index: figure.bytes for index, figure in overheads.items()})
    overrides = choose_overrides(inputs, strays, blame)
    no_raise = held_back(blame, RAISE, inputs.model) or _risk_of_raising(inputs, room)
    question = SizingInputs(
        inputs=inputs,
        sizing=_sizing(inputs, overheads, strays, overrides),
        requested=_requested(inputs) or 1.0,
        room=room,
        kv=kv_model(inputs),
        highest=plan.mode == "max" and not no_raise,
    )
    choice = choose_value(question)
    if inputs.beside and not no_raise and (choice.squeezed or choice.why not in ("raised", "neighbours", "fine")):
        no_raise = _not_raised("no value is known to hold it and leave room for the models that may run beside it")
    if no_raise and plan.mode == "max":  # it is then planned as in `fit`
        overrides.omitted.append(RAISE)
        overrides.findings.append(no_raise)
        inputs = structs.replace(inputs, beside={})
        sizing = _sizing(inputs, overheads, strays, overrides)
        question = structs.replace(question, inputs=inputs, sizing=sizing, highest=False)
        choice = choose_value(question)
    if is_short := choice.why not in ("fine", "raised"):
        add_tuned_setting(overrides, inputs, blame)
    if overrides.saved:
        question.sizing = _sizing(inputs, overheads, strays, overrides)
        choice = choose_value(question)
    if launch.engine == "vllm" and plan.regime is None:
        overrides.findings.append(Finding("version_unknown", "info", "vLLM's version was not found; 0.33 is assumed."))

    plan.returned = advice.returned_by_guard(question.sizing.cards, strays) if overrides.guard != "off" else 0
    plan.findings = [
        *explain_value(question, choice),
        *advice.about_the_guard(inputs, overrides.guard, strays, plan.returned),
        *overrides.findings,
        *advice.about_the_launch(inputs, question.sizing),
        *(advice.ways_back(inputs, question.sizing, choice.value) if is_short else ()),
    ]
    plan.omitted = overrides.omitted
    plan.probed = inputs.probe.time if inputs.probe and inputs.probe.ranks else None
    plan.lessons = Learned(
        least_room=room.least,
        ran_out=room.ran_out,
        growth=room.growth,
        strays=strays.most,
        stray_roles=strays.roles,
        late_strays=strays.late,
        blame=blame,
    )
    _decide(plan, question, choice, overrides)
    if plan.changes.guard != overrides.guard or plan.changes.env != overrides.env:
        question.sizing, plan.returned = _sizing(inputs, overheads, strays, Overrides()), 0
    _fill_in_figures(plan, question)


def _risk_of_raising(inputs: PlanInputs, room: RoomEvidence) -> Finding | None:
    if any(gpu.unified for gpu in inputs.gpus):
        cause = "the host itself needs the same memory"
    elif inputs.launch.engine == "sglang" and room.growth is None:
        cause = "what SGLang needs beyond its fraction is not known until it has been watched under load"
    elif inputs.beside is None:
        cause = "a model that may run beside it has no known size until it has been watched"
    else:
        return None
    return _not_raised(cause)


def _not_raised(cause: str) -> Finding:
    return Finding("not_raised", "info", f"The value is not raised: {cause}.")


def _sizing(inputs: PlanInputs, overheads: dict[int, Figure], strays: StrayRecord, overrides: Overrides) -> Sizing:
    installation = inputs.launch.installation
    left = strays_left(strays, overrides.guard, has_plugins=bool(installation and installation.plugins))
    cards = []
    for gpu in inputs.gpus:
        overhead = Figure(max(0, overheads[gpu.index].bytes - overrides.saved), overheads[gpu.index].source)
        stray = left.get(gpu.index, Figure(0, "learned" if strays.latest else "estimated"))
        kept = (inputs.settings.reserve, strays.late, inputs.beside or {})
        reserve = sum(table.get(gpu.index, 0) for table in kept)
        available = gpu.free - overhead.bytes - stray.bytes
        cards.append(structs.replace(_card(gpu), overhead=overhead, strays=stray, reserve=reserve, available=available))
    return Sizing(_rule(inputs), cards)


def _decide(plan: Plan, question: SizingInputs, choice: Choice, overrides: Overrides) -> None:
    """Sets the verdict and the changes, and never claims one that cannot arrive."""
    launch = question.inputs.launch
    value = choice.value if choice.value != question.requested else None
    if not launch.takes_value:
        obstacle = _sentence(launch.obstacle or "the value cannot be set from outside")
        plan.findings = [
            Finding("passthrough", "warning" if value else "info", f"The value stays as written: {obstacle}"),
            *(_not_applied(finding) if finding.code == choice.why else finding for finding in plan.findings),
        ]
        value = None
    if plan.mode != "observe":  # even where no value works: the guard may well be the cure
        plan.changes = Changes(utilization=value, env=overrides.env, guard=overrides.guard)
    else:
        plan.findings = [_not_applied(finding) for finding in plan.findings]
        plan.findings.insert(0, Finding("observing", "info", "The mode is `observe`, so nothing is changed."))
    if choice.why == "no_value" or any(finding.code == "unbalanced" for finding in plan.findings):
        plan.verdict = "will_not_fit"
    elif plan.changes != Changes():
        plan.verdict = "corrected"
    elif launch.takes_value:
        plan.verdict = "unchanged"


def _not_applied(finding: Finding) -> Finding:
    if finding.level != "change":
        return finding
    return structs.replace(finding, level="warning", text=f"Not applied: {finding.text}")


def _fill_in_figures(plan: Plan, question: SizingInputs) -> None:
    sizing, kv, args = question.sizing, question.kv, question.inputs.launch.args
    value = plan.changes.utilization or question.requested
    is_unset = sizing.rule == "self_sizing" and args.utilization is None
    plan.utilization = Utilization(
        requested=None if is_unset else question.requested,
        planned=plan.changes.utilization if is_unset else value,
        limit=sizing.limit() if sizing.rule == "checked" else None,
    )
    plan.gpus = sizing.at(value)
    plan.limiting_gpu = sizing.tightest(value).index
    plan.wanted_room = question.room.wanted(closely=question.highest)
    if not kv:
        return
    plan.weights, plan.non_kv, plan.context = kv.weights, Figure(kv.non_kv, kv.source), kv.context or None
    plan.kv_tokens = kv.tokens(sizing.spendable(value)) if sizing.passes(value) else None
    plan.kv_tokens_requested = kv.tokens(sizing.spendable(question.requested))
    if args.kv_cache_bytes:
        plan.kv_tokens = plan.kv_tokens_requested = kv.tokens_in(args.kv_cache_bytes)
        for card in plan.gpus:
            card.budget = kv.non_kv + args.kv_cache_bytes
            card.room = card.available - card.budget
    if args.auto_length and plan.kv_tokens is not None:
        plan.context = min(plan.kv_tokens, kv.longest or plan.kv_tokens)
