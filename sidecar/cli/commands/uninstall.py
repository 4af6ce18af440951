"""`sidecar uninstall`."""

import argparse

from sidecar.cli.setup.installing import plan_uninstall
from sidecar.cli.setup.steps import add_options, carry_out
from sidecar.cli.setup.systemd import managers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return carry_out(plan_uninstall(managers(arguments.root, arguments.scope)), arguments)
