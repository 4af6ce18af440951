"""What the watcher asks of the daemon, which does all the waiting and the network."""

from msgspec import Struct

from sidecar.core.records import LaunchRecord


class Poll(Struct, frozen=True):
    launch: int
    url: str  # complete, and the engine's own: never a route of llama-swap


class Wants(Struct, kw_only=True):
    """`fast` and `logs` are states. The lists hold what is due now; what goes unanswered comes up again later."""

    fast: bool = False  # a launch is starting: sample several times a second
    logs: set[str] = set()  # models whose log stream should be open
    health: list[Poll] = []  # answer with `Watcher.health_answer`
    metrics: list[Poll] = []  # `Watcher.engine_report`
    containers: list[LaunchRecord] = []  # `Watcher.found_containers`
    plans: list[LaunchRecord] = []  # `Watcher.fresh_plan`, from a dry run of the record's model
