"""`sidecar demo`: the product on a simulated host."""

import argparse
import secrets

from rich.console import Console

from sidecar.cli import output
from sidecar.cli.demo.stage import Derailed, Interrupted, Stage, set_stage
from sidecar.cli.demo.story import QUICK, WATCHABLE, Story
from sidecar.core.errors import InputError
from sidecar.core.text import printable
from sidecar.daemon.access import is_loopback, parse_address

ANY_FREE_PORT = "127.0.0.1:0"
WIDEST = 110  # columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--serve", action="store_true", help="show it on the status page, add a leak, and stay up")
    parser.add_argument("--listen", metavar="HOST:PORT", help="where to serve the page; a free local port by default")


def run(arguments: argparse.Namespace) -> int:
    if arguments.listen is not None and not arguments.serve:
        raise InputError("--listen needs --serve")
    listen = ANY_FREE_PORT if arguments.listen is None else arguments.listen
    token = None if is_loopback(parse_address(listen).host) else secrets.token_hex(12)
    console = output.console()
    console.width = min(console.width, WIDEST)
    console.print("Simulated: the GPUs and vLLM are stand-ins. The sidecar's commands are the real ones.", style="bold")
    try:
        with set_stage(token) as stage:
            stage.start_daemon(listen)
            (_tell_on_the_page if arguments.serve else _tell)(stage, console)
    except Interrupted as interruption:
        return 128 + interruption.number
    except Derailed as fault:
        lines = map(printable, f"sidecar: the demo stopped: {fault}".splitlines())
        output.console(stderr=True).print("\n".join(lines), soft_wrap=True)
        return 1
    return 0


def _tell(stage: Stage, console: Console) -> None:
    story = Story(stage, console, QUICK)
    story.open()
    story.give_the_memory_back()
    console.print("\nThat was simulated. `sidecar demo --serve` shows it on the status page.")
    console.print("`sidecar plan` shows what your own models would gain, and changes nothing.")


def _tell_on_the_page(stage: Stage, console: Console) -> None:
    story = Story(stage, console, WATCHABLE)
    page = f"{stage.url}/" + (f" (its token is {stage.token})" if stage.token else "")
    console.print(f"\nOpen the page at {page}\n", style="bold green")
    story.open()
    story.give_the_memory_back()
    story.leak()
    console.print(f"\nThe simulated host stays up until Ctrl-C, at {page}", style="bold green")
    story.stay()
