"""What would give a model more context. Each candidate is planned like any launch, and kept only if it helps."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from msgspec import structs

from sidecar.core.launches import ModelSize
from sidecar.core.plans import Finding, Option, Plan
from sidecar.core.readings import WORTH_MOVING, HeldGpu, Holder
from sidecar.engines.registry import engine_for
from sidecar.planner.advice import in_the_way
from sidecar.survey.dry_run import DryRun
from sidecar.survey.inputs import ResolvedCommand
from sidecar.survey.what_if import changed, entry_with_flags, new_command

_GAIN_WHEN_SHORT = 1.01  # the least by which an option must multiply the context or the cache
_GAIN_WHEN_FITTING = 1.1
_MOST_HOLDERS = 3
_MOST_LAYER_MOVES = 8
_SHORT_LENGTH = 256
_SHORT_OF_CONTEXT = ("context_doubtful", "context_shortened", "kept_for_context", "may_not_fit", "spill", "fitted")
_CROWDED = "companions_short"  # it and the models that are to run beside it do not fit together


def full_plan(dry_run: DryRun, model: str | None, words: Sequence[str] = ()) -> Plan:
    """The plan with its options: of the entry, of the entry with those flags, or with no model of that command."""
    if model is None:
        resolved, findings = new_command(dry_run, list(words))
    else:
        resolved, findings = entry_with_flags(dry_run, model, list(words)) if words else (dry_run.resolve(model), [])
    plan = dry_run.plan_command(resolved)
    plan.options = _find_options(dry_run, resolved, plan)
    if plan.options and _is_crowded(plan):
        text = "Each option lets them run together, so its figures are for this model's share alone."
        findings.append(Finding("options_share", "info", text))
    plan.findings += findings
    plan.reasons += [finding.text for finding in findings]
    return plan


def _find_options(dry_run: DryRun, resolved: ResolvedCommand, plan: Plan) -> list[Option]:
    """Best first. Empty where the context fits and no memory goes unused, or where the model's size is not known."""
    if plan.max_context is None and plan.kv_tokens is None and plan.verdict != "will_not_fit":
        return []
    size, is_short = resolved.launch.size, not _holds_context(plan)
    if size and size.pooling and not is_short:
        return []
    search = _Search(dry_run, resolved, plan, _GAIN_WHEN_SHORT if is_short else _GAIN_WHEN_FITTING)
    options = search.helpful([*search.higher_value(), *search.other_cards(), *search.partition(), *search.freed()])
    # These cost speed, quality or other cards, so they are for a model that lacks context.
    if is_short or (options and size and (plan.max_context or 0) < (size.own_length or 0)):
        options += search.helpful([*search.savings(), *search.other_tp(), *search.one_more_card()])
    return sorted(options, key=_merit, reverse=True)


def _holds_context(plan: Plan) -> bool:
    is_short = plan.has_finding(*_SHORT_OF_CONTEXT)
    return plan.verdict != "will_not_fit" and not is_short and not _is_crowded(plan)


def _is_crowded(plan: Plan) -> bool:
    return plan.has_finding(_CROWDED)


def _merit(result: Option | Plan) -> tuple[int, int]:
    return result.max_context or 0, result.kv_tokens or 0


