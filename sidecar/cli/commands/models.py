"""`sidecar models`: what is understood of each entry."""

import argparse
from typing import Literal

from msgspec import Struct
from rich.table import Table
from rich.text import Text

from sidecar.cli.output import console, print_json, warn
from sidecar.core.launches import Engine, Launch, Launcher
from sidecar.core.secrets import mask_text
from sidecar.core.text import printable, storable
from sidecar.launch.shapes import describe
from sidecar.survey.workspace import Workspace, open_workspace
from sidecar.swap.config import Entry
from sidecar.swap.wrapping import is_wrapped

Handling = Literal["corrected", "watched only", "untouched"]

_STYLES = {"corrected": "green", "watched only": "yellow", "untouched": "dim"}


class Understood(Struct, kw_only=True):
    argv: list[str]
    env: list[str]
    proxy: str
    aliases: list[str]
    engine: Engine
    launcher: Launcher
    tp: int | None
    utilization: float | None
    wrapped: bool  # in this file; a derived config wraps the rest
    handling: Handling
    obstacle: str | None
    remedy: str | None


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


def understood(workspace: Workspace, entry: Entry) -> Understood:
    launch = describe(workspace.command_for(entry), workspace.settings.for_model(entry.id))
    return Understood(
        argv=[storable(word) for word in entry.argv],
        env=[storable(item) for item in entry.env],
        proxy=entry.proxy,
        aliases=entry.aliases,
        engine=launch.engine,
        launcher=launch.launcher,
        tp=launch.args.tp,
        utilization=launch.args.utilization,
        wrapped=is_wrapped(entry.argv),
        handling=_handling(entry, launch),
        obstacle=launch.obstacle and mask_text(launch.obstacle),
        remedy=launch.remedy and mask_text(launch.remedy),
    )


def _handling(entry: Entry, launch: Launch) -> Handling:
    if launch.takes_value:
        return "corrected"
    return "untouched" if launch.gpus == [] or not entry.argv else "watched only"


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
