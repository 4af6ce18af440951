"""Decides how a launch ended, from llama-swap's states and its log.

A launch counts as failed only on evidence, because the planner withdraws its changes after a failure.
"""

from collections.abc import Mapping

from msgspec import Struct

from sidecar.core.records import Cause, Outcome

ACTIVE = ("starting", "ready")


class SwapView:
    """llama-swap's state of one launch. States are by model and lag, so a stop counts only after a running state."""

    def __init__(self, model: str) -> None:
        self.state: str | None = None
        self.has_run = False
        self.stop_asked: float | None = None  # uptime
        self.vanished = False
        self.was_swapped_out = False  # another model was starting as this one stopped
        self._model = model

    def update(self, states: Mapping[str, str] | None, now: float, *, is_alive: bool, is_ready: bool) -> None:
        before, self.state = self.state, None if states is None else states.get(self._model, "stopped")
        if states is None or self.state == before:
            return
        if self.state in ACTIVE:
            self.has_run = True
            if is_alive and (self.state == "ready" or not is_ready):
                self.stop_asked, self.was_swapped_out = None, False
            return
        if not self.has_run:
            return
        self.was_swapped_out = "starting" in states.values()
        if is_alive or self.state != "stopped":  # a reload shows every model as stopped before it stops them
            self.ask_to_stop(now)
        else:
            self.vanished = before == "ready" and not self.was_swapped_out

    def ask_to_stop(self, now: float) -> None:
        if self.stop_asked is None:
            self.stop_asked = now


class EndSigns(Struct, kw_only=True):
    was_ready: bool
    was_watched: bool  # its leader was seen alive
    cause: Cause | None  # in its log
    has_error: bool  # shortly before the end its log showed an error, whether or not the cause is known
    was_asked_to_stop: bool  # before any such error
    was_signalled: bool  # its log shows a signal, or llama-swap went straight on to another model
    timed_out: bool  # it lasted as long as llama-swap waits for a start
    vanished: bool  # llama-swap showed it as ready and then as stopped, and never as stopping


def judge(signs: EndSigns) -> tuple[Outcome, Cause | None]:
    """llama-swap's states cannot tell a start that was stopped from one that failed, so the log decides."""
    cause = signs.cause
    if cause == "cuda_error" and signs.was_asked_to_stop:  # ranks log CUDA errors when their peers are stopped
        cause = None
    if cause == "port_in_use" or (cause and cause != "timeout" and not signs.was_ready):
        return "failed_start", cause
    was_stopped = signs.was_asked_to_stop or signs.was_signalled
    if signs.was_ready:
        if cause in ("out_of_memory", "cuda_error"):
            return "crashed", cause
        if signs.vanished and not signs.was_asked_to_stop and (signs.has_error or not was_stopped):
            return "crashed", "unknown"
        return "stopped" if signs.was_watched else "unseen", None
    if cause == "timeout" or signs.timed_out:
        return "cancelled", "timeout"
    if signs.has_error and not was_stopped:
        return "failed_start", "unknown"
    return "cancelled" if signs.was_watched else "unseen", None
