"""`sidecar install`, `uninstall` and `render`: what puts the sidecar in front of llama-swap's commands."""

import argparse
import os
import shlex
import sys

from sidecar.cli.output import console, warn
from sidecar.core.errors import InputError
from sidecar.core.secrets import mask_text
from sidecar.core.text import printable
from sidecar.install.derived import STATIC_NOTE, derived_path, render_derived, render_static
from sidecar.install.discovery import other_runner, refuse_to_take_over
from sidecar.install.procedure import Procedure, StepError, plan_install, plan_uninstall
from sidecar.install.systemd import managers
from sidecar.survey.workspace import open_workspace


def install_add_arguments(parser: argparse.ArgumentParser) -> None:
    uninstall_add_arguments(parser)
    parser.add_argument("--unit", metavar="NAME", help="llama-swap's unit, if there are several")


def install_run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    is_named = bool(arguments.swap_config or os.environ.get("SIDECAR_SWAP_CONFIG"))
    procedure = plan_install(workspace, managers(arguments.root, arguments.scope), arguments.unit, is_named=is_named)
    return _carry_out(procedure, arguments)


def uninstall_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument("--dry-run", action="store_true", help="only show what would be done")
    scope = parser.add_mutually_exclusive_group()
    for name in ("user", "system"):
        scope.add_argument(f"--{name}", dest="scope", action="store_const", const=name, help=f"only {name} units")
    parser.add_argument("--root", metavar="FOLDER", default="/", help="read and write unit files below this folder")


def uninstall_run(arguments: argparse.Namespace) -> int:
    return _carry_out(plan_uninstall(managers(arguments.root, arguments.scope)), arguments)


def _say(text: str, indent: str = "", *, stderr: bool = False) -> None:
    for line in text.splitlines():
        console(stderr=stderr).print((indent + printable(mask_text(line))).rstrip(), soft_wrap=True)


def _agrees() -> bool:
    try:
        return input("Go ahead? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        raise InputError("nothing was changed, since no answer came; --yes goes ahead without asking") from None


def _carry_out(procedure: Procedure, arguments: argparse.Namespace) -> int:
    for number, step in enumerate(procedure.steps, 1):
        _say(f"{number}. {step.summary}")
        _say(step.detail, "     ")
    if procedure.steps and arguments.dry_run:
        _say("\n".join([*procedure.closing, "This was a dry run: nothing was changed."]))
        return 0
    if procedure.steps and procedure.needs_root and os.geteuid() != 0:
        # Root must neither import from the current folder, nor leave its bytecode in this user's installation.
        again = shlex.join([sys.executable, "-IB", "-m", "sidecar", *sys.argv[1:]])
        raise InputError(f"system units need root; run: sudo {again}")
    if procedure.steps and not arguments.yes and not _agrees():
        _say("Nothing was changed.")
        return 1
    for number, step in enumerate(procedure.steps, 1):
        try:
            step.run()
        except (StepError, OSError) as error:
            _say(f"sidecar: step {number} failed, and the later ones were not taken: {error}", stderr=True)
            return 1
    _say("\n".join(["Done.", *procedure.closing] if procedure.steps else procedure.closing))
    return 0


def render_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="where to write (default: `derived_config`, else in the state folder)"
    )
    parser.add_argument(
        "--static", action="store_true", help="write today's values in place of the wrapper; they will go stale"
    )


def render_run(arguments: argparse.Namespace) -> int:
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
