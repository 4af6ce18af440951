"""`sidecar report`, `forget` and `snapshot`: what is recorded of a model or of the host."""

import argparse
import sys

from sidecar.cli.commands.why import add_launch_arguments
from sidecar.cli.output import console, json_bytes, print_json, warn
from sidecar.core.text import printable
from sidecar.diagnosis.explanation import find_launch
from sidecar.diagnosis.report import gather, report_text
from sidecar.state.signals import wake_daemon
from sidecar.survey.cards import survey
from sidecar.survey.workspace import open_workspace


def report_add_arguments(parser: argparse.ArgumentParser) -> None:
    add_launch_arguments(parser, required=True)


def report_run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    model, record = find_launch(workspace, arguments.model, arguments.launch)
    sources = gather(workspace, model or arguments.model, record)
    sys.stdout.buffer.write(report_text(sources).encode())
    return 0


def forget_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's ID or alias")


def forget_run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    model = workspace.recorded_model(arguments.model)
    count = workspace.store.forget(model)
    wake_daemon(workspace.state_dir)
    text = f"Forgot {count} launch{'' if count == 1 else 'es'} of {model}. Its next plan starts afresh."
    console().print(printable(text if count else f"Nothing has been learned about {model}."))
    return 0


def snapshot_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write it there, in place of standard output")


def snapshot_run(arguments: argparse.Namespace) -> int:
    snapshot = survey(open_workspace(arguments.config, arguments.swap_config)).snapshot
    if snapshot.error:
        warn(f"cannot read the GPUs: {snapshot.error}")
        return 1
    if arguments.output:
        with open(arguments.output, "wb") as file:
            file.write(json_bytes(snapshot))
    else:
        print_json(snapshot)
    return 0
