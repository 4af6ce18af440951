"""`sidecar forget`: start a model's learning afresh."""

import argparse

from sidecar.cli.output import console
from sidecar.core.text import printable
from sidecar.state.signals import wake_daemon
from sidecar.survey.workspace import open_workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's ID or alias")


def run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    model = workspace.recorded_model(arguments.model)
    count = workspace.store.forget(model)
    wake_daemon(workspace.state_dir)
    text = f"Forgot {count} launch{'' if count == 1 else 'es'} of {model}. Its next plan starts afresh."
    console().print(printable(text if count else f"Nothing has been learned about {model}."))
    return 0
