"""`sidecar install`."""

import argparse
import os

from sidecar.install.procedure import add_options, carry_out, plan_install
from sidecar.install.systemd import managers
from sidecar.survey.workspace import open_workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser)
    parser.add_argument("--unit", metavar="NAME", help="llama-swap's unit, if there are several")


def run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    is_named = bool(arguments.swap_config or os.environ.get("SIDECAR_SWAP_CONFIG"))
    procedure = plan_install(workspace, managers(arguments.root, arguments.scope), arguments.unit, is_named=is_named)
    return carry_out(procedure, arguments)
