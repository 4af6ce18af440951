"""From a launch that failed for lack of memory to the reason, and to what the user can change."""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from sidecar.core.records import FailedIn, LaunchRecord, OutsideCause, Seen
from sidecar.core.units import GIB

ShortageKind = Literal[
    FailedIn,  # it ran out of memory at that stage
    "any_stage",
    "fixed_cache",
    "refused",
    "unbalanced",
    "no_cache",
    "state_cache",
    "sequences",
    "context",
    "known_context",
]

AFTER_A_FAILED_WAKE = (
    "Stop the engine itself, so that the next request starts it afresh: a second wake may fail, or leave it broken."
)
_MAKE_ROOM = "Free memory on its GPUs, or make it need less."
# The reason, the cure for an engine that words none of its own, and whether another value may help.
_SHORTAGES: dict[ShortageKind, tuple[str, str, bool]] = {
    "weights": (
        "it ran out of GPU memory while it loaded the weights",
        "Free memory on its GPUs, or load fewer weights on each: use a smaller quantisation, or more GPUs.",
        False,
    ),
    "sizing": ("it ran out of GPU memory after it had loaded the weights", _MAKE_ROOM, False),
    "kv_cache": ("it ran out of GPU memory for the KV cache", _MAKE_ROOM, True),
    "warm_up": ("it ran out of GPU memory while it warmed up", _MAKE_ROOM, True),
    "serving": ("it ran out of GPU memory while it served", _MAKE_ROOM, True),
    "any_stage": ("it ran out of GPU memory", _MAKE_ROOM, True),
    "wake": (
        "it ran out of GPU memory as it woke",
        AFTER_A_FAILED_WAKE,
        False,
    ),
    "fixed_cache": (
        "it ran out of GPU memory beside a KV cache of a fixed size",
        "Lower {cache_flag}, or remove it. No value changes a fixed cache.",
        False,
    ),
    "refused": (
        "less memory was free than its value asks for",
        "Lower its value, or free memory on its GPUs.",
        True,
    ),
    "unbalanced": ("free memory differs too much between its GPUs", "Free the fuller card, or use other GPUs.", False),
    "no_cache": (
        "no memory was left for any KV cache",
        "Give it more memory, or load fewer weights. A shorter context cures nothing.",
        True,
    ),
    "state_cache": (
        "too little memory was left for the state of its requests",
        "Let it run fewer requests at once, or give it more memory.",
        True,
    ),
    "sequences": (
        "it has Mamba cache blocks for only {sequences} sequences, which is fewer than it is set to run",
        "Let it run at most {sequences} requests at once, or give it more memory.",
        True,
    ),
    "context": ("the KV cache is too small for its context", "Shorten the context, or give it more memory.", True),
    "known_context": (
        "the KV cache is too small for its context, and holds about {context:,} tokens",
        "Shorten the context to {context:,} tokens, or give it more memory.",
        True,
    ),
}
# The reason and the cure where the error names a cause that has nothing to do with the GPUs.
OUTSIDE_CAUSES: dict[OutsideCause, tuple[str, str]] = {
    "network": ("a network request failed", "Check the host's connection, or download the model beforehand."),
    "disk": ("a disk is full, read-only or failing", "Check the disks of the model's files, its caches and /dev/shm."),
    "missing_module": ("a module or library could not be loaded", "Install or repair it where the engine runs."),
    "host_memory": ("the host ran out of RAM", "Free RAM, or raise the memory limit of its container or service."),
    "permission": ("it was denied access to a file", "Give the account that runs llama-swap access to that file."),
}
_REFUSAL = re.compile(r"\(([0-9]+\.?[0-9]*)/[0-9.]+ GiB\) on startup .*?\([0-9.]+, ([0-9]+\.?[0-9]*) GiB\)")
_SEQUENCES = re.compile(r"max_num_seqs \(([0-9]{1,9})\) exceeds")
_OF_STATE = re.compile(r"state cache|SWA pool")


class Failure(Struct, kw_only=True):
    reason: str  # a clause
    cure: str  # sentences about what the user can change; never a promise about a plan
    short: int | None  # bytes that a rank lacked at least, where the log shows that
    gpu: int | None  # where the log names the device
    value_may_help: bool


def explain_failure(
    record: LaunchRecord, cures: Mapping[ShortageKind, str], cache_flags: tuple[str, ...]
) -> Failure | None:
    seen = record.seen
    written = " ".join([*record.argv, record.setup.get("flags", "")]).replace("_", "-")
    fixing = [flag for flag in cache_flags if flag.removeprefix("--") in written] or cache_flags[: seen.fixed_cache]
    if not (shortage := _shortage(seen, is_fixed=bool(fixing))):
        return None
    reason, cure, value_may_help = _SHORTAGES[shortage]
    cure = cures.get(shortage, cure)
    if fixing and seen.cause == "kv_too_small":
        cure, value_may_help = "Raise {cache_flag}, or remove it.", False
        cure += " A context of {context:,} tokens would fit as it is." if seen.fitting_context else ""
    figures = {
        "context": seen.fitting_context,
        "sequences": seen.fitting_sequences,
        "cache_flag": next(iter(fixing), ""),
    }
    least = f" It asks for a value above {seen.least_value:g}." if seen.least_value and seen.least_value < 1 else ""
    gpus, device = record.gpus or [], seen.failed_device
    return Failure(
        reason=reason.format(**figures),
        cure=cure.format(**figures) + least,
        short=_short(seen),
        gpu=gpus[device] if device is not None and device < len(gpus) else None,
        value_may_help=value_may_help,
    )


def _shortage(seen: Seen, *, is_fixed: bool) -> ShortageKind | None:
    detail = seen.detail or ""
    match seen.cause:
        case "refused" | "unbalanced":
            return seen.cause
        case "out_of_memory" if is_fixed and seen.failed_in not in ("weights", "sizing", "wake"):
            return "fixed_cache"
        case "out_of_memory":
            return seen.failed_in or "any_stage"
        case "kv_too_small" if seen.fitting_sequences:
            return "sequences"
        case "kv_too_small" if seen.fitting_context:
            return "known_context"
        case "kv_too_small" if _OF_STATE.search(detail):
            return "state_cache"
        case "kv_too_small":
            has_cache = (seen.kv_bytes is None or seen.kv_bytes > 0) and (not detail or "max seq len" in detail)
            return "context" if has_cache else "no_cache"
    return None


def _short(seen: Seen) -> int | None:
    if seen.cause == "refused":
        figures = _REFUSAL.search(seen.detail or "")
        short = round((float(figures[2]) - float(figures[1])) * GIB) if figures else 0
    elif seen.cause == "out_of_memory":
        short = (seen.failed_allocation or 0) - seen.failed_free if seen.failed_free is not None else 0
    elif seen.fitting_sequences and (wanted := _SEQUENCES.search(seen.detail or "")):
        short = (seen.kv_bytes or 0) * (int(wanted[1]) - seen.fitting_sequences) // seen.fitting_sequences
    else:
        short = (seen.context_bytes or 0) - (seen.kv_bytes or 0)
    return short if short > 0 else None
