"""The demo's story. Each figure that it tells comes from the daemon's status or from the engine's log."""

import math
import time
from contextlib import suppress
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from sidecar.cli.demo.stage import MODEL, Interrupted, Stage
from sidecar.cli.status_view import alerts_view, gpus_view, total_of
from sidecar.core.records import LaunchRecord
from sidecar.core.status import Status
from sidecar.core.text import printable
from sidecar.core.units import MIB, size_text

INDENT = 3
LEAKING_RANK = 3
LEAK_MIB_A_SECOND = 23
LEAK_STEP_SECONDS = 0.25
LEFT_BY_THE_LEAK = 32 * MIB  # it stops short of ending the engine
REFUSED_STEP_SECONDS = 1.5  # so that even on a busy machine the daemon sees every stray before the refusal


class Pace(NamedTuple):
    step: float  # seconds for each step of an engine's start
    linger: float  # and before each scene


QUICK = Pace(step=0.2, linger=0)
WATCHABLE = Pace(step=0.75, linger=5)


class Story:
    def __init__(self, stage: Stage, console: Console, pace: Pace) -> None:
        self._stage, self._console, self._pace = stage, console, pace

    def open(self) -> None:
        gpus = self._stage.status_when(lambda status: status.gpus, "the GPUs").gpus
        self._say(
            f"The host has {len(gpus)} x {gpus[0].name}, with {size_text(gpus[0].total)} each. Its vLLM has a plugin "
            "that uses CUDA before a card has been chosen. llama-swap's entry for the model is:"
        )
        self._say(self._stage.command, "cyan")

    def give_the_memory_back(self) -> None:
        self._refused()
        self._inputs("2. The plan, with the guard off", f"sidecar plan {MODEL}")
        self._stage.show_plan()
        self._inputs("3. Fitted: a lower value", f"sidecar exec --model {MODEL} -- vllm serve ...")
        fitted = self._served()
        self._say(
            f"But {size_text(total_of(fitted.gpus, 'stray'))} of strays on one card leave "
            f"{size_text(total_of(fitted.gpus, 'idle'))} idle on the others.",
            "yellow",
        )
        self._inputs("4. The guard, on as it is by default", f"sidecar exec --model {MODEL} -- vllm serve ...")
        self._stage.set_guard("auto")
        guarded = self._served()
        before, after = (_latest(status).seen.kv_tokens or 0 for status in (fitted, guarded))
        if total_of(guarded.gpus, "stray") or after <= before:
            raise self._stage.engine_fault("the guard gave no memory back")
        returned = sum(total_of(fitted.gpus, kind) - total_of(guarded.gpus, kind) for kind in ("stray", "idle"))
        self._say(f"No stray is left: {size_text(returned)} is back, and {after - before:,} more KV tokens.", "green")

    def leak(self) -> None:
        stage = self._stage
        self._inputs("5. A leak")
        self._say(
            f"The worker on GPU{LEAKING_RANK} now takes {LEAK_MIB_A_SECOND} MiB a second. It takes the daemon about a "
            "minute to tell that from a warm-up."
        )
        began, taken = time.monotonic(), 0

        def leak_until_reported(status: Status) -> bool:
            nonlocal taken
            stage.pause(LEAK_STEP_SECONDS)
            spare = (stage.host.ledger.free(LEAKING_RANK) - LEFT_BY_THE_LEAK) // MIB
            step = min(int((time.monotonic() - began) * LEAK_MIB_A_SECOND) - taken, spare)
            stage.ask_engine(f"/sim/grow?rank={LEAKING_RANK}&mib={step}")
            taken += step
            return any(alert.kind == "growth" for alert in status.alerts)

        self._show(alerts_view(stage.status_when(leak_until_reported, "the leak's alert").alerts))

    def stay(self) -> None:
        """Until a signal, which is then the normal end."""
        with suppress(Interrupted):
            self._stage.pause(math.inf)

    def _refused(self) -> None:
        self._inputs(
            "1. Unaided: the sidecar only watches", f"sidecar exec --model {MODEL} --mode observe -- vllm serve ..."
        )
        seen = _latest(self._launched(REFUSED_STEP_SECONDS, "--mode", "observe")).seen
        if seen.cause != "refused" or not seen.strays:
            raise self._stage.engine_fault("the unaided launch was not refused for its strays")
        self._say("vLLM refuses to start:", "red")
        self._say(seen.detail or "", "dim")
        cards = ", ".join(str(gpu) for gpu in sorted({stray.gpu for stray in seen.strays}))
        self._say(
            f"The daemon saw why: {len(seen.strays)} of vLLM's own processes held a stray context on GPU{cards}, "
            f"{size_text(sum(stray.bytes for stray in seen.strays))} in all."
        )

    def _served(self) -> Status:
        started = self._launched(self._pace.step)
        if _latest(started).seen.outcome:
            raise self._stage.engine_fault("the corrected launch did not come up")
        for line in self._stage.engine_log.read_text(errors="replace").splitlines():
            if line.startswith("sidecar: "):
                self._say(line, "dim")
        self._stage.ask_engine("/v1/completions", b'{"prompt": "Hello", "max_tokens": 8}')
        status = self._stage.status_when(self._shows_the_engine_at_work, "the engine's figures")
        self._show_gpus(status)
        seen = _latest(status).seen
        self._say(f"It serves a completion at {seen.utilization:g}, with {seen.kv_tokens:,} KV tokens.")
        return status

    def _shows_the_engine_at_work(self, status: Status) -> bool:
        seen = _latest(status).seen
        is_current = all(gpu.free == self._stage.host.ledger.free(gpu.index) for gpu in status.gpus)
        return bool(is_current and seen.utilization and seen.kv_tokens)

    def _launched(self, step_seconds: float, *options: str) -> Status:
        """The status once the launch is ready, or over."""
        self._stage.stop_engine()
        pid = self._stage.launch(step_seconds, *options)

        def is_settled(status: Status) -> bool:
            model = status.models.get(MODEL)
            if not model or not model.launch or model.launch.leader.pid != pid:
                return False
            return model.state == "ready" or model.launch.seen.ended is not None

        return self._stage.status_when(is_settled, "the launch")

    def _inputs(self, title: str, command: str | None = None) -> None:
        self._stage.pause(self._pace.linger)
        self._console.print(Text(f"\n{title}", "bold"))
        if command:
            self._say(f"$ {command}", "cyan")

    def _show_gpus(self, status: Status) -> None:
        self._show(gpus_view(status.gpus, self._console.width - INDENT))

    def _show(self, view: RenderableType) -> None:
        self._console.print(Padding(view, (1, 0, 1, INDENT), expand=False))

    def _say(self, text: str, style: str = "") -> None:
        self._console.print(Padding(Text(printable(text), style), (0, 0, 0, INDENT), expand=False))


def _latest(status: Status) -> LaunchRecord:
    launch = status.models[MODEL].launch
    assert launch is not None
    return launch
