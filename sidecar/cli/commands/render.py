"""`sidecar render`."""

import argparse
import os

from sidecar.cli.output import console, warn
from sidecar.core.text import printable
from sidecar.install.derived import STATIC_NOTE, derived_path, render_derived, render_static
from sidecar.install.discovery import other_runner, refuse_to_take_over
from sidecar.survey.workspace import open_workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="where to write (default: `derived_config`, else in the state folder)"
    )
    parser.add_argument(
        "--static", action="store_true", help="write today's values in place of the wrapper; they will go stale"
    )


def run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    if not arguments.static:
        refuse_to_take_over(arguments.output or derived_path(workspace))
    rendered = (render_static if arguments.static else render_derived)(workspace, arguments.output)
    for warning in rendered.warnings:
        warn(f"warning: {warning}")
    if not arguments.static and workspace.source and (user := other_runner(workspace.source, os.geteuid())):
        warn(f"warning: llama-swap runs as {user}, and must not load this file; render with `sudo -u {user}`")
    count = f"{len(rendered.models)} {'command' if len(rendered.models) == 1 else 'commands'}"
    summary = f"{count} {'corrected' if arguments.static else 'wrapped'}, from {workspace.source}"
    line = f"{'Wrote' if rendered.changed else 'Unchanged:'} {rendered.path} ({summary})"
    console().print(printable(line), soft_wrap=True)
    if arguments.static:
        console().print(STATIC_NOTE, soft_wrap=True)
    return 0
