"""What llama-swap's states say about one launch."""

from collections.abc import Mapping

ACTIVE = ("starting", "ready")


class SwapView:
    """States are by model and lag a little, so a launch takes no stop to heart until it has been shown as running."""

    def __init__(self, model: str) -> None:
        self.state: str | None = None
        self.has_run = False
        self.stop_asked: float | None = None  # uptime
        self.dropped_out = False
        self.gave_way = False  # another model was starting as this one stopped
        self._model = model

    def update(self, states: Mapping[str, str] | None, now: float, *, is_alive: bool, is_ready: bool) -> None:
        before, self.state = self.state, None if states is None else states.get(self._model, "stopped")
        if states is None or self.state == before:
            return
        if self.state in ACTIVE:
            self.has_run = True
            if is_alive and (self.state == "ready" or not is_ready):
                self.stop_asked, self.gave_way = None, False
            return
        if not self.has_run:
            return
        self.gave_way = "starting" in states.values()
        if is_alive or self.state != "stopped":  # a reload shows every model as stopped before it stops them
            self.ask_to_stop(now)
        else:
            self.dropped_out = before == "ready" and not self.gave_way

    def ask_to_stop(self, now: float) -> None:
        if self.stop_asked is None:
            self.stop_asked = now