def _option(
    change: str, plan: Plan, flags: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> Iterator[Option]:
    """Nothing where a companion would have no room, since the plan then counts that memory as this model's."""
    if not _is_crowded(plan):
        yield Option(
            change=change,
            kv_tokens=plan.kv_tokens,
            max_context=plan.max_context,
            fits=_holds_context(plan),
            flags=list(flags),
            env=dict(env or {}),
        )


class _Search:
    def __init__(self, dry_run: DryRun, base: ResolvedCommand, plan: Plan, least_gain: float) -> None:
        self._dry_run, self._base, self._plan, self._least_gain = dry_run, base, plan, least_gain
        self._launch, self._engine = base.launch, engine_for(base.launch.engine)

    def helpful(self, options: list[Option]) -> list[Option]:
        context, tokens = (self._least_gain * figure for figure in _merit(self._plan))
        did_fit = _holds_context(self._plan)
        return [
            option
            for option in options
            if option.fits > did_fit
            or (option.fits == did_fit and (option.max_context or 0) > context)
            or (option.fits and (option.kv_tokens or 0) > tokens)
        ]

    def higher_value(self) -> Iterator[Option]:
        """The value that `max` mode would choose, which leaves room for load and for the models beside it."""
        flag, settings, plan = self._engine.value_flag, self._base.settings, self._plan
        if not flag or self._launch.args.kv_cache_bytes or not (current := plan.utilization.planned):
            return
        at_most = structs.replace(self._base, settings=structs.replace(settings, mode="max"))
        raised = self._dry_run.trial(at_most)
        # Where no value holds the context, `max` gives up. A higher one still holds a longer part of it.
        short = [self._engine.length_flag or "", str(_SHORT_LENGTH)]
        if raised.verdict == "will_not_fit" and (shorter := changed(self._dry_run, at_most, short)):
            raised = self._dry_run.trial(shorter)
        if (value := raised.utilization.planned or 0) > max(current, plan.utilization.requested or 0):
            yield from self._try_value(value)
        elif not self._engine.budget_covers_activations and not _holds_context(plan):
            yield from self._least_value_that_fits(current)

    def _least_value_that_fits(self, current: float) -> Iterator[Option]:
        """What such an engine needs beyond its budget is unsure, so it is offered no more than the context takes."""
        card = next(gpu for gpu in self._plan.gpus if gpu.index == self._plan.limiting_gpu)
        room = card.reserve + (self._plan.wanted_room.bytes if self._plan.wanted_room else 0)
        highest = 100 * (card.available - room) // max(card.available, 1)
        tried = (each for step in range(int(100 * current) + 1, highest + 1) for each in self._try_value(step / 100))
        yield from islice((option for option in tried if option.fits), 1)

    def _try_value(self, value: float) -> Iterator[Option]:
        settings = self._base.settings
        if settings.value_env:
            return self._try(env={settings.value_env: f"{value:g}"})
        return self._try([settings.value_flag or self._engine.value_flag or "", f"{value:g}"])

    def savings(self) -> Iterator[Option]:
        cards = [gpu for gpu in self._dry_run.snapshot.gpus if gpu.index in (self._launch.gpus or ())]
        for flags in self._engine.savings(self._launch, cards):
            yield from self._try(flags)

    def other_cards(self) -> Iterator[Option]:
        ours = self._launch.gpus or []
        if (cards := self._best_cards(len(ours))) and {gpu.index for gpu in cards} != set(ours):
            yield from self._try_on(cards, [])

    def other_tp(self) -> Iterator[Option]:
        size, args = self._launch.size, self._launch.args
        for tp in size.tp_sizes if size and self._engine.tp_flag else ():
            if tp != (args.tp or 1) and (cards := self._best_cards(args.ranks // (args.tp or 1) * tp)):
                yield from self._try_on(cards, [self._engine.tp_flag or "", str(tp)])

    def one_more_card(self) -> Iterator[Option]:
        """For an engine that spreads a model over all the cards that it can see."""
        if self._launch.demand and (cards := self._best_cards(len(self._launch.gpus or ()) + 1)):
            yield from self._try_on(cards, [])

    def partition(self) -> Iterator[Option]:
        """From layers in proportion to each stage's memory, it moves one layer at a time while that helps."""
        size, variable, tp = self._launch.size, self._engine.layer_partition_variable, self._launch.args.tp or 1
        if not size or not size.stages or not variable or len(self._plan.gpus) != tp * len(size.stages):
            return

        def tried(layers: list[int]) -> Iterator[tuple[Option, list[int]]]:
            return ((option, layers) for option in self._try(env={variable: ",".join(map(str, layers))}))

        usable = [min(gpu.budget, gpu.available) for gpu in self._plan.gpus]
        budgets = [min(usable[at : at + tp]) for at in range(0, len(usable), tp)]
        if not (best := next(tried(_proportional_layers(size.stages, budgets)), None)):
            return
        for _ in range(_MOST_LAYER_MOVES):
            near = [each for layers in _one_move_from(best[1]) for each in tried(layers)]
            if (better := max([best, *near], key=lambda each: _merit(each[0]))) is best:
                break
            best = better
        yield best[0]

    def freed(self) -> Iterator[Option]:
        """All processes of a model go together, and so do those of the desktop."""
        groups: dict[str, list[tuple[int, Holder]]] = {}
        for gpu in self._plan.gpus:
            for holder in in_the_way(gpu):
                if holder.pid and holder.bytes:
                    groups.setdefault(_freeing_text(holder), []).append((gpu.index, holder))
        sizes = {text: sum(holder.bytes or 0 for _, holder in held) for text, held in groups.items()}
        for text in sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_HOLDERS]:
            if sizes[text] >= WORTH_MOVING:
                where = ", ".join(dict.fromkeys(f"GPU{gpu}" for gpu, _ in groups[text]))
                is_gone: Callable[[Holder], bool] = [holder for _, holder in groups[text]].__contains__
                yield from _option(f"free {where} of {text}", self._dry_run.trial(self._base, is_gone))

    def _try(self, flags: Sequence[str] = (), env: Mapping[str, str] | None = None) -> Iterator[Option]:
        resolved = changed(self._dry_run, self._base, flags, env)
        if resolved and not resolved.launch.args.problem:
            yield from _option(self._text(flags, env or {}), self._dry_run.trial(resolved), flags, env)

    def _try_on(self, cards: list[HeldGpu], flags: list[str]) -> Iterator[Option]:
        launch, indexes = self._launch, sorted(gpu.index for gpu in cards)
        if self._base.settings.gpus or launch.args.device_ids:  # the cards are chosen in a way that is not known
            return
        as_written = changed(self._dry_run, self._base, flags) if flags else None
        if as_written and sorted(as_written.launch.gpus or ()) == indexes:
            yield from _option(self._text(flags, {}), self._dry_run.trial(as_written), flags)
            return
        env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, indexes))}
        if len({gpu.name for gpu in self._dry_run.snapshot.gpus}) > 1:
            env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **env}
        env = {name: value for name, value in env.items() if launch.env.get(name) != value}
        if launch.container and "CUDA_VISIBLE_DEVICES" not in launch.env:
            moved = structs.replace(self._base, settings=structs.replace(self._base.settings, gpus=indexes))
            if resolved := changed(self._dry_run, moved, flags):
                text = " and ".join(filter(None, (self._container_cards_text(indexes), shlex.join(flags))))
                yield from _option(text, self._dry_run.trial(resolved), flags)
        elif (resolved := changed(self._dry_run, self._base, flags, env)) and resolved.launch.gpus == indexes:
            yield from _option(self._text(flags, env), self._dry_run.trial(resolved), flags, env)

    def _best_cards(self, count: int) -> list[HeldGpu]:
        """Those with the most free, and its own among equals. Empty if there are too few."""
        reserve, ours = self._base.settings.reserve, self._launch.gpus or ()
        usable = [gpu for gpu in self._dry_run.cards_for(self._base.model).gpus if not (gpu.error or gpu.mig)]
        usable.sort(key=lambda gpu: reserve.get(gpu.index, 0) - gpu.free - WORTH_MOVING * (gpu.index in ours))
        return usable[:count] if count <= len(usable) else []

    def _text(self, flags: Sequence[str], env: Mapping[str, str]) -> str:
        """A container's variables are flags of its client. The others go in the entry's `env`."""
        prefix = "-e " if self._launch.container else ""
        return " ".join([*(f"{prefix}{name}={value}" for name, value in env.items()), *map(shlex.quote, flags)])

    def _container_cards_text(self, indexes: list[int]) -> str:
        launch = self._launch
        if launch.launcher == "compose":
            return f"device_ids: {[str(index) for index in indexes]}"
        if launch.container and "--gpus" not in launch.container.gpu_options:
            if any(option.startswith("NVIDIA_VISIBLE_DEVICES=") for option in launch.container.gpu_options):
                return f"-e NVIDIA_VISIBLE_DEVICES={','.join(map(str, indexes))}"
            if "--device" in launch.container.gpu_options:
                return " ".join(f"--device nvidia.com/gpu={index}" for index in indexes)
        return f"--gpus '\"device={','.join(map(str, indexes))}\"'"


def _freeing_text(holder: Holder) -> str:
    if holder.kind == "desktop":
        return "the desktop"
    if holder.model:
        return f"the orphans of {holder.model}" if holder.kind == "orphan" else f"the model {holder.model}"
    return f"{holder.name} (pid {holder.pid})"


def _proportional_layers(stages: list[ModelSize], budgets: list[int]) -> list[int]:
    """A stage's cache for one layer is largest where its layers follow its budget, less what is not in a layer."""
    per_layer = min(stage.weights / max(stage.layers, 1) for stage in stages)
    spaces = [budget - stage.non_kv + per_layer * stage.layers for stage, budget in zip(stages, budgets, strict=True)]
    layers = [1] * len(stages)
    for _ in range(sum(stage.layers for stage in stages) - len(stages)):
        layers[max(range(len(stages)), key=lambda at: spaces[at] / (layers[at] + 1))] += 1
    return layers


def _one_move_from(layers: list[int]) -> Iterator[list[int]]:
    """Only between neighbouring stages, which keeps the number of plans small."""
    for at in range(len(layers) - 1):
        for step in (1, -1):
            moved = [*layers[:at], layers[at] + step, layers[at + 1] - step, *layers[at + 2 :]]
            if min(moved) > 0:
                yield moved
