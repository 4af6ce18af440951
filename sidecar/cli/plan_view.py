"""A plan for people. It is given a masked plan, and adds nothing that the plan does not hold."""

import shlex
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from sidecar.cli.bars import bar, legend
from sidecar.core.plans import Finding, GpuPlan, Plan
from sidecar.core.text import printable
from sidecar.core.units import GIB, MIB, size_text
from sidecar.engines.registry import engine_for
from sidecar.planner.explain import holder_text

_VERDICT_STYLES = {
    "corrected": "bold green",
    "unchanged": "bold",
    "will_not_fit": "bold red",
    "passthrough": "bold dim",
}
LEVELS = {
    "change": ("change", "green"),
    "warning": ("warning", "yellow"),
    "advice": ("advice", "cyan"),
    "info": ("note", "dim"),
}
_LABELS = {
    "outsider": "held by others",
    "stray": "stray contexts",
    "overhead": "context, NCCL",
    "model": "budget",
    "weights": "weights, activations",
    "kv": "KV cache",
    "buffers": "buffers",
    "reserve": "reserved",
    "idle": "idle",
    "free": "room",
}
_LABELS_OF_PARTS = {"overhead": "CUDA context", "weights": "weights"}


def show_plan(console: Console, plan: Plan) -> None:
    console.print(Text.assemble((printable(plan.model), "bold"), ": ", verdict_text(plan), f" {_headline(plan)}"))
    console.print(Text(printable(_engine_line(plan)), "dim"))
    for part in (_bars(plan, console.width), _sum(plan), _findings(plan)):
        if part is not None:
            console.print()
            console.print(part)
    console.print()
    for line in _commands(plan):
        console.print(line, soft_wrap=True)


