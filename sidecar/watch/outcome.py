"""How a launch ended. Only evidence makes a failure, since the planner blames its own changes for one."""

from msgspec import Struct

from sidecar.core.records import Cause, Outcome

FAILURES: tuple[Outcome, ...] = ("failed_start", "crashed")


class Ending(Struct, kw_only=True):
    was_ready: bool
    was_watched: bool  # its leader was seen alive
    cause: Cause | None  # in its log
    has_error: bool  # shortly before the end its log showed an error, whether or not the cause is known
    was_asked_to_stop: bool  # before any such error
    was_signalled: bool  # its log shows a signal, or llama-swap went straight on to another model
    timed_out: bool  # it lasted as long as llama-swap waits for a start
    dropped_out: bool  # llama-swap showed it as ready and then as stopped, and never as stopping


def judge(ending: Ending) -> tuple[Outcome, Cause | None]:
    """llama-swap's states cannot tell a start that was stopped from one that failed, so that takes the log."""
    cause = ending.cause
    if cause == "cuda_error" and ending.was_asked_to_stop:  # ranks that are torn down complain about each other
        cause = None
    if cause == "port_in_use" or (cause and cause != "timeout" and not ending.was_ready):
        return "failed_start", cause
    was_stopped = ending.was_asked_to_stop or ending.was_signalled
    if ending.was_ready:
        if cause in ("out_of_memory", "cuda_error"):
            return "crashed", cause
        if ending.dropped_out and not ending.was_asked_to_stop and (ending.has_error or not was_stopped):
            return "crashed", "unknown"
        return "stopped" if ending.was_watched else "unseen", None
    if cause == "timeout" or ending.timed_out:
        return "cancelled", "timeout"
    if ending.has_error and not was_stopped:
        return "failed_start", "unknown"
    return "cancelled" if ending.was_watched else "unseen", None
