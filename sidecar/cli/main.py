"""Builds the command line and runs one command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from sidecar import __version__
from sidecar.cli.output import warn
from sidecar.core.errors import InputError
from sidecar.state.database import StateError

# Each has the functions `NAME_run(arguments) -> int` and, if it takes any, `NAME_add_arguments(parser)`.
# They are in the module of `sidecar.cli.commands` that has its name, unless `_SHARED_MODULES` names another.
# Only the chosen one is imported, which keeps rich out of the daemon and aiohttp out of a plan.
COMMANDS = {
    "plan": "show what a launch would get, and why; changes nothing",
    "exec": "wait, plan, and become the engine; the wrapper that llama-swap runs",
    "models": "list what is understood of each entry in llama-swap's config",
    "status": "show who holds each GPU's memory, and the open alerts",
    "why": "explain a model's last launch",
    "report": "write a model's last launch as Markdown for a bug report",
    "probe": "measure CUDA's and NCCL's overhead on a model's GPUs",
    "snapshot": "save the GPUs and their holders as JSON",
    "forget": "drop what has been learned about a model",
    "render": "write the derived config, in which each engine command is wrapped",
    "serve": "run the daemon",
    "install": "set up the systemd service and point llama-swap at the derived config",
    "uninstall": "undo `sidecar install`",
    "off": "run launches as written, from the next one on",
    "on": "undo `sidecar off`",
    "doctor": "check the set-up, and say how to fix what is wrong",
    "demo": "show the product on a simulated host; needs no GPU",
}
_SHARED_MODULES = {
    **dict.fromkeys(("exec", "off", "on"), "launching"),
    **dict.fromkeys(("report", "forget", "snapshot"), "records"),
    **dict.fromkeys(("install", "uninstall", "render"), "installing"),
}


def _add_common_options(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument("--config", metavar="FILE", default=default, help="the sidecar's settings")
    parser.add_argument(
        "--swap-config", metavar="FILE", default=default, help="llama-swap's config: a file, a folder, or FILE:FOLDER"
    )


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sidecar",
        description="Fits the models behind llama-swap to the free GPU memory, and shares each card among them.",
    )
    parser.add_argument("--version", action="version", version=f"llama-swap-sidecar {__version__}")
    _add_common_options(parser, None)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, add_help=name == chosen)
        if name == chosen:
            module = import_module(f"sidecar.cli.commands.{_SHARED_MODULES.get(name, name)}")
            _add_common_options(command, argparse.SUPPRESS)
            if add_arguments := getattr(module, f"{name}_add_arguments", None):
                add_arguments(command)
            command.set_defaults(run=getattr(module, f"{name}_run"))
    return parser


def run(argv: Sequence[str]) -> int:
    """Exit status: 0 done, 1 will not fit or a check failed, 2 bad usage or input."""
    chosen = _parser(None).parse_known_args(argv)[0].command
    # argparse cannot tell `plan MODEL -- FLAG...` from `plan -- COMMAND...`.
    end = argv.index("--") if chosen == "plan" and "--" in argv else len(argv)
    parser = _parser(chosen)
    arguments, others = parser.parse_known_args(argv[:end], argparse.Namespace(words=list(argv[end + 1 :])))
    if others:
        hint = "; an engine's flags or command go after `--`" if chosen == "plan" else ""
        parser.error(f"unrecognized arguments: {' '.join(others)}{hint}")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 0
    except (InputError, StateError, OSError) as error:
        warn(str(error))
        return 1 if isinstance(error, StateError) else 2
    except KeyboardInterrupt:
        return 130
    return status
