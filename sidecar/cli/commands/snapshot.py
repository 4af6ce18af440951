"""`sidecar snapshot`: the GPUs and their holders, for `sidecar plan --snapshot` on any machine."""

import argparse

from sidecar.cli.output import json_bytes, print_json, warn
from sidecar.survey.cards import survey
from sidecar.survey.workspace import open_workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write it there, in place of standard output")


def run(arguments: argparse.Namespace) -> int:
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
