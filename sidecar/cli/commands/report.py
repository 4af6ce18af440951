"""`sidecar report`: a model's last launch as Markdown."""

import argparse
import sys

from sidecar.diagnosis.report import gather, report_text
from sidecar.survey.workspace import open_workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's ID or alias")


def run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    sources = gather(workspace, workspace.recorded_model(arguments.model))
    sys.stdout.buffer.write(report_text(sources).encode())
    return 0
