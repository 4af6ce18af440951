"""`sidecar exec`, for its help. Launches normally go straight to the wrapper."""

import argparse
from typing import get_args

from sidecar.core.invocation import OPTIONS
from sidecar.core.plans import Mode
from sidecar.preflight import wrapper


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="ID", help="the entry's ID; in llama-swap's config, ${MODEL_ID}")
    parser.add_argument("--mode", metavar="|".join(get_args(Mode)), help="in place of the mode in the settings")
    parser.add_argument("words", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="the engine's command")


def run(arguments: argparse.Namespace) -> int:
    given = {option: getattr(arguments, option.removeprefix("--").replace("-", "_")) for option in OPTIONS}
    return wrapper.main([*(f"{option}={value}" for option, value in given.items() if value), *arguments.words])
