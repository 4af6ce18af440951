"""Guesses the roles of a vLLM launch's processes that have no title, or none yet, from where they hold memory."""

from collections.abc import Mapping, Sequence

from sidecar.core.readings import Holder
from sidecar.core.records import Role
from sidecar.core.units import GIB, MIB

SMALLEST_CONTEXT = 64 * MIB  # anything less is a mapping of a peer's buffers, or a context that has only begun
LOADED = 4 * GIB  # no bare context is this large

Places = Mapping[int, Mapping[int, Holder]]  # by PID and GPU


def is_context(holder: Holder) -> bool:
    return (holder.bytes or 0) >= SMALLEST_CONTEXT


def guess_roles(gpus: Sequence[int], places: Places, roles: Mapping[int, Role]) -> dict[int, Role] | None:
    """One process computes on each card, and the engine core is older than they are. None until each card has one."""

    def is_loaded(pid: int) -> bool:
        return any((holder.bytes or 0) >= LOADED for holder in places[pid].values())

    def is_on(pid: int, gpu: int) -> bool:
        return gpu in places[pid] and is_context(places[pid][gpu])

    cores = [pid for pid in places if roles.get(pid) == "engine_core"]
    if len(cores) == len(gpus) and not any(is_loaded(pid) for pid in places if pid not in cores):
        return {}  # with a core for each card, an untitled child is more likely a compiler than a worker
    spare = {pid for pid in places if roles.get(pid) != "api_server" or is_loaded(pid)}
    if len(spare) < 2:
        return None
    ranks = []
    for gpu in reversed(gpus):  # strays gather on the first card, so that one gets who is left
        if not (there := [pid for pid in spare if is_on(pid, gpu)]):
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
