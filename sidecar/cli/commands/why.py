"""`sidecar why`: explains a launch."""

import argparse
import os
from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from sidecar.cli.output import console, print_json
from sidecar.cli.plan_view import LEVELS
from sidecar.core.clock import date_text
from sidecar.core.paths import SYSTEM_STATE
from sidecar.core.text import printable, storable
from sidecar.diagnosis.explanation import Comparison, Explanation, explain_launch, find_launch
from sidecar.state.signals import is_enabled
from sidecar.survey.workspace import open_workspace

_OUTCOMES = {
    "running": ("still running", "green"),
    "stopped": ("ran, and was stopped", "green"),
    "cancelled": ("ended before it was ready", "yellow"),
    "failed_start": ("failed to start", "red"),
    "crashed": ("crashed", "red"),
    "unseen": ("nobody watched it end", "yellow"),
}

Row = Iterable[str | Text]


def _show(console: Console, explanation: Explanation) -> None:
    record, ending = explanation.launch, explanation.ending
    outcome, colour = _OUTCOMES[ending.outcome]
    launch = f", launch {record.id} of {date_text(record.time)}: "
    console.print(Text.assemble((printable(explanation.model), "bold"), launch, (outcome, f"bold {colour}")))

    findings = [(Text(*LEVELS[each.level]), each.text) for each in explanation.findings]
    _section(console, f"What was changed: {', '.join(explanation.changes) or 'nothing'}", findings)
    if explanation.evidence:
        dated = [(Text(date_text(each.time) if each.time else "", "dim"), each.text) for each in explanation.evidence]
        _section(console, "Evidence", dated)
    _section(console, "How it is going" if ending.outcome == "running" else "How it ended", [[ending.text]])
    if ending.cure:
        _section(console, "What to do", [[ending.cure]])
    _show_comparison(console, explanation.last_good)
    ways = [(each.how, Text(each.effect, "dim")) for each in explanation.overrule]
    _section(console, "To overrule the sidecar", ways)


def _show_comparison(console: Console, good: Comparison | None) -> None:
    if good is None:
        _section(console, "Since the last good launch", [["No earlier launch is known to have worked."]])
        return
    rows: list[Row] = [
        (Text(printable(each.part), "cyan"), f"{each.before or '(none)'} -> {each.after or '(none)'}")
        for each in good.differences
    ]
    title = f"Since the last good launch ({good.launch}, of {date_text(good.time)})"
    _section(console, title, rows or [["Nothing on record differs."]])


def _section(console: Console, title: str, rows: Iterable[Row]) -> None:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(printable(cell) if isinstance(cell, str) else cell for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    console.print()
    console.print(printable(title), style="bold")
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def add_launch_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    which = parser.add_mutually_exclusive_group(required=required)
    latest = "" if required else "; the latest launch if left out"
    which.add_argument("model", metavar="MODEL", nargs="?", help=f"an ID or alias, or a launch's number{latest}")
    which.add_argument("--launch", metavar="N", type=int, help="a launch's number, where a model has that name")


def why_add_arguments(parser: argparse.ArgumentParser) -> None:
    add_launch_arguments(parser, required=False)
    parser.add_argument("--json", action="store_true", help="print JSON, with the launch's whole record")


def why_run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    model, record = find_launch(workspace, arguments.model, arguments.launch)
    if record:
        explanation = explain_launch(workspace, record)
        if arguments.json:
            print_json(explanation)
        else:
            _show(console(), explanation)
    elif arguments.json:
        print_json({"model": model and storable(model), "launch": None})
    else:
        for line in _nothing_on_record(model, workspace.state_dir):
            console().print(printable(line), soft_wrap=True)
    return 0


def _nothing_on_record(model: str | None, state_dir: str) -> list[str]:
    lines = [f"No launch{f' of {model}' if model else ''} is on record in {state_dir}."]
    if state_dir != SYSTEM_STATE and os.path.isdir(SYSTEM_STATE):
        lines.append(f"The system service keeps its records in {SYSTEM_STATE}; run this as that folder's owner.")
    if not is_enabled(state_dir):
        lines.append("The sidecar is off, so the wrapper records nothing; `sidecar on` undoes that.")
    return [*lines, "`sidecar plan` shows what a launch would get, and `sidecar doctor` which entries are wrapped."]
