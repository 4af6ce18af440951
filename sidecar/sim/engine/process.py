"""What every process of the simulated engine does: its title, log, plugins, end, and calls to its children."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from sidecar.sim.engine.cuda import cuda
from sidecar.sim.gpus import MIB
from sidecar.sim.titles import set_title

_role = "APIServer"


def setting(name: str, default: float = 0) -> float:
    return float(os.environ.get(f"SIM_{name}") or default)


def gib(size: float) -> float:
    return round(size / 2**30, 2)


def set_role(role: str) -> None:
    global _role
    _role = role
    set_title(f"VLLM::{role}")


def say(text: str) -> None:
    with suppress(OSError):
        os.write(1, "".join(f"({_role} pid={os.getpid()}) {line}\n" for line in text.splitlines()).encode())


def log(source: str, text: str, level: str = "INFO") -> None:
    say("".join(f"{level} {time.strftime('%m-%d %H:%M:%S')} [{source}] {line}\n" for line in text.splitlines()))


def log_exception(source: str, headline: str) -> None:
    log(source, f"{headline}\n{traceback.format_exc()}", "ERROR")


@cache  # a forked child inherits this, and loads none
def load_plugins() -> None:
    """In vLLM's order: import every plugin, skipping those that fail, and only then call each."""
    allowed = os.environ.get("VLLM_PLUGINS")
    loaded = {}
    for plugin in entry_points(group="vllm.general_plugins"):
        if allowed is None or plugin.name in allowed.split(","):
            try:
                loaded[plugin.name] = plugin.load()
            except Exception:
                log_exception("__init__.py:64", f"Failed to load plugin {plugin.name}")
    for register in loaded.values():
        register()


def leave_fixed_stray() -> None:
    if size := int(setting("STRAY_MIB") * MIB):
        cuda.take(0, size)


def crash_if_guarded() -> None:
    if os.environ.get("SIM_CRASH_WITH_GUARD") and "sidecar_guard" in sys.modules:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def set_up_child(role: str) -> None:
    cuda.gpus.register_engine()
    set_role(role)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _stop_child)


def _stop_child(*_: object) -> NoReturn:
    """The signal may come from the parent, or to the whole group at once."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children = multiprocessing.active_children()
    for child in children:
        child.terminate()
    time.sleep(setting("STOP_SECONDS") + setting("LINGER_SECONDS"))
    for child in children:
        child.join()
    os._exit(0)


class ChildFailed(RuntimeError):
    __module__ = "builtins"


class Children:
    """Child processes, each of which runs `answer_calls` on the `pipe` that it is given."""

    def __init__(self) -> None:
        self.processes: list[Any] = []
        self._pipes: list[Connection] = []

    def start(self, name: str, target: Callable[..., None], **arguments: object) -> None:
        context: Any = multiprocessing.get_context(os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn"))
        ours, theirs = context.Pipe()
        process = context.Process(target=target, name=name, kwargs={**arguments, "pipe": theirs})
        process.start()
        theirs.close()
        self.processes.append(process)
        self._pipes.append(ours)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Calls the method in all children at once, and waits for each."""
        try:
            for pipe in self._pipes:
                pipe.send((method, arguments))
            return [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError):
            raise ChildFailed("a background process ended. See stack trace for root cause.") from None

    def sentinels(self) -> list[int]:
        return [process.sentinel for process in self.processes]

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def answer_calls(pipe: Connection, target: object, sentinels: list[int]) -> None:
    """Returns when the parent is gone. Raises if one of this process's own children ends."""
    while pipe in wait([pipe, *sentinels]):
        try:
            method, arguments = pipe.recv()
        except (EOFError, OSError):
            return
        answer = getattr(target, method)(*arguments)
        with suppress(BrokenPipeError):
            pipe.send(answer)
    raise ChildFailed("Worker proc died unexpectedly, shutting down executor.")
