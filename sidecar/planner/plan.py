"""The planner: a pure function from its inputs to a plan. `rules` has the policy, and `survey` rewrites the command."""

from msgspec import structs

from sidecar.core.launches import Changes
from sidecar.core.plans import Figure, Finding, Learned, Plan, Utilization
from sidecar.core.text import sentence
from sidecar.engines.base import NO_VALUE
from sidecar.planner import advice
from sidecar.planner.demand import plan_demand, watched_needs
from sidecar.planner.draft import Draft, untouched_card
from sidecar.planner.explain import OTHERS_COST, about_the_companions, explain_value
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.kv import KvModel
from sidecar.planner.rules import RULES
from sidecar.planner.rules.guard import guard_unplanned
from sidecar.planner.rules.sharing import beyond_its_share, needs_of


def make_plan(inputs: PlanInputs) -> Plan:
    launch = inputs.engine.as_watched(inputs.launch, inputs.known.launches)
    inputs = structs.replace(inputs, launch=launch)
    plan = Plan(
        model=inputs.model,
        verdict="passthrough",
        mode=inputs.settings.mode or "fit",
        engine=launch.engine,
        launcher=launch.launcher,
        regime=inputs.engine.regime(launch),
        installation=launch.installation,
        utilization=Utilization(requested=launch.args.utilization, planned=launch.args.utilization),
        gpus=[untouched_card(gpu) for gpu in (inputs.gpus if launch.gpus is not None else inputs.snapshot.gpus)],
    )
    if obstacle := _obstacle(inputs):
        guard_unplanned(plan, inputs)
        outcome = "The command stays as written" if plan.changes.loads_guard else "Passed through unchanged"
        plan.findings.insert(0, Finding("passthrough", "info", f"{outcome}: {sentence(obstacle)}"))
        plan.needs = watched_needs(inputs)
    elif launch.demand:
        plan_demand(plan, inputs, launch.demand)
    else:
        draft = _drafted(inputs)
        _write_decision(plan, draft)
        _write_figures(plan, draft)
        plan.needs = needs_of(draft) or watched_needs(inputs)
    plan.shares = inputs.sharing.shares
    plan.findings += about_the_companions(inputs)
    if launch.remedy:
        plan.findings.append(Finding("remedy", "advice", launch.remedy))
    plan.findings += [*advice.about_the_host(inputs), *(Finding("note", "info", note) for note in launch.notes)]
    plan.reasons = [finding.text for finding in plan.findings]
    return plan


def apply_rules(inputs: PlanInputs) -> Draft | None:
    """The decision without its text. None for a launch that has no value to decide."""
    return None if _obstacle(inputs) or inputs.launch.demand else _drafted(inputs)


def _drafted(inputs: PlanInputs) -> Draft:
    draft = Draft(inputs, _requested(inputs) or 1.0)
    for rule in RULES:
        rule(draft)
    return draft


def _obstacle(inputs: PlanInputs) -> str | None:
    """Why any plan would be a guess."""
    launch, snapshot = inputs.launch, inputs.snapshot
    if not inputs.engine.value_flag and not launch.demand:
        return launch.obstacle or NO_VALUE
    if snapshot.error or not snapshot.gpus:
        return f"the GPUs cannot be read ({snapshot.error})" if snapshot.error else "this host has no NVIDIA GPU"
    if broken := next((gpu for gpu in inputs.gpus if gpu.error or gpu.mig), None):
        return f"GPU{broken.index} " + (f"cannot be read ({broken.error})" if broken.error else "is split by MIG")
    cards = max(len(launch.gpus or ()), launch.args.ranks)
    if launch.args.problem or launch.args.multi_host or not launch.gpus or len(inputs.gpus) < cards:
        return launch.obstacle or launch.args.problem or "its GPUs are not known"
    if not launch.demand and _requested(inputs) is None:
        return launch.obstacle or "the value that the script uses is not known until a launch has been watched"
    return None


def _requested(inputs: PlanInputs) -> float | None:
    launch = inputs.launch
    if launch.args.utilization is not None:
        return launch.args.utilization
    if launch.launcher == "script" and not launch.report:  # it may have a default of its own, far below the engine's
        untouched = (record.seen.own_value for record, plan in inputs.alike() if plan.changes.utilization is None)
        inherited = (plan.utilization.requested for _, plan in inputs.alike())
        watched = next(filter(None, (*untouched, *inherited)), None)
        if watched or not (launch.guard_only and launch.takes_value):  # a cap is safe whatever the value is
            return watched
    return inputs.engine.default_value(launch, min(gpu.total for gpu in inputs.snapshot.gpus if not gpu.error)) or 1.0


