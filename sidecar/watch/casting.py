"""Guesses the roles of a vLLM launch's processes that have no title, or none yet, from where they hold memory."""

from collections.abc import Mapping, Sequence

from sidecar.core.readings import Holder
from sidecar.core.records import Role
from sidecar.core.units import GIB

LOADED = 4 * GIB  # no bare context is this large

Places = Mapping[int, Mapping[int, Holder]]  # by PID and GPU


def guess_roles(gpus: Sequence[int], places: Places, roles: Mapping[int, Role]) -> dict[int, Role] | None:
    """One process computes on each card, and the engine core is older than they are. None until each card has one."""

    def is_loaded(pid: int) -> bool:
        return any((holder.bytes or 0) >= LOADED for holder in places[pid].values())

    spare = {pid for pid in places if roles.get(pid) != "api_server" or is_loaded(pid)}
    if len(spare) < 2:
        return None
    ranks = []
    for gpu in reversed(gpus):  # strays gather on the first card, so that one gets who is left
        if not (there := [pid for pid in spare if gpu in places[pid]]):
            return None
        ranks.append(max(there, key=lambda pid: (is_loaded(pid), roles.get(pid) == "worker", pid)))
        spare.remove(ranks[-1])
    if any(roles.get(pid) == "api_server" for pid in ranks):  # as in old releases, where it is the first rank
        return {}
    untitled = {pid for pid in places if roles.get(pid, "other") == "other"}
    guesses: dict[int, Role] = dict.fromkeys(untitled.intersection(ranks), "worker")
    if "engine_core" not in roles.values() and (left := [pid for pid in spare & untitled if not is_loaded(pid)]):
        guesses[min(left)] = "engine_core"
    return guesses
