"""`sidecar off` and `on`, and the help of `sidecar exec`, whose launches normally go straight to the wrapper."""

import argparse
from typing import get_args

from sidecar.cli.output import warn
from sidecar.core.invocation import OPTIONS
from sidecar.core.plans import Mode
from sidecar.install.procedure import switch
from sidecar.preflight import wrapper


def exec_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="ID", help="the entry's ID; in llama-swap's config, ${MODEL_ID}")
    parser.add_argument("--mode", metavar="|".join(get_args(Mode)), help="in place of the mode in the settings")
    parser.add_argument("words", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="the engine's command")


def exec_run(arguments: argparse.Namespace) -> int:
    given = {option: getattr(arguments, option.removeprefix("--").replace("-", "_")) for option in OPTIONS}
    return wrapper.main([*(f"{option}={value}" for option, value in given.items() if value), *arguments.words])


def off_run(arguments: argparse.Namespace) -> int:
    return _switch(False, "Off: from the next launch on, commands run as written. `sidecar on` undoes this.")


def on_run(arguments: argparse.Namespace) -> int:
    return _switch(True, "On: from the next launch on, commands are planned again.")


def _switch(enabled: bool, message: str) -> int:
    if not switch(enabled):
        warn("this reached only your own launches; for those of the system service, run it with sudo")
        return 1
    print(message)
    return 0
