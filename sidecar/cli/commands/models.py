"""`sidecar models`: what is understood of each entry."""

import argparse

from rich.table import Table
from rich.text import Text

from sidecar.cli.output import console, print_json, warn
from sidecar.core.text import printable
from sidecar.diagnosis.entries import Understood, understood
from sidecar.survey.workspace import open_workspace

_STYLES = {"corrected": "green", "watched only": "yellow", "untouched": "dim"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with each command and env unmasked")


def run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    models = {entry.id: understood(workspace, entry) for entry in workspace.swap_config().models.values()}
    for warning in workspace.warnings():
        warn(warning)
    if arguments.json:
        print_json({"models": models})
    elif models:
        console().print(_table(models))
    else:
        console().print(printable(f"{workspace.source} has no models."))
    return 0


def _table(models: dict[str, Understood]) -> Table:
    table = Table("Model", "Engine", "Launcher", "tp", "Value", "Handling", "", box=None, pad_edge=False)
    table.columns[0].overflow = table.columns[-1].overflow = "fold"
    for name, model in models.items():
        improve = f"To improve: {model.remedy}" if model.remedy else ""
        table.add_row(
            printable(name),
            model.engine,
            model.launcher,
            str(model.tp or ""),
            f"{model.utilization:g}" if model.utilization else "",
            Text(model.handling, _STYLES[model.handling]),
            "\n".join(printable(line) for line in (model.obstacle, improve) if line),
        )
    return table
