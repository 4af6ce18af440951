"""`sidecar exec`: has a child prepare the launch, then becomes the engine. Whatever goes wrong, the engine starts.

This process imports only the standard library and never touches NVML or the state, so nothing can hang or crash it.
"""

import errno
import gc
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sidecar.core.invocation import Invocation
from sidecar.preflight.child import Allow, Child, Fault, Message, Say, Send, Start, Step, Unchanged

if TYPE_CHECKING:
    from sidecar.preflight.preparation import Preparation

USAGE = "usage: sidecar exec [--model ID] [--mode observe|fit|max] [--config FILE] [--swap-config FILE] -- COMMAND..."

_FIRST_LIMIT = 2.0  # a launch that takes longer is worth reading llama-swap's timeout for
_UNKNOWN_LIMIT = 30.0
_GRACE = 3.0  # past the deadline for waiting, to plan with what is known
_ANSWER_LIMIT = 4.0  # longer than a locked database is waited for

_Task = Callable[["Preparation"], None]


class _GiveUp(Exception):
    """The command is to run as written, for this reason."""


def main(arguments: list[str]) -> int:
    """Returns only if the command cannot be run at all."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # both processes are short-lived, and collections would only slow the imports
    invocation = Invocation(arguments)
    if not invocation.argv:
        _say(f"no command was given; {USAGE}")
        return 2
    try:
        program, argv, overrides = _prepared(invocation)
        if argv != invocation.argv or overrides:
            raise _GiveUp(f"the planned command cannot be run ({_exec(program, argv, invocation.env | overrides)})")
    except Exception as fault:
        program = _fail_open(invocation, str(fault) or type(fault).__name__)
    error = _exec(program, invocation.argv, invocation.env)
    _say(f"cannot run {invocation.argv[0]}: {error}")
    return 126 if program and os.path.exists(program) else 127


def _child(invocation: Invocation, task: _Task) -> Child:
    def work(send: Send) -> None:
        from sidecar.preflight.preparation import Preparation

        task(Preparation(invocation, send))

    return Child(work)


def _prepared(invocation: Invocation) -> Start:
    child = _child(invocation, lambda preparation: preparation.run())
    try:
        return _follow(child, invocation)
    except EOFError:
        raise _GiveUp("planning crashed, most likely inside NVML") from None
    finally:
        child.end()


def _follow(child: Child, invocation: Invocation) -> Start:
    began = time.monotonic()
    deadline: float | None = None
    step, step_ends = "planning", float("inf")
    while True:
        ends = min(step_ends, began + _FIRST_LIMIT if deadline is None else deadline + _GRACE)
        match child.receive(ends - time.monotonic()):
            case None if deadline is None and ends < step_ends:
                answer = _ask(invocation, lambda preparation: preparation.tell_time_allowed())
                deadline = began + (answer.seconds if isinstance(answer, Allow) else _UNKNOWN_LIMIT)
            case None:
                raise _GiveUp(f"{step} did not finish in time")
            case Say(line):
                _say(line)
            case Allow(seconds):
                deadline = time.monotonic() + seconds
            case Step(step, seconds):
                step_ends = time.monotonic() + seconds
            case Start() as start:
                return start
            case Fault(cause):
                raise _GiveUp(cause)


def _fail_open(invocation: Invocation, cause: str) -> str | None:
    """Says why the command runs as written, and returns its program."""
    if isinstance(answer := _ask(invocation, lambda preparation: preparation.give_up(cause)), Unchanged):
        _say(answer.line)
        time.sleep(answer.hold)
        return answer.program
    # Without the sidecar's masking, only the kind of fault is safe to print.
    kind = cause if cause.startswith("ModuleNotFoundError") else cause.partition(":")[0]
    _say(f"Running the command unchanged after a fault: {kind}")
    return invocation.program(invocation.swap_path())


def _ask(invocation: Invocation, task: _Task) -> Message | None:
    """The first message of a new child, if it sends one in time."""
    try:
        child = _child(invocation, task)
    except OSError:
        return None
    try:
        return child.receive(_ANSWER_LIMIT)
    except EOFError:
        return None
    finally:
        child.end()


def _exec(program: str | None, argv: list[str], env: dict[str, str]) -> str:
    """Returns only with the reason why it could not."""
    if program is None:
        return "it is not on PATH"
    # Python ignores these two, and exec would hand that on.
    previous = [(number, signal.signal(number, signal.SIG_DFL)) for number in (signal.SIGPIPE, signal.SIGXFSZ)]
    try:
        os.execve(program, argv, env)
    except (OSError, ValueError) as error:
        for number, handler in previous:
            signal.signal(number, handler)
        if getattr(error, "errno", None) == errno.ENOEXEC and _is_text(program):
            return _exec("/bin/sh", ["sh", program, *argv[1:]], env)  # it has no #! line; a shell does the same
        return getattr(error, "strerror", None) or str(error)


def _is_text(program: str) -> bool:
    try:
        with open(program, "rb") as file:
            return b"\0" not in file.readline(256)
    except OSError:
        return False


def _say(line: str) -> None:
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    try:
        os.write(2, f"sidecar: {text}\n".encode())
    except OSError:
        return