def show_overview(console: Console, plans: Sequence[Plan]) -> None:
    table = Table("Model", "Verdict", "Value", "KV tokens", "Why", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for plan in plans:
        tokens = f"{plan.kv_tokens:,}" if plan.kv_tokens else ""
        why = next((each.text for each in plan.findings if each.level in ("change", "warning")), plan.reasons[0])
        table.add_row(printable(plan.model), verdict_text(plan), _values(plan), tokens, printable(why))
    console.print(table)


def verdict_text(plan: Plan) -> Text:
    return Text(plan.verdict.replace("_", " "), _VERDICT_STYLES[plan.verdict])


def _values(plan: Plan) -> str:
    requested, planned = plan.utilization.requested, plan.utilization.planned
    if planned is None:
        return ""
    return f"{planned:g}" if planned == requested else f"{f'{requested:g}' if requested else 'unset'} -> {planned:g}"


def _headline(plan: Plan) -> str:
    parts = [_values(plan), f"guard {plan.changes.guard}" if plan.changes.guard != "off" else ""]
    parts.append(f"{plan.kv_tokens:,} KV tokens" if plan.kv_tokens else "")
    return f"({', '.join(filter(None, parts))})" if any(parts) else ""


def _engine_line(plan: Plan) -> str:
    found = plan.installation
    parts = [" ".join(filter(None, (engine_for(plan.engine).title, found.version if found else None)))]
    if found and found.interpreter:
        parts.append(found.interpreter)
    return ", ".join([*parts, plan.launcher, f"mode {plan.mode}"])


def _pieces(plan: Plan, gpu: GpuPlan) -> list[tuple[str, int]]:
    fixed = min(gpu.budget, max(0, plan.non_kv.bytes - gpu.preloaded)) if plan.non_kv else 0
    budget = [("weights", fixed), ("kv", gpu.budget - fixed)] if plan.non_kv else [("model", gpu.budget)]
    if parts := gpu.parts:
        budget = [("weights", parts.weights), ("kv", parts.cache), ("buffers", parts.buffers)]
    others = [("outsider", gpu.total - gpu.free), ("stray", gpu.strays.bytes), ("overhead", gpu.overhead.bytes)]
    return [*others, *budget, ("reserve", gpu.reserve), ("idle", gpu.idle)]


def _bars(plan: Plan, width: int) -> RenderableType | None:
    if not plan.gpus:
        return None
    cells = max(20, min(48, width - 44))
    table = Table.grid(padding=(0, 1))
    for gpu in plan.gpus:
        notes = [holder_text(holder) for holder in gpu.holders if holder.bytes is None or holder.bytes >= 16 * MIB]
        if gpu.strays.bytes:
            notes.append(f"stray contexts hold {size_text(gpu.strays.bytes)}")
        if gpu.idle >= 64 * MIB:
            notes.append(f"{size_text(gpu.idle)} idle")
        drawn = bar(_pieces(plan, gpu), gpu.total, cells)
        table.add_row(f"GPU{gpu.index}", drawn, size_text(gpu.total), "\n".join(map(printable, notes)))
    for column in table.columns[:3]:
        column.no_wrap = True
    shown = {kind for gpu in plan.gpus for kind, size in _pieces(plan, gpu) if size >= 16 * MIB} | {"free"}
    whole = Table.grid()
    whole.add_row(table)
    labels = _LABELS | (_LABELS_OF_PARTS if any(gpu.parts for gpu in plan.gpus) else {})
    whole.add_row(legend([(kind, label) for kind, label in labels.items() if kind in shown]))
    return whole


def _sum(plan: Plan) -> RenderableType | None:
    gpu = next((each for each in plan.gpus if each.index == plan.limiting_gpu), None)
    if gpu is None:
        return None
    if gpu.parts:
        return _parts(plan)
    value, limit, wanted = plan.utilization.planned, plan.utilization.limit, plan.wanted_room
    rows = [
        ("", gpu.total, f"CUDA's total on GPU{gpu.index}, the tightest card", "measured"),
        ("-", gpu.total - gpu.free, "held by others", "measured"),
        ("-", gpu.strays.bytes, "the engine's stray contexts", gpu.strays.source),
        ("-", gpu.overhead.bytes, "its own context and NCCL", gpu.overhead.source),
        ("=", gpu.available, "free when the engine looks", f"passes its check up to {limit:g}" if limit else ""),
        ("-", gpu.reserve, "reserved for others", ""),
        (
            "-",
            gpu.room - gpu.reserve,
            "room",
            f"load needs {size_text(wanted.bytes)}, {wanted.source}" if wanted else "",
        ),
        ("=", gpu.budget, "budget", f"at {value:g}" if value else "the engine's own choice"),
    ]
    if gpu.room < 0:
        rows[5:] = [("-", gpu.budget, "budget", f"at {value:g}" if value else ""), ("=", gpu.room, "short", "")]
    elif plan.non_kv:
        rows.append(("-", plan.non_kv.bytes, "weights and activations", plan.non_kv.source))
        if gpu.preloaded:
            rows.append(("+", gpu.preloaded, "weights that are preloaded", "part of what others hold"))
        cache = gpu.budget - plan.non_kv.bytes + gpu.preloaded
        tokens = f"{plan.kv_tokens:,} tokens" if plan.kv_tokens else ""
        context = f"the context is {plan.context:,}" if plan.context else ""
        rows.append(("=", cache, "KV cache", "; ".join(filter(None, (tokens, context)))))
    table = Table.grid(padding=(0, 1))
    table.add_column()
    table.add_column(justify="right", no_wrap=True)
    for sign, size, label, source in rows:
        if size or sign != "-":
            style = "bold" if sign == "=" else ""
            table.add_row(sign, Text(f"{size / GIB:.2f} GiB", style), Text(label, style), Text(source, "dim"))
    return table


def _parts(plan: Plan) -> RenderableType:
    """The sum for an engine with no fraction, whose cards each get another part of the model."""
    cards = [(gpu, gpu.parts) for gpu in plan.gpus if gpu.parts]
    need = next(iter(plan.needs))
    tokens = f"{plan.kv_tokens:,} tokens" if plan.kv_tokens else ""
    rows = [
        ("", [gpu.total for gpu, _ in cards], "CUDA's total", "measured"),
        ("-", [gpu.total - gpu.free for gpu, _ in cards], "held by others", "measured"),
        ("-", [gpu.overhead.bytes for gpu, _ in cards], "its CUDA context", "estimated"),
        ("-", [parts.weights for _, parts in cards], "weights", "from its files"),
        ("-", [parts.cache for _, parts in cards], "KV cache", tokens),
        ("-", [parts.buffers for _, parts in cards], "buffers and the rest", need.source),
        ("-", [gpu.reserve for gpu, _ in cards], "reserved for others", ""),
        ("=", [gpu.room - gpu.reserve for gpu, _ in cards], "room", "at most" if need.lower_bound else ""),
    ]
    table = Table.grid(padding=(0, 1))
    table.add_column()
    for _ in cards:
        table.add_column(justify="right", no_wrap=True)
    table.add_row("", *(f"GPU{gpu.index}" for gpu, _ in cards), "GiB")
    for sign, sizes, label, source in rows:
        if any(sizes) or sign != "-":
            style = "bold" if sign == "=" else ""
            figures = (Text(f"{size / GIB:.2f}", style) for size in sizes)
            table.add_row(sign, *figures, Text(label, style), Text(source, "dim"))
    return table


def _findings(plan: Plan) -> RenderableType:
    findings = list(plan.findings)
    if (
        plan.verdict == "unchanged"
        and not any(gpu.parts for gpu in plan.gpus)
        and all(each.level == "info" for each in findings)
    ):
        findings.append(Finding("nothing_to_gain", "info", "There is nothing to gain here."))
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(Text(*LEVELS[finding.level]), printable(finding.text))
    return table


def _commands(plan: Plan) -> Iterator[Text]:
    if plan.argv == plan.original_argv:
        yield Text.assemble(("command ", "dim"), printable(shlex.join(plan.argv)))
    else:
        yield Text.assemble(("old ", "dim"), _marked(plan.original_argv, plan.argv, "red"))
        yield Text.assemble(("new ", "dim"), _marked(plan.argv, plan.original_argv, "bold green"))
    for name, value in plan.env.items():
        yield Text.assemble(("env ", "dim"), (printable(f"{name}={value}"), "green"))


def _marked(words: list[str], other: list[str], style: str) -> Text:
    return Text(" ").join(Text(printable(shlex.quote(word)), "" if word in other else style) for word in words)
