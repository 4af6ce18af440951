"""Finds the memory that a launch's processes hold on cards where they do not compute."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import structs

from sidecar.core.readings import Holder
from sidecar.core.records import LaunchRecord, Role, Stray
from sidecar.core.units import GIB, MIB
from sidecar.engines.registry import engine_for
from sidecar.engines.roles import rank_of

SMALLEST_CONTEXT = 64 * MIB  # anything less is a mapping of a peer's buffers, or a context that has only begun
LOADED = 4 * GIB  # no bare context is this large

Places = Mapping[int, Mapping[int, Holder]]  # by PID and GPU


def is_context(holder: Holder) -> bool:
    return (holder.bytes or 0) >= SMALLEST_CONTEXT


def guess_roles(gpus: Sequence[int], places: Places, roles: Mapping[int, Role]) -> dict[int, Role] | None:
    """Picks one worker for each card, and the oldest other process as the core. None until each card has one."""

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
    for gpu in reversed(gpus):  # strays gather on the first card, so its worker is picked last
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


class StrayFinder:
    """Keeps `Seen.strays`. A stray stays on record after it has gone, at the largest size that it had."""

    def __init__(self, record: LaunchRecord) -> None:
        self.present: dict[tuple[int, int], Stray] = {}  # by GPU and PID, at its current size
        self._record = record
        self._known = {(stray.gpu, stray.pid): stray for stray in record.seen.strays}
        self._homes: dict[int, int] = {}
        self._guesses: dict[int, Role] = {}
        self._guessed_among: set[int] = set()
        self._early_contexts: dict[tuple[int, int], Holder] = {}  # the last ones seen before any worker

    def update(self, held: Mapping[int, list[Holder]], roles: Mapping[int, Role], *, late: bool) -> None:
        if engine_for(self._record.engine).single_process:
            return
        places: dict[int, dict[int, Holder]] = {}
        for gpu, holders in held.items():
            for holder in holders:
                places.setdefault(holder.pid or 0, {})[gpu] = holder
        if not late:
            self._guess(places, roles)
        roles = {**self._guesses, **{pid: role for pid, role in roles.items() if role != "other"}}
        ranks: Role = "worker" if "worker" in roles.values() else "engine_core"
        has_ranks = ranks in roles.values()
        computing = _without_mappings({pid: cards for pid, cards in places.items() if roles.get(pid) == ranks})
        ranks_by_gpu = Counter(gpu for cards in computing.values() for gpu in cards)
        before, self.present = self.present, {}
        for pid, cards in places.items():
            role = roles.get(pid, "other")
            if pid in computing:
                home = self._home(pid, computing[pid], ranks_by_gpu, settled=late)
                self._known.pop((home, pid), None)
                cards = {gpu: holder for gpu, holder in cards.items() if gpu != home}
            elif role == "other" or not has_ranks:
                continue
            for gpu, holder in cards.items():
                if pid not in computing and (holder.bytes or 0) >= LOADED:  # such as a script's second engine
                    self._known.pop((gpu, pid), None)
                else:
                    self._found(gpu, holder, role, late)
        if late:
            self._merge_successors(self.present.keys() - before.keys())
        if not late and ranks == "engine_core":
            self._note_contexts(places)
        self._publish()

    def refused(self, roles: Mapping[int, Role]) -> None:
        """A refusal can come so soon after the workers' contexts that no reading shows them."""
        cores = [pid for pid, role in roles.items() if role == "engine_core"]
        has_workers = "worker" in roles.values() or (len(self._record.gpus or ()) > 1 and len(cores) == 1)
        for (gpu, pid), holder in self._early_contexts.items():
            role = roles.get(pid, "other")
            if (role == "api_server" or (role == "engine_core" and has_workers)) and (gpu, pid) not in self._known:
                self._found(gpu, holder, role, late=False)
        self._publish()

    def _guess(self, places: Places, roles: Mapping[int, Role]) -> None:
        """A start can be over before its processes have titles. Guessed roles keep strays out of the overhead."""
        record = self._record
        if not engine_for(record.engine).has_engine_core or not record.gpus:
            return
        if not self._guesses.keys() <= places.keys():
            if places.keys() <= self._guessed_among:  # the start is ending
                return
            self._adopt_guesses({}, places)  # the start goes on, so the process that left was not a rank
        if (guesses := guess_roles(record.gpus, places, roles)) is not None:
            self._adopt_guesses(guesses, places)

    def _adopt_guesses(self, guesses: dict[int, Role], places: Places) -> None:
        if not self._guesses.items() <= guesses.items():  # forget the strays that rested on the old guesses
            doubtful = places.keys() | self._guesses.keys()
            self._known = {(gpu, pid): each for (gpu, pid), each in self._known.items() if pid not in doubtful}
        self._guesses, self._guessed_among = guesses, set(places)

    def _merge_successors(self, newcomers: set[tuple[int, int]]) -> None:
        """Children of one name that run one after another share one entry, as they never hold memory at once."""
        successors = {
            (stray.gpu, stray.name): key for key, stray in self.present.items() if stray.late and key in newcomers
        }
        for key, gone in list(self._known.items()):
            if gone.late and key not in self.present and (successor := successors.get((gone.gpu, gone.name))):
                del self._known[key]
                self._known[successor] = structs.replace(
                    self._known[successor], bytes=max(self._known[successor].bytes, gone.bytes)
                )

    def _note_contexts(self, places: dict[int, dict[int, Holder]]) -> None:
        """Keeps the CUDA contexts seen so far. One that the guard released is dropped when a new process appears."""
        now = {(gpu, pid): holder for pid, cards in places.items() for gpu, holder in cards.items()}
        if now.keys() - self._early_contexts.keys():
            self._early_contexts = now
        else:
            self._early_contexts |= now

    def _home(self, pid: int, cards: dict[int, Holder], ranks_by_gpu: Counter[int], *, settled: bool) -> int:
        if settled and pid in self._homes:
            return self._homes[pid]
        sizes = sorted((holder.bytes or 0 for holder in cards.values()), reverse=True)
        gpus = self._record.gpus or sorted(cards)
        cards = {gpu: holder for gpu, holder in cards.items() if gpu in gpus or is_context(holder)} or cards
        rank = rank_of(next(iter(cards.values())).name)

        def likelihood(gpu: int) -> tuple[bool, int, bool, bool, int]:
            size = cards[gpu].bytes or 0
            has_weights = size >= LOADED and all(size > 2 * other for other in sizes[1:])
            is_its_rank = rank is not None and gpus[rank : rank + 1] == [gpu]
            # Strays gather on one card, the first visible one as a rule. This works before anything has grown.
            return has_weights, -ranks_by_gpu[gpu], is_its_rank, gpu != gpus[0], size

        home = max(cards, key=likelihood)
        if len(cards) == 1 and (home, pid) in self._known:  # it is exiting, and released its own card first
            return self._homes.get(pid, -1)
        self._homes[pid] = home
        return home

    def _found(self, gpu: int, holder: Holder, role: Role, late: bool) -> None:
        if not holder.bytes or holder.pid is None or not is_context(holder):
            return
        key = (gpu, holder.pid)
        known = self._known.get(key)
        stray = self.present[key] = Stray(
            gpu, holder.pid, holder.name, role, holder.bytes, known.late if known else late
        )
        if not known or stray.bytes >= known.bytes:
            self._known[key] = stray

    def _publish(self) -> None:
        self._record.seen.strays = [stray for _, stray in sorted(self._known.items())]


def _without_mappings(ranks: dict[int, dict[int, Holder]]) -> dict[int, dict[int, Holder]]:
    """The cards that may be each rank's own. A few MiB on another rank's card are a peer mapping, and left out."""
    taken = {gpu for cards in ranks.values() for gpu, holder in cards.items() if is_context(holder)}
    return {
        pid: {gpu: holder for gpu, holder in cards.items() if is_context(holder) or gpu not in taken} or cards
        for pid, cards in ranks.items()
    }
