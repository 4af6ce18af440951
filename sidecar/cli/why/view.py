"""An account of a launch for people."""

from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from sidecar.cli.plan_view import LEVELS
from sidecar.cli.why.account import Account, Comparison
from sidecar.core.clock import date_text
from sidecar.core.text import printable

_OUTCOMES = {
    "running": ("still running", "green"),
    "stopped": ("ran, and was stopped", "green"),
    "cancelled": ("ended before it was ready", "yellow"),
    "failed_start": ("failed to start", "red"),
    "crashed": ("crashed", "red"),
    "unseen": ("nobody watched it end", "yellow"),
}

Row = Iterable[str | Text]


def show_account(console: Console, account: Account) -> None:
    record, ending = account.launch, account.ending
    outcome, colour = _OUTCOMES[ending.outcome]
    launch = f", launch {record.id} of {date_text(record.time)}: "
    console.print(Text.assemble((printable(account.model), "bold"), launch, (outcome, f"bold {colour}")))

    findings = [(Text(*LEVELS[each.level]), each.text) for each in account.findings]
    _section(console, f"What was changed: {', '.join(account.changes) or 'nothing'}", findings)
    if account.evidence:
        dated = [(Text(date_text(each.time) if each.time else "", "dim"), each.text) for each in account.evidence]
        _section(console, "Evidence", dated)
    _section(console, "How it is going" if ending.outcome == "running" else "How it ended", [[ending.text]])
    if ending.cure:
        _section(console, "What to do", [[ending.cure]])
    _show_comparison(console, account.last_good)
    _section(console, "To overrule the sidecar", [(each.how, Text(each.effect, "dim")) for each in account.overrule])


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