def _write_decision(plan: Plan, draft: Draft) -> None:
    """The findings, the changes and the verdict."""
    inputs, sizing, strays = draft.inputs, draft.sizing, draft.strays
    plan.returned = advice.returned_by_guard(sizing.cards, strays) if draft.guard != "off" else 0
    explained = list(explain_value(draft))
    is_short = draft.why not in ("fine", "raised") or any(finding.code == OTHERS_COST for finding in explained)
    findings = [
        *explained,
        *beyond_its_share(draft),
        *advice.about_the_guard(draft, plan.returned),
        *draft.findings,
        *advice.about_the_launch(inputs, sizing),
        *(advice.ways_back(inputs, sizing, draft.value) if is_short and draft.why != "shared" else ()),
    ]
    plan.findings = list(draft.withheld)
    for finding in findings:
        is_applied = draft.applies_value if finding.code == draft.why else draft.applies_env
        is_untrue = finding.level == "change" and not is_applied
        plan.findings.append(Finding(finding.code, "warning", f"Not applied: {finding.text}") if is_untrue else finding)
    if draft.applies_env:  # even where no value works: the guard may well be the cure
        plan.changes = Changes(env=draft.env, guard=draft.guard, rescue=draft.rescue)
    if draft.applies_value and draft.value != draft.requested:
        if inputs.launch.guard_only:
            plan.changes.cap = draft.value
        else:
            plan.changes.utilization = draft.value
    plan.omitted = draft.omitted
    if draft.why == "no_value" or _is_unbalanced(plan):
        plan.verdict = "will_not_fit"
    elif plan.changes != Changes(rescue=plan.changes.rescue):  # a rescue corrects nothing until it acts
        plan.verdict = "corrected"
    elif inputs.launch.takes_value:
        plan.verdict = "unchanged"


def _is_unbalanced(plan: Plan) -> bool:
    """The engine will abort because its cards differ too much in free memory."""
    return plan.has_finding("unbalanced")


def _write_figures(plan: Plan, draft: Draft) -> None:
    """The figures of the launch as it will run, so without the changes that are withheld."""
    if not draft.applies_env:
        draft.guard, draft.saved, plan.returned = "off", 0, 0
        draft.resize()
    sizing, args, probe = draft.sizing, draft.args, draft.inputs.probe
    value = plan.changes.value or draft.requested
    is_unset = sizing.sizes_itself and args.utilization is None
    plan.utilization = Utilization(
        requested=None if is_unset else draft.requested,
        is_default=args.utilization is None and draft.inputs.launch.launcher != "script",
        planned=plan.changes.value if is_unset else value,
        limit=sizing.limit() if sizing.checks_at_start else None,
    )
    plan.gpus, plan.limiting_gpu, plan.wanted_room = sizing.at(value), sizing.tightest(value).index, draft.wanted
    plan.probed = probe.time if probe and probe.ranks else None
    plan.lessons = Learned(
        least_room=draft.headroom.least,
        ran_out=draft.headroom.ran_out,
        growth=draft.headroom.growth,
        strays=draft.strays.most,
        stray_roles=draft.strays.roles,
        late_strays=draft.strays.late,
        blame=draft.blame,
    )
    if draft.kv:
        _write_cache(plan, draft, draft.kv, value)


def _write_cache(plan: Plan, draft: Draft, kv: KvModel, value: float) -> None:
    sizing, args = draft.sizing, draft.args
    plan.weights, plan.non_kv, plan.context = kv.weights, Figure(kv.non_kv, kv.source), kv.context or None
    plan.from_files = kv.from_files
    least, most = draft.spendable_range(value)
    caches = [least - kv.non_kv_high, sizing.spendable(value) - kv.non_kv, most - kv.non_kv_low]
    plan.kv_tokens_requested = kv.tokens(sizing.spendable(draft.requested))
    if args.kv_cache_bytes:
        caches, plan.kv_tokens_requested = [args.kv_cache_bytes] * 3, kv.tokens_in(args.kv_cache_bytes)
        for card in plan.gpus:
            card.budget = kv.non_kv - card.preloaded + args.kv_cache_bytes
            card.unspent, card.room = 0, card.available - card.budget
    would_be_lowered = draft.why == "no_value" and draft.inputs.launch.takes_value and plan.mode != "observe"
    plan.max_context = draft.max_context(draft.value_without_context if would_be_lowered else value)
    if _is_unbalanced(plan):
        plan.max_context = 0
        return
    if not kv.per_token or not (args.kv_cache_bytes or sizing.passes(value)):
        return
    low, tokens, high = (kv.tokens_in(cache) or 0 for cache in caches)
    plan.kv_tokens, plan.kv_tokens_range = tokens, (low, high)
    if args.auto_length:
        plan.context = min(tokens, kv.longest or tokens)
    if length := plan.context or kv.longest:
        plan.full_requests = tokens * 100 // length / 100
