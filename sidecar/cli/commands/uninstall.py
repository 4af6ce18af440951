"""`sidecar uninstall`."""

import argparse

from sidecar.install.procedure import add_options, carry_out, plan_uninstall
from sidecar.install.systemd import managers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return carry_out(plan_uninstall(managers(arguments.root, arguments.scope)), arguments)
