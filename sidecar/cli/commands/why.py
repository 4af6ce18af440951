"""`sidecar why`: explains the last launch from the records alone."""

import argparse
import os

from sidecar.cli.output import console, print_json
from sidecar.cli.why.account import account_of
from sidecar.cli.why.ending import with_verdict
from sidecar.cli.why.view import show_account
from sidecar.core.paths import SYSTEM_STATE
from sidecar.core.text import printable, storable
from sidecar.preflight.workspace import open_workspace
from sidecar.state.signals import is_enabled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="an ID or alias; the latest launch if left out")
    parser.add_argument("--json", action="store_true", help="print JSON, with the launch's whole record")


def run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    store = workspace.store
    model = None if arguments.model is None else workspace.recorded_model(arguments.model)
    if latest := store.launches(model, limit=1):
        account = account_of(with_verdict(latest[0], store), store.launches(latest[0].model))
        if arguments.json:
            print_json(account)
        else:
            show_account(console(), account)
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
