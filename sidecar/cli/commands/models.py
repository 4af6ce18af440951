"""`sidecar models`: what is understood of each entry."""

import argparse

from rich.table import Table
from rich.text import Text

from sidecar.cli.output import console, print_json, warn
from sidecar.core.text import capitalised, printable, sentence
from sidecar.diagnosis.entries import EntrySummary, summary_of
from sidecar.survey.workspace import open_workspace

_STYLES = {"corrected": "green", "watched only": "yellow", "untouched": "dim"}


def models_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with each command and env unmasked")


def models_run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    models = {entry.id: summary_of(workspace, entry) for entry in workspace.swap_config().models.values()}
    for warning in workspace.warnings():
        warn(warning)
    if arguments.json:
        print_json({"models": models})
    elif models:
        _show(models)
    else:
        console().print(printable(f"{workspace.source} has no models."))
    return 0


def _show(models: dict[str, EntrySummary]) -> None:
    """A note that several models share is printed once, below the table."""
    numbers: dict[str, str] = {}
    table = Table("Model", "Engine", "Launcher", "tp", "Value", "Handling", "Note", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for name, model in models.items():
        note = _note(model)
        table.add_row(
            printable(name),
            model.engine,
            model.launcher,
            str(model.tp or ""),
            f"{model.utilization:g}" if model.utilization else "",
            Text(model.handling, _STYLES[model.handling]),
            note and numbers.setdefault(note, f"({len(numbers) + 1})"),
        )
    console().print(table)
    notes = Table.grid(padding=(0, 1))
    notes.add_column(no_wrap=True)
    notes.add_column(overflow="fold")
    for note, number in numbers.items():
        notes.add_row(number, printable(note))
    if numbers:
        console().print("", notes)


def _note(model: EntrySummary) -> str:
    parts = [model.limit, model.remedy and f"To improve: {model.remedy}"]
    return " ".join(capitalised(sentence(part)) for part in parts if part)
