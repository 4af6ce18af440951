"""Changes to the host: shown first, then made."""

import argparse
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from sidecar.cli.output import console
from sidecar.cli.setup.systemd import Manager, run_systemctl
from sidecar.core.errors import InputError
from sidecar.core.paths import write_if_changed
from sidecar.core.secrets import mask_text
from sidecar.core.text import printable


class StepError(Exception):
    """A step failed, so the later ones were not taken."""


@dataclass(frozen=True)
class Step:
    summary: str
    take: Callable[[], object]
    detail: str = ""


@dataclass
class Procedure:
    steps: list[Step] = field(default_factory=list)
    closing: list[str] = field(default_factory=list)  # what the user should know or do afterwards
    needs_root: bool = False

    def write(self, path: str, text: str) -> bool:
        """False, and no step, if the file holds the text already."""
        content = text.encode(errors="surrogateescape")
        with suppress(OSError), open(path, "rb") as file:
            if file.read() == content:
                return False

        def take() -> None:
            os.makedirs(os.path.dirname(path), mode=0o755, exist_ok=True)
            # llama-swap's ExecStart is copied into the drop-in, but `systemctl show` tells anyone that already.
            write_if_changed(path, content, 0o644)

        self.steps.append(Step(f"Write {path}", take, text))
        return True

    def remove(self, path: str) -> None:
        def take() -> None:
            os.unlink(path)
            if path.endswith(".conf") and not os.listdir(os.path.dirname(path)):
                os.rmdir(os.path.dirname(path))

        self.steps.append(Step(f"Remove {path}", take))

    def systemctl(self, manager: Manager, *arguments: str, effect: str = "") -> None:
        """Where systemd is not running, as below a staging root, the command is only named."""
        command = manager.command(*arguments)

        def take() -> None:
            if problem := run_systemctl(command):
                raise StepError(problem)

        if manager.is_running():
            self.steps.append(Step(f"Run {shlex.join(command)}{effect and f' ({effect})'}", take))
        else:
            self.closing.append(f"Once systemd runs there: {shlex.join(command)}")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument("--dry-run", action="store_true", help="only show what would be done")
    scope = parser.add_mutually_exclusive_group()
    for name in ("user", "system"):
        scope.add_argument(f"--{name}", dest="scope", action="store_const", const=name, help=f"only {name} units")
    parser.add_argument("--root", metavar="FOLDER", default="/", help="read and write unit files below this folder")


def _say(text: str, indent: str = "", *, stderr: bool = False) -> None:
    for line in text.splitlines():
        console(stderr=stderr).print((indent + printable(mask_text(line))).rstrip(), soft_wrap=True)


def _agrees() -> bool:
    try:
        return input("Go ahead? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        raise InputError("nothing was changed, since no answer came; --yes goes ahead without asking") from None


def carry_out(procedure: Procedure, arguments: argparse.Namespace) -> int:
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
            step.take()
        except (StepError, OSError) as error:
            _say(f"sidecar: step {number} failed, and the later ones were not taken: {error}", stderr=True)
            return 1
    _say("\n".join(["Done.", *procedure.closing] if procedure.steps else procedure.closing))
    return 0
