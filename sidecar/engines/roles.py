"""What an engine's process does, going by its title, by the 15 characters of it in `comm`, or by its name in a log."""

import re

from sidecar.core.records import Role
from sidecar.engines.registry import ENGINES

_TITLES = [(starts, role) for engine in ENGINES for role, starts in engine.process_titles.items()]


def role_of(process_name: str, is_leader: bool) -> Role:
    """`is_leader`: the process that runs the engine's command. In vLLM and SGLang that is the API server."""
    name = process_name.lower()
    if process_name == "Worker":
        return "worker"
    for starts, role in _TITLES:
        if name.startswith(starts):
            return role
    return "api_server" if is_leader or name == "vllm" else "other"


def is_stage_or_replica(process_name: str) -> bool:
    """Whether the launch of this worker has pipeline or data parallelism."""
    return "_PP" in process_name or "_DP" in process_name


def rank_of(process_name: str) -> int | None:
    """A worker's place among the launch's GPUs; None where its name alone does not settle that."""
    if role_of(process_name, is_leader=False) != "worker":
        return None
    if numbered := re.match(r"VllmWorker(?:-| rank=)(\d{1,4})\b", process_name):
        return int(numbered[1])
    places = {group: int(place) for group, place in re.findall(r"_(DP|PP|PCP|TP)(\d{1,4})", process_name)}
    if not places:
        return None
    *outer, innermost = places.values()
    cut_short = len(process_name) == 15 and "::" in process_name
    return None if any(outer) or cut_short else innermost
