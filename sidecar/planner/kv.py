"""From a budget to KV tokens, and whether the context fits in them."""

import math

from msgspec import Struct, structs

from sidecar.core.launches import CacheLayout, ModelSize
from sidecar.core.plans import Figure, FileEstimate, Plan, Source
from sidecar.core.records import LaunchRecord, Seen
from sidecar.core.units import GIB, MIB
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.overhead import nccl_after_the_snapshot, overhead_on
from sidecar.state.learning import by_gpu, followed_its_plan

BLOCK_TOKENS = 16
_LOGGED_DOUBT = 16 * MIB  # logs round to 0.01 GiB, and the cache to whole blocks
_STALE_DOUBT = GIB
_OTHER_KERNELS_DOUBT = 400 * MIB  # another cache type or batch may bring another attention backend and its workspace
_STAGES_DOUBT = 256 * MIB  # the files say how pipeline stages compare, and the log only how the worst one fared
_BUDGET_DOUBT = 512 * MIB  # of a budget that rests on an estimated overhead
_RECENT = 5


class KvModel(Struct, kw_only=True):
    """Sizes are for one rank; with pipeline parallelism, for one of the stage that limits the cache."""

    source: Source
    weights: Figure | None
    non_kv: int
    non_kv_low: int
    non_kv_high: int
    per_token: float | None  # with a request's fixed share spread over its length
    context: int | None  # the length to hold
    context_bytes: int | None  # None: not known
    size: ModelSize | None = None  # what the files say
    logged: CacheLayout | None = None  # what the error of a start with too little cache says
    stages: dict[int, tuple[float, float]] = {}  # for `Sizing.stages`
    from_files: FileEstimate | None = None
    is_compiled: bool = False  # it has started with these very flags

    @property
    def longest(self) -> int | None:
        """The model's own length."""
        return self.size.own_length if self.size else None

    def tokens(self, budget: int) -> int | None:
        return self.tokens_in(budget - self.non_kv)

    def tokens_in(self, cache: int) -> int | None:
        """The full requests that the cache holds, times their length. Short of one, the length that it does hold."""
        if not self.per_token:
            return None
        tokens = int(max(0, cache) / self.per_token)
        if self.size and tokens < (length := self.context or self.longest or 0):
            tokens = self._length_in(cache, length, starting=False)
        return tokens // BLOCK_TOKENS * BLOCK_TOKENS

    def max_context(self, budget: int) -> int | None:
        """The longest length at which the engine is sure to start; 0 if there is none."""
        cache, size = budget - self.non_kv_high, self.size
        if size is None:
            return self.max_context_in(cache)
        if self.is_compiled and size.first_compile:  # another length is compiled anew
            cache -= min(max(size.non_kv + size.first_compile - self.non_kv, 0), size.first_compile)
        holds_it = self.context_bytes is not None and budget - self.non_kv_high >= self.context_bytes
        up_to_context = self.context if holds_it else self.max_context_in(cache)
        return max(up_to_context or 0, self.max_context_in(cache - size.longer_steps) or 0)

    def max_context_in(self, cache: int) -> int | None:
        # Without the files, only a length that was written or seen is known to be one that the model allows.
        limit = max(self.longest or 0, self.context or 0)
        if not limit or not (self.size or self.per_token):
            return None
        length = self._length_in(cache, limit, starting=True)
        return length if length == limit else max(length // BLOCK_TOKENS - 1, 0) * BLOCK_TOKENS  # one block is unused

    def _length_in(self, cache: int, limit: int, *, starting: bool) -> int:
        """The files say how a request's cost grows with its length, and a watched launch what it comes to."""
        layout = self.size.cache if self.size else CacheLayout(per_token=math.ceil(self.per_token or 0))
        if self.logged:
            limit = self.logged.longest_in(cache, limit)
        length = self.context or self.longest
        if self.size and length and self.per_token and layout.request_bytes(length):
            cache = int(cache * layout.request_bytes(length) / (self.per_token * length))
        return (layout if starting else structs.replace(layout, least=0)).longest_in(cache, limit)


def kv_model(inputs: PlanInputs) -> KvModel | None:
    estimated = _from_files(inputs)
    if learned := _from_launches(inputs.alike(), inputs, estimated):
        return learned
    if (disturbed := _from_launches(inputs.alike(), inputs, estimated, disturbed=True)) and (
        not estimated or disturbed.non_kv_high - disturbed.non_kv_low < estimated.non_kv_high - estimated.non_kv_low
    ):
        return disturbed
    if estimated:
        return _under_other_flags(inputs, estimated) or estimated
    if not (stale := _from_launches(inputs.alike(("model", "cards")), inputs, None)):
        return estimated
    low, high = stale.non_kv - _STALE_DOUBT, stale.non_kv + _STALE_DOUBT
    needed = int(stale.context * stale.per_token) if stale.context and stale.per_token else None
    return structs.replace(stale, source="estimated", non_kv_low=low, non_kv_high=high, context_bytes=needed)


def _context(inputs: PlanInputs, own_length: int | None) -> int | None:
    """The explicit length, what `auto` last gave, or the model's own. 0 where there is none to hold."""
    args = inputs.launch.args
    if not inputs.engine.must_hold_context:
        return 0
    logged = next((record.seen.context for record, _ in inputs.alike() if record.seen.context), None)
    return (logged or 0) if args.auto_length else args.max_model_len or logged or own_length


def _from_files(inputs: PlanInputs) -> KvModel | None:
    if not (size := inputs.launch.size):
        return None
    context = _context(inputs, size.own_length)
    length = context or size.own_length or BLOCK_TOKENS
    size, stages = _limiting_stage(inputs, size, length)
    # What lies outside the budget does not count, but the doubt about it is kept.
    covers_all = inputs.engine.budget_covers_activations
    shift = nccl_after_the_snapshot(inputs.gpus[0], inputs) if covers_all else size.weights - size.non_kv
    return KvModel(
        source="estimated",
        weights=Figure(size.weights),
        non_kv=size.non_kv + shift,
        non_kv_low=size.non_kv_low + min(shift, 0),
        non_kv_high=size.non_kv_high + shift,
        per_token=size.cache.request_bytes(length) / length or None,
        context=context,
        context_bytes=context and size.cache.needed_for(context),
        size=size,
        stages=stages,
        from_files=FileEstimate(size.non_kv + shift, size.cache.request_bytes(length) / length),
    )


def _limiting_stage(
    inputs: PlanInputs, size: ModelSize, length: int
) -> tuple[ModelSize, dict[int, tuple[float, float]]]:
    """The pipeline stage that needs the largest part of its card, and how the others' budgets compare with its own."""
    if not size.stages:
        return size, {}
    tp = inputs.launch.args.tp or 1
    placed = [(gpu, size.stages[rank // tp % len(size.stages)]) for rank, gpu in enumerate(inputs.gpus)]
    _, limiting = max(placed, key=lambda pair: (pair[1].non_kv_high + pair[1].cache.needed_for(length)) / pair[0].total)
    stages = {}
    for gpu, stage in placed:
        factor = (limiting.cache.needed_for(length) or 1) / (stage.cache.needed_for(length) or 1)
        stages[gpu.index] = (limiting.non_kv - factor * stage.non_kv, factor)
    return limiting, stages


class _Start(Struct):
    """A start whose KV cache is known, on the rank that had least."""

    seen: Seen
    budget: int
    cache: int


def _from_launches(
    launches: list[tuple[LaunchRecord, Plan]], inputs: PlanInputs, estimated: KvModel | None, *, disturbed: bool = False
) -> KvModel | None:
    """From the starts during which others' memory held still; or from the `disturbed` ones, with that much doubt."""
    stages = estimated.stages if estimated else {}
    usable = [
        (record.seen, _with_true_budgets(record, plan, inputs, stages))
        for record, plan in launches
        if followed_its_plan(record, plan)
        and record.seen.disturbed == disturbed
        and (record.seen.moved or not disturbed)
    ]
    per_token = estimated.per_token if estimated else None
    logged = [start for seen, plan in usable if not stages and (start := _logged_start(seen, plan))]
    per_token = next((start.cache / start.seen.kv_tokens for start in logged if start.seen.kv_tokens), per_token)
    found = (_start(seen, plan, per_token, stages) for seen, plan in usable)
    starts = [start for start in found if start]
    if not starts or inputs.launch.args.kv_cache_bytes:
        return None
    costs = sorted(start.budget - start.cache for start in starts[:_RECENT])
    non_kv = costs[len(costs) // 2]
    if starts[0].seen.cause == "kv_too_small":
        non_kv = max(non_kv, starts[0].budget - starts[0].cache)

    context = _context(inputs, estimated.longest if estimated else None)
    needed = None if context is None or not per_token else int(context * per_token)
    if said := next((seen.context_bytes for seen, _ in usable if seen.context_bytes), None):
        needed = said
        per_token = per_token or (said / context if context else None)
    doubt = _STAGES_DOUBT if stages else _STALE_DOUBT if (inputs.launch.args.pp or 1) > 1 else _LOGGED_DOUBT
    if disturbed:
        doubt += max(size for start in starts for size in start.seen.moved.values())
    else:  # a budget that has held this context is enough, whatever the sums say
        held = (each for each in starts if each.seen.ready_after is not None and each.seen.context in (None, context))
        enough = [max(0, start.budget - non_kv - doubt) for start in held]
        needed = min([*enough, *([] if needed is None else [needed])], default=None)
    weights = next((Figure(start.seen.weights, "learned") for start in starts if start.seen.weights), None)
    return KvModel(
        source="estimated" if disturbed else "learned",
        weights=weights or (estimated.weights if estimated else None),
        non_kv=non_kv,
        non_kv_low=max(0, non_kv - doubt),
        non_kv_high=non_kv + doubt,
        per_token=per_token,
        context=context,
        context_bytes=needed,
        size=estimated.size if estimated else None,
        stages=stages,
        from_files=estimated.from_files if estimated else None,
        is_compiled=not disturbed,
        logged=next(filter(None, (_logged_layout(start, context) for start in starts)), None),
    )


def _logged_layout(start: _Start, context: int | None) -> CacheLayout | None:
    """The error gives what two lengths take. A line through both shows the fixed state of a request."""
    fitting, needed = start.seen.fitting_context, start.seen.context_bytes
    if not (fitting and needed and context) or fitting >= context or start.cache >= needed:
        return None
    per_token = math.ceil((needed - start.cache) / (context - fitting))
    state = start.cache - per_token * fitting
    return CacheLayout(per_token=per_token, state=state) if state > _LOGGED_DOUBT else None


def _with_true_budgets(
    record: LaunchRecord, plan: Plan, inputs: PlanInputs, stages: dict[int, tuple[float, float]]
) -> Plan:
    """A budget that follows the free memory is worked out anew, since the plan may not have known of the strays.

    Today's overhead is used, so that an error in it cancels. Preloaded weights count as part of the budget.
    """
    engine, launch, cards = inputs.engine, inputs.launch, plan.gpus
    sizing = engine.sizing(launch, [])
    if record.setup == inputs.setup and not (sizing.checks_at_start and plan.regime == engine.regime(launch)):
        strays = by_gpu(record.seen.early_strays)
        taken = {gpu.index: overhead_on(gpu, inputs).bytes + strays.get(gpu.index, 0) for gpu in inputs.gpus}
        sizing.cards = [structs.replace(card, available=card.free - taken.get(card.index, 0)) for card in cards]
        sizing.stages = stages
        value = record.seen.utilization or plan.utilization.planned or engine.default_value(launch, cards[0].total)
        cards = sizing.at(value or 1.0)
    return structs.replace(plan, gpus=[structs.replace(card, budget=card.budget + card.preloaded) for card in cards])


def _under_other_flags(inputs: PlanInputs, estimated: KvModel) -> KvModel | None:
    """Corrects the estimate by its error at the last start that differed only in flags whose effect is known."""
    size, engine = estimated.size, inputs.engine
    if not size or not estimated.per_token or estimated.stages or inputs.launch.args.kv_cache_bytes:
        return None
    other_length = inputs.alike_but_for([(engine.length_flag or "").lstrip("-")])
    for record, plan in (*other_length, *inputs.alike_but_for(engine.sized_flags)) if engine.sized_flags else ():
        seen, old = record.seen, plan.from_files
        if not (old and old.per_token) or seen.disturbed or not followed_its_plan(record, plan):
            continue
        if is_near := (record, plan) in other_length:  # the length leaves the engine's own margin as it was
            record = structs.replace(record, setup=inputs.setup)
        elif plan.utilization.limit is None and seen.strays:  # its budget followed the free memory, and is not known
            continue
        if not (start := _start(seen, _with_true_budgets(record, plan, inputs, {}), old.per_token, {})):
            continue
        error, moved = start.budget - start.cache - old.non_kv, abs(estimated.non_kv - old.non_kv)
        # A start that had too little cache gives no tokens, but says what its context needs.
        cache, tokens = (start.cache, seen.kv_tokens) if seen.kv_tokens else (seen.context_bytes, plan.context)
        factor = cache / tokens / old.per_token if cache and tokens else 1
        has_same_cache = is_near or estimated.per_token == old.per_token
        logged = _logged_layout(start, plan.context) if has_same_cache else None
        needed = estimated.context_bytes and int(estimated.context_bytes * factor)
        # The part that the flags move is still an estimate, and the old error may have been in it.
        doubt = (_LOGGED_DOUBT if is_near else _OTHER_KERNELS_DOUBT) + moved // 2 + min(abs(error), moved)
        non_kv = estimated.non_kv + error
        compiling = min(max(size.non_kv + size.first_compile - non_kv, 0), size.first_compile)
        return structs.replace(
            estimated,
            source="learned" if is_near else "estimated",
            weights=Figure(seen.weights, "learned") if seen.weights and is_near else estimated.weights,
            non_kv=non_kv,
            non_kv_low=non_kv - doubt - (size.first_compile - compiling),
            non_kv_high=non_kv + doubt + compiling,
            per_token=estimated.per_token * factor,
            context_bytes=needed and max(needed, logged.needed_for(estimated.context or 0) if logged else 0),
            logged=logged,
        )
    return None


def _start(seen: Seen, plan: Plan, per_token: float | None, stages: dict[int, tuple[float, float]]) -> _Start | None:
    """None where the figures are missing or impossible."""
    if not (stages and seen.kv_tokens) and (start := _logged_start(seen, plan)):
        return None if stages and seen.kv_of_first_rank else start
    if not (seen.kv_tokens and per_token):
        return None
    budgets = (offset + factor * gpu.budget for gpu in plan.gpus for offset, factor in [stages.get(gpu.index, (0, 1))])
    start = _Start(seen, int(min(budgets)), int(seen.kv_tokens * per_token))
    return start if _is_possible(start, plan, has_stages=bool(stages)) else None


def _logged_start(seen: Seen, plan: Plan) -> _Start | None:
    """Current vLLM logs the cache of rank 0 alone. A rank with a smaller budget has that much less."""
    if seen.kv_bytes is None:
        return None
    least = min(gpu.budget for gpu in plan.gpus)
    of_first = _Start(seen, least, seen.kv_bytes - (plan.gpus[0].budget - least))
    readings = [of_first] if seen.kv_of_first_rank else [_Start(seen, least, seen.kv_bytes), of_first]
    return next((start for start in readings if _is_possible(start, plan, has_stages=False)), None)


def _is_possible(start: _Start, plan: Plan, *, has_stages: bool) -> bool:
    """What lies outside the cache holds the weights at least, and a cache with tokens in it has a size."""
    weights = 0 if has_stages else start.seen.weights or 0  # the log gives the fullest stage's
    is_exact = plan.utilization.limit is not None
    least = max(1, weights - (_LOGGED_DOUBT if is_exact else _BUDGET_DOUBT))
    return start.budget - start.cache >= least and (start.cache > 0 or not start.seen.kv_tokens)


def too_small_budget(inputs: PlanInputs) -> int:
    """The largest budget that a lowering was seen to end in too little KV with."""
    budgets = [
        min(gpu.budget for gpu in plan.gpus)
        for record, plan in inputs.alike()
        if record.seen.cause == "kv_too_small" and not record.seen.disturbed and plan.changes.value is not None
    ]
    return max(budgets, default=0)
