"""`sidecar doctor`: checks the set-up, and says how to fix what is wrong."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import closing

from rich.table import Table
from rich.text import Text

from sidecar.cli.output import console, print_json
from sidecar.core.text import printable
from sidecar.diagnosis.doctor.configs import check_entries, check_settings, check_swap_config, check_timeout
from sidecar.diagnosis.doctor.derived import check_derived
from sidecar.diagnosis.doctor.running import check_driver, check_pids, check_swap
from sidecar.diagnosis.doctor.setup import Check, Setup, sentence
from sidecar.diagnosis.doctor.state import check_daemon, check_state, check_wrapper

_CHECKS = {
    "driver": check_driver,
    "pids": check_pids,
    "settings": check_settings,
    "swap_config": check_swap_config,
    "entries": check_entries,
    "timeout": check_timeout,
    "swap_api": check_swap,
    "derived": check_derived,
    "state": check_state,
    "wrapper": check_wrapper,  # after llama-swap has said what is running
    "daemon": check_daemon,
}
_STYLES = {"ok": "green", "note": "yellow", "failed": "bold red"}
_UNFORESEEN = "Put right what this names, or what failed above. If it stays, report it as a fault of the sidecar."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")
    parser.add_argument("--swap-url", metavar="URL", help="llama-swap's address, if the daemon is given it this way")


def run(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="sidecar-doctor-") as scratch:
        setup = Setup(arguments.config, arguments.swap_config, arguments.swap_url, scratch)
        with closing(setup.store):
            checks = list(_examine(setup))
    failed = sum(check.status == "failed" for check in checks)
    if arguments.json:
        print_json({"ok": not failed, "checks": checks})
    else:
        _show(checks, failed)
    return int(failed > 0)


def _examine(setup: Setup) -> Iterator[Check]:
    for name, check in _CHECKS.items():
        try:
            yield from check(setup)
        except Exception as error:  # one broken thing must not hide the other checks
            cause = sentence(str(error) or type(error).__name__)
            yield Check(name, "failed", f"This could not be checked: {cause}", _UNFORESEEN)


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
