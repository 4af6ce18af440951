"""`sidecar status`: the daemon's status, or without a daemon the GPUs, their holders and the running models."""

import argparse
import sys
import time
from collections.abc import Iterator

import msgspec
from rich.live import Live

from sidecar.cli import output
from sidecar.cli.status_view import status_view
from sidecar.core.settings import daemon_token
from sidecar.core.status import Status
from sidecar.daemon.access import parse_address
from sidecar.diagnosis.status import NoDaemon, direct_status, fetch_status
from sidecar.survey.workspace import Workspace, open_workspace

WATCH_SECONDS = 2.0


def status_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="keep it up to date until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one line each time")
    parser.add_argument("--url", help="the daemon's address, if it is not `listen` in the settings")


def status_run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    url = parse_address(workspace.settings.listen).local_url if arguments.url is None else arguments.url
    statuses = _statuses(workspace, url, arguments.watch)
    console = output.console()
    if arguments.json:
        for status, absence in statuses:
            answer = {**msgspec.structs.asdict(status), "daemon": absence is None, "daemon_error": absence}
            sys.stdout.buffer.write(
                msgspec.json.encode(answer) + b"\n" if arguments.watch else output.json_bytes(answer)
            )
            sys.stdout.buffer.flush()
    elif arguments.watch and console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for status, absence in statuses:
                live.update(status_view(status, absence, console.width), refresh=True)
    else:
        for count, (status, absence) in enumerate(statuses):
            if count:
                console.line()
            console.print(status_view(status, absence, console.width))
    return 0


def _statuses(workspace: Workspace, url: str, repeats: bool) -> Iterator[tuple[Status, str | None]]:
    """Each status comes with the reason why no daemon gave it, or None."""
    token = daemon_token(workspace.settings)
    while True:
        try:
            yield fetch_status(url, token), None
        except NoDaemon as cause:
            yield direct_status(workspace), f"No daemon answers at {url} ({cause})."
        if not repeats:
            return
        time.sleep(WATCH_SECONDS)
