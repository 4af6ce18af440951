"""`sidecar on`."""

import argparse

from sidecar.cli.setup.switch import switch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the common options."""


def run(arguments: argparse.Namespace) -> int:
    switch(enabled=True)
    print("On: from the next launch on, commands are planned again.")
    return 0
