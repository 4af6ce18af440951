"""`sidecar off`."""

import argparse

from sidecar.cli.switch import switch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the common options."""


def run(arguments: argparse.Namespace) -> int:
    message = "Off: from the next launch on, commands run as written. `sidecar on` undoes this."
    return switch(enabled=False, message=message)
