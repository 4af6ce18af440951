"""`sidecar demo`: the product on a simulated host."""

import argparse
import math
import secrets
import time
from contextlib import suppress
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from sidecar.cli import output
from sidecar.cli.demo_host import CARDS, COMPANIONS, MODEL, DemoFailed, DemoHost, Interrupted, demo_host
from sidecar.cli.status_view import alerts_view, gpus_view, total_of
from sidecar.core.errors import InputError
from sidecar.core.records import LaunchRecord
from sidecar.core.status import Status
from sidecar.core.text import printable
from sidecar.core.units import MIB, size_text
from sidecar.daemon.access import is_loopback, parse_address

ANY_FREE_PORT = "127.0.0.1:0"
WIDEST = 110  # columns
INDENT = 3
LEAKING_RANK = 3
LEAK_MIB_A_SECOND = 23
LEAK_STEP_SECONDS = 0.25
LEFT_BY_THE_LEAK = 32 * MIB  # it stops short of ending the engine
_PROMPT = b'{"prompt": "Hello", "max_tokens": 8}'
REFUSED_STEP_SECONDS = 1.5  # so that even on a busy machine the daemon sees every stray before the refusal


class Pace(NamedTuple):
    step: float  # seconds for each step of an engine's start
    pause: float  # seconds before each step of the demo


QUICK = Pace(step=0.2, pause=0)
WATCHABLE = Pace(step=0.75, pause=5)


def demo_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--serve", action="store_true", help="show it on the status page, add a leak, and stay up")
    parser.add_argument("--listen", metavar="HOST:PORT", help="where to serve the page; a free local port by default")


def demo_run(arguments: argparse.Namespace) -> int:
    if arguments.listen is not None and not arguments.serve:
        raise InputError("--listen needs --serve")
    listen = ANY_FREE_PORT if arguments.listen is None else arguments.listen
    token = None if is_loopback(parse_address(listen).host) else secrets.token_hex(12)
    console = output.console()
    console.width = min(console.width, WIDEST)
    console.print("Simulated: the GPUs and engines are stand-ins. The sidecar's commands are real.", style="bold")
    try:
        with demo_host(CARDS, token) as host:
            host.add_big_model()
            host.start_daemon(listen)
            demo = Demo(host, console, WATCHABLE if arguments.serve else QUICK)
            if arguments.serve:
                demo.run_with_page()
                return 0
            demo.run_stray_contexts()
        with demo_host(1) as host:
            host.add_companions()
            Demo(host, console, QUICK).run_sharing()
        console.print("\nThat was simulated. `sidecar demo --serve` shows the first host on the status page.")
        console.print("`sidecar plan` shows what your own models would gain, and changes nothing.")
    except Interrupted as interruption:
        return 128 + interruption.number
    except DemoFailed as fault:
        lines = map(printable, f"sidecar: the demo stopped: {fault}".splitlines())
        output.console(stderr=True).print("\n".join(lines), soft_wrap=True)
        return 1
    return 0


