"""A plan for people. It is given a masked plan, and adds nothing that the plan does not hold."""

import re
import shlex
import textwrap
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from sidecar.cli.bars import bar, legend
from sidecar.core.plans import Finding, GpuPlan, Plan
from sidecar.core.readings import SMALLEST_IDLE
from sidecar.core.text import capitalised, listed, printable, sentence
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
# Codes of findings, by where the overview shows them.
_OF_THE_HOST = ("off", "not_wrapped", "models_unseen", "unified", "holders_unknown")
_IN_FULL = ("observing", "beyond_share", "running", "running_strays", "running_idle")
_FOR_ONE_PLAN = ("freed_first", "slow_start", "running_unwatched", "running_differs", "cost")
_SAID_BY_OPTIONS = ("better_gpus", "free_the_card", "one_card", "raise_it")
_SHOWN_IN_COLUMNS = re.compile(
    r"^(Not applied: )?((Lowers|Raises) (\S+|the value) to \S+: |Passed through unchanged: )?"
)
_NARROWEST_REASON = 36
_LABELS = {
    "outsider": "held by others",
    "stray": "strays",
    "overhead": "CUDA context, NCCL",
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
    for part in (_bars(plan, console.width), _sum(plan), _context(plan), _findings(plan), _options(plan)):
        if part is not None:
            console.print()
            console.print(part)
    console.print()
    for line in _commands(plan):
        console.print(line, soft_wrap=True)


def show_overview(console: Console, plans: Sequence[Plan]) -> None:
    """One short reason for each model. What holds for the host, or for every model, is said once below."""
    shared = set(plans[0].findings).intersection(*(plan.findings for plan in plans))
    of_all = (*_OF_THE_HOST, "observing") if all(plan.mode == "observe" for plan in plans) else _OF_THE_HOST
    common = {each: None for plan in plans for each in plan.findings if each in shared or each.code in of_all}
    rows = [
        [
            Text(printable(plan.model)),
            verdict_text(plan),
            Text(_values(plan)),
            Text(f"{plan.kv_tokens:,}" if plan.kv_tokens else ""),
            Text(f"{plan.max_context:,}" if plan.max_context else ""),
            Text(printable(_short_reason(plan, common))),
        ]
        for plan in plans
    ]
    _print_rows(console, ["Model", "Verdict", "Value", "KV tokens", "Max context", "Why"], rows)
    notes = [each for each in common if each.code not in _FOR_ONE_PLAN]
    for plan in plans:
        own = (each for each in plan.findings if each.code in _IN_FULL and each not in common)
        notes += [Finding(each.code, each.level, f"{plan.model}: {each.text}") for each in own]
    if slow := [plan.model for plan in plans if plan.has_finding("slow_start")]:
        text = f"A start may outlast llama-swap's `healthCheckTimeout`: {listed(slow, 8)}."
        notes.append(Finding("slow_start", "advice", text))
    if notes:
        console.print()
        console.print(_findings_table(notes))
    console.print("\n`sidecar plan MODEL` shows one model's memory, card by card, and what would help.", style="dim")


def _print_rows(console: Console, headings: list[str], rows: list[list[Text]]) -> None:
    """Only the last column wraps. It goes under its row where the others leave it too little width."""
    lines = [[Text(heading, "bold") for heading in headings], *rows]
    widths = [max(line[at].cell_len for line in lines) + 2 for at in range(len(headings) - 1)]
    indent = sum(widths) if console.width - sum(widths) >= _NARROWEST_REASON else 2
    whole = []
    for *cells, last in lines:
        start = Text.assemble(
            *(cell + " " * (width - cell.cell_len) for cell, width in zip(cells, widths, strict=True))
        )
        wrapped = [
            " " * indent + line
            for line in textwrap.wrap(last.plain, max(console.width - indent, 20), break_on_hyphens=False)
        ]
        if indent == sum(widths) and wrapped:
            start.append(wrapped.pop(0).lstrip(), last.style)
        elif cells[0] is lines[0][0]:
            wrapped = []
        whole += [start, *map(Text, wrapped)]
    console.print(Text("\n").join(whole), soft_wrap=True)


def _short_reason(plan: Plan, common: Collection[Finding]) -> str:
    """The first sentence of the finding that matters most, without what the other columns show."""
    findings = [each for each in plan.findings if each.code not in _IN_FULL]
    telling = [each for each in findings if each.level in ("change", "warning") or each is findings[0]]
    rank = {"will_not_fit": 0, "refused": 1, "change": 2, "warning": 3}
    best = min(
        (each for each in telling if each not in common),
        key=lambda each: rank.get(each.code, rank.get(each.level, 4)),
        default=None,
    )
    if not best or best.code in _FOR_ONE_PLAN:
        return ""
    if best.code == "guard" and best.level == "change":
        against = ", against stray CUDA contexts."
        return "Adds the guard" + (f", which gives back {size_text(plan.returned)}." if plan.returned else against)
    if best.code == "rescue" and best.level == "change":
        return "Adds the guard, which rescues a start that would be refused."
    first, *rest = re.split(r"(?<=\.) (?=[A-Z0-9`])", _SHOWN_IN_COLUMNS.sub("", best.text))
    if best.code == "will_not_fit" and first.endswith("will not fit."):  # the verdict says so much
        first = rest[0]
    first = first.removeprefix("It will not fit: ")
    if best.text.startswith("Not applied: ") and not _is_refused(plan):
        return f"Not applied: {first}"
    return first if best.text.startswith(first) else capitalised(first)


def verdict_text(plan: Plan) -> Text:
    if _is_refused(plan):
        return Text("will be refused", _VERDICT_STYLES["will_not_fit"])
    return Text(plan.verdict.replace("_", " "), _VERDICT_STYLES[plan.verdict])


def _is_refused(plan: Plan) -> bool:
    """A lower value would pass the engine's start check, but it is not applied."""
    is_uncorrected = any(each.code == "refused" and each.level == "warning" for each in plan.findings)
    return is_uncorrected and plan.verdict != "will_not_fit" and plan.changes.rescue is None


def _values(plan: Plan) -> str:
    requested, planned = plan.utilization.requested, plan.utilization.planned
    if planned is None:
        return ""
    return f"{planned:g}" if planned == requested else f"{f'{requested:g}' if requested else 'unset'} -> {planned:g}"


def _headline(plan: Plan) -> str:
    parts = [_values(plan), f"guard {plan.changes.guard}" if plan.changes.guard != "off" else ""]
    parts.append(f"{plan.kv_tokens:,} KV tokens" if plan.kv_tokens and plan.verdict != "will_not_fit" else "")
    return f"({', '.join(filter(None, parts))})" if any(parts) else ""


def _engine_line(plan: Plan) -> str:
    found = plan.installation
    parts = [" ".join(filter(None, (engine_for(plan.engine).title, found.version if found else None)))]
    if found and found.interpreter:
        parts.append(found.interpreter)
    return ", ".join([*parts, plan.launcher, f"mode {plan.mode}"])


def _pieces(plan: Plan, gpu: GpuPlan) -> list[tuple[str, int]]:
    spent = gpu.budget - gpu.unspent
    fixed = min(spent, max(0, plan.non_kv.bytes - gpu.preloaded)) if plan.non_kv else 0
    budget = [("weights", fixed), ("kv", spent - fixed)] if plan.non_kv else [("model", spent)]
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
            notes.append(f"strays hold {size_text(gpu.strays.bytes)}")
        if gpu.idle >= SMALLEST_IDLE:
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
    gpu = plan.limiting_card
    if gpu is None:
        return None
    if gpu.parts:
        return _parts(plan)
    value, limit, wanted = plan.utilization.planned, plan.utilization.limit, plan.wanted_room
    rows = [
        ("", gpu.total, f"CUDA's total on GPU{gpu.index}, the tightest card", "measured"),
        ("-", gpu.total - gpu.free, "held by others", "measured"),
        ("-", gpu.strays.bytes, "the engine's stray CUDA contexts", gpu.strays.source),
        ("-", gpu.overhead.bytes, "its CUDA context and NCCL", gpu.overhead.source),
        ("=", gpu.available, "left for the engine", f"passes its check up to {limit:g}" if limit else ""),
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
        rows.append(("-", gpu.unspent, "not taken, since another card limits the cache", ""))
        rows.append(("-", plan.non_kv.bytes, "weights and activations", plan.non_kv.source))
        if gpu.preloaded:
            rows.append(("+", gpu.preloaded, "weights that are preloaded", "part of what others hold"))
        cache = gpu.budget - gpu.unspent - plan.non_kv.bytes + gpu.preloaded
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
    """The sum for an engine with no value, whose cards each get another part of the model."""
    cards = [(gpu, gpu.parts) for gpu in plan.gpus if gpu.parts]
    need, rooms = next(iter(plan.needs)), [gpu.room - gpu.reserve for gpu, _ in cards]
    tokens = f"{plan.kv_tokens:,} tokens" if plan.kv_tokens else ""
    rows = [
        ("", [gpu.total for gpu, _ in cards], "CUDA's total", "measured"),
        ("-", [gpu.total - gpu.free for gpu, _ in cards], "held by others", "measured"),
        ("-", [gpu.overhead.bytes for gpu, _ in cards], "its CUDA context", "estimated"),
        ("-", [parts.weights for _, parts in cards], "weights", "from its files"),
        ("-", [parts.cache for _, parts in cards], "KV cache", tokens),
        ("-", [parts.buffers for _, parts in cards], "buffers and the rest", need.source),
        ("-", [gpu.reserve for gpu, _ in cards], "reserved for others", ""),
        ("=", rooms, "short" if max(rooms) < 0 else "room", "at most" if need.lower_bound else ""),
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


def _context(plan: Plan) -> RenderableType | None:
    """How much context the cache gives, and how sure that is."""
    rows = []
    if plan.kv_tokens_range and plan.kv_tokens_range[0] != plan.kv_tokens_range[1]:
        low, high = plan.kv_tokens_range
        rows.append(("KV cache", f"{plan.kv_tokens:,} tokens, in a range of {low:,} to {high:,}"))
    if plan.full_requests and plan.context and plan.verdict != "will_not_fit":
        rows.append(("full requests", f"{plan.full_requests:g} at a time, of {plan.context:,} tokens each"))
    if plan.max_context is not None:
        sure = "start" if engine_for(plan.engine).must_hold_context else "fit"
        longest = f"{plan.max_context:,} tokens, the longest that is sure to {sure}"
        rows.append(("max context", longest if plan.max_context else "no length is sure to start"))
    table = Table.grid(padding=(0, 1))
    for label, text in rows:
        table.add_row(Text(label, "bold"), text)
    return table if rows else None


def _findings(plan: Plan) -> RenderableType:
    findings = [each for each in plan.findings if not (plan.options and each.code in _SAID_BY_OPTIONS)]
    is_settled = plan.verdict == "unchanged" and not plan.options and not any(gpu.parts for gpu in plan.gpus)
    if is_settled and all(each.level == "info" for each in findings):
        findings.append(Finding("nothing_to_gain", "info", "There is nothing to gain here."))
    return _findings_table(findings)


def _findings_table(findings: Sequence[Finding]) -> RenderableType:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        text = capitalised(sentence(finding.text)) if finding.code == "remedy" else finding.text
        table.add_row(Text(*LEVELS[finding.level]), printable(text))
    return table


def _options(plan: Plan) -> RenderableType | None:
    if not plan.options:
        return None
    table = Table(box=None, pad_edge=False)
    table.add_column("What would help (each by itself; none is applied)", overflow="fold")
    for heading in ("Max context", "KV tokens"):
        table.add_column(heading, justify="right", no_wrap=True)
    for option in plan.options:
        figures = (f"{figure:,}" if figure else "-" for figure in (option.max_context, option.kv_tokens))
        table.add_row(printable(option.change), *figures, Text("" if option.fits else "not enough", "dim"))
    return table


def _commands(plan: Plan) -> Iterator[Text]:
    """The command once, with each change in brackets: `[0.9 -> 0.81]`, or `[+ word]` for what is added."""
    old, new = ([printable(shlex.quote(word)) for word in argv] for argv in (plan.original_argv, plan.argv))
    parts = []
    for change, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        before, after = " ".join(old[old_start:old_end]), " ".join(new[new_start:new_end])
        if change == "equal":
            parts.append(Text(after))
        else:
            parts.append(Text.assemble("[", (before, "red"), " -> " if before else "+ ", (after, "bold green"), "]"))
    yield Text.assemble(("command ", "dim"), Text(" ").join(parts))
    for name, value in plan.env.items():
        yield Text.assemble(("env ", "dim"), (printable(f"{name}={value}"), "green"))
