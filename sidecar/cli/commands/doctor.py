"""`sidecar doctor`: checks the set-up, and says how to fix what is wrong."""

import argparse

from rich.table import Table
from rich.text import Text

from sidecar.cli.output import console, print_json
from sidecar.core.text import printable
from sidecar.diagnosis.doctor import examine
from sidecar.diagnosis.doctor.setup import Check

_STYLES = {"ok": "green", "note": "yellow", "failed": "bold red"}


def doctor_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")
    parser.add_argument("--swap-url", metavar="URL", help="llama-swap's address, if the daemon is given it this way")


def doctor_run(arguments: argparse.Namespace) -> int:
    checks = examine(arguments.config, arguments.swap_config, arguments.swap_url)
    failed = sum(check.status == "failed" for check in checks)
    if arguments.json:
        print_json({"ok": not failed, "checks": checks})
    else:
        _show(checks, failed)
    return int(failed > 0)


def _show(checks: list[Check], failed: int) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for check in checks:
        text = Text(printable(check.text))
        if check.fix:
            is_failure = check.status == "failed"
            text.append(f"\n{'Fix: ' * is_failure}{printable(check.fix)}", "bold" if is_failure else "dim")
        table.add_row(Text(check.status, _STYLES[check.status]), check.name.replace("_", " "), text)
    terminal = console()
    terminal.print(table)
    terminal.print(f"\n{failed} check{'s' * (failed > 1)} failed." if failed else "\nNo check failed.", style="bold")
