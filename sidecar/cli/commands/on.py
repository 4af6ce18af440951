"""`sidecar on`."""

import argparse

from sidecar.cli.switch import switch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the common options."""


def run(arguments: argparse.Namespace) -> int:
    return switch(enabled=True, message="On: from the next launch on, commands are planned again.")