class Demo:
    """The numbered steps. Every figure shown comes from the daemon's status, an engine's log or the simulated cards."""

    def __init__(self, host: DemoHost, console: Console, pace: Pace) -> None:
        self._host, self._console, self._pace = host, console, pace

    def run_stray_contexts(self) -> None:
        gpus = self._host.status_when(lambda status: status.gpus, "the GPUs").gpus
        self._print(
            f"The host has {len(gpus)} x {gpus[0].name}, with {size_text(gpus[0].total)} each. Its vLLM has a plugin "
            "that uses CUDA before a card has been chosen. llama-swap's entry for the model is:"
        )
        self._print(self._host.commands[MODEL], "cyan")
        self._refused()
        self._heading("2. The plan, with the guard off", f"sidecar plan {MODEL}")
        self._host.show_plan(MODEL)
        self._heading("3. Fitted: a lower value", f"sidecar exec --model {MODEL} -- vllm serve ...")
        fitted = self._served()
        self._print(
            f"But {size_text(total_of(fitted.gpus, 'stray'))} of strays on one card leave "
            f"{size_text(total_of(fitted.gpus, 'idle'))} idle on the others.",
            "yellow",
        )
        self._heading("4. The guard, on as it is by default", f"sidecar exec --model {MODEL} -- vllm serve ...")
        self._host.set_guard("auto")
        guarded = self._served()
        before, after = (_latest(status).seen.kv_tokens or 0 for status in (fitted, guarded))
        if total_of(guarded.gpus, "stray") or after <= before:
            raise self._host.engine_fault("the guard gave no memory back")
        returned = sum(total_of(fitted.gpus, kind) - total_of(guarded.gpus, kind) for kind in ("stray", "idle"))
        self._print(f"No stray is left: {size_text(returned)} is back, and {after - before:,} more KV tokens.", "green")

    def run_sharing(self) -> None:
        host, (first, second, *_) = self._host, COMPANIONS
        self._heading("5. Another host: three models are meant to run together on one card")
        for model, command in host.commands.items():
            self._print(f"{model}: {command}", "cyan")
        self._start(first, "--mode", "observe")
        self._print(f"Unaided, {first} takes {self._use_text()} of the card, and {second} is refused:", "red")
        host.launch(second, 0, "--mode", "observe")
        if host.comes_up(second) or not (refusals := host.log_lines("ValueError: Free memory")):
            raise host.engine_fault("the second unaided launch was not refused")
        self._print(refusals[0].partition("ValueError: ")[2], "dim")
        host.stop_engines()
        self._heading("6. The plan divides the card", "sidecar plan")
        host.show_plan()
        self._heading("7. Each is held to its share, so they start in any order")
        for order in (list(COMPANIONS), list(COMPANIONS)[::-1]):
            for model in order:
                self._start(model)
                if order[0] == first:
                    self._print_wrapper_lines()
            for model in order:
                host.ask_engine(model, "/v1/completions", _PROMPT)
            self._print(f"Started as {', '.join(order)}: all serve, with {self._use_text()} of the card.", "green")
            host.stop_engines()

    def _start(self, model: str, *options: str) -> None:
        self._host.launch(model, 0, *options)
        if not self._host.comes_up(model):
            raise self._host.engine_fault(f"{model} did not come up")

    def _use_text(self) -> str:
        gpus = self._host.sim.gpus
        return f"{1 - gpus.free(0) / gpus.cards[0].total:.0%}"

    def _print_wrapper_lines(self) -> None:
        for line in self._host.log_lines("sidecar: "):
            if line.startswith("sidecar: "):
                self._print(line, "dim")

    def run_with_page(self) -> None:
        """Stays up until a signal, which is then the normal end."""
        page = f"{self._host.url}/" + (f" (its token is {self._host.token})" if self._host.token else "")
        self._console.print(f"\nOpen the page at {page}\n", style="bold green")
        self.run_stray_contexts()
        self._leak()
        self._console.print(f"\nThe simulated host stays up until Ctrl-C, at {page}", style="bold green")
        with suppress(Interrupted):
            self._host.pause(math.inf)

    def _leak(self) -> None:
        host = self._host
        self._heading("5. A leak")
        self._print(
            f"The worker on GPU{LEAKING_RANK} now takes {LEAK_MIB_A_SECOND} MiB a second. It takes the daemon about a "
            "minute to tell that from a warm-up."
        )
        began, taken = time.monotonic(), 0

        def leak_until_reported(status: Status) -> bool:
            nonlocal taken
            host.pause(LEAK_STEP_SECONDS)
            spare = (host.sim.gpus.free(LEAKING_RANK) - LEFT_BY_THE_LEAK) // MIB
            step = min(int((time.monotonic() - began) * LEAK_MIB_A_SECOND) - taken, spare)
            host.ask_engine(MODEL, f"/sim/grow?rank={LEAKING_RANK}&mib={step}")
            taken += step
            return any(alert.kind == "growth" for alert in status.alerts)

        self._show(alerts_view(host.status_when(leak_until_reported, "the leak's alert").alerts))

    def _refused(self) -> None:
        self._heading(
            "1. Unaided: the sidecar only watches", f"sidecar exec --model {MODEL} --mode observe -- vllm serve ..."
        )
        seen = _latest(self._launched(REFUSED_STEP_SECONDS, "--mode", "observe")).seen
        if seen.cause != "refused" or not seen.strays:
            raise self._host.engine_fault("the unaided launch was not refused for its strays")
        self._print("vLLM refuses to start:", "red")
        self._print(seen.detail or "", "dim")
        cards = ", ".join(str(gpu) for gpu in sorted({stray.gpu for stray in seen.strays}))
        self._print(
            f"The daemon saw why: {len(seen.strays)} of vLLM's own processes held a stray CUDA context on GPU{cards}, "
            f"{size_text(sum(stray.bytes for stray in seen.strays))} in all."
        )

    def _served(self) -> Status:
        started = self._launched(self._pace.step)
        if _latest(started).seen.outcome:
            raise self._host.engine_fault("the corrected launch did not come up")
        self._print_wrapper_lines()
        self._host.ask_engine(MODEL, "/v1/completions", _PROMPT)
        status = self._host.status_when(self._has_current_figures, "the engine's figures")
        self._show(gpus_view(status.gpus, self._console.width - INDENT))
        seen = _latest(status).seen
        self._print(f"It serves a completion at {seen.utilization:g}, with {seen.kv_tokens:,} KV tokens.")
        return status

    def _has_current_figures(self, status: Status) -> bool:
        seen = _latest(status).seen
        is_current = all(gpu.free == self._host.sim.gpus.free(gpu.index) for gpu in status.gpus)
        return bool(is_current and seen.utilization and seen.kv_tokens)

    def _launched(self, step_seconds: float, *options: str) -> Status:
        """The status once the launch is ready, or over."""
        self._host.stop_engines()
        pid = self._host.launch(MODEL, step_seconds, *options)

        def is_settled(status: Status) -> bool:
            model = status.models.get(MODEL)
            if not model or not model.launch or model.launch.leader.pid != pid:
                return False
            return model.state == "ready" or model.launch.seen.ended is not None

        return self._host.status_when(is_settled, "the launch")

    def _heading(self, title: str, command: str | None = None) -> None:
        self._host.pause(self._pace.pause)
        self._console.print(Text(f"\n{title}", "bold"))
        if command:
            self._print(f"$ {command}", "cyan")

    def _show(self, view: RenderableType) -> None:
        self._console.print(Padding(view, (1, 0, 1, INDENT), expand=False))

    def _print(self, text: str, style: str = "") -> None:
        self._console.print(Padding(Text(printable(text), style), (0, 0, 0, INDENT), expand=False))


def _latest(status: Status) -> LaunchRecord:
    launch = status.models[MODEL].launch
    assert launch is not None
    return launch
