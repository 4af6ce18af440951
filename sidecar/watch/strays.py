"""Finds the memory that a launch's processes hold on cards where they do not compute."""

from collections import Counter
from collections.abc import Mapping

from sidecar.core.readings import Holder
from sidecar.core.records import LaunchRecord, Role, Stray
from sidecar.engines.roles import rank_of
from sidecar.watch.casting import LOADED, Places, guess_roles


class StrayFinder:
    """Keeps `Seen.strays`. A stray stays on record after it has gone, at the largest size that it had."""

    def __init__(self, record: LaunchRecord) -> None:
        self.present: dict[tuple[int, int], Stray] = {}  # by GPU and PID, at today's size
        self._record = record
        self._known = {(stray.gpu, stray.pid): stray for stray in record.seen.strays}
        self._homes: dict[int, int] = {}
        self._guesses: dict[int, Role] = {}
        self._alone: dict[tuple[int, int], Holder] = {}  # the last contexts seen before any rank was

    def update(self, held: Mapping[int, list[Holder]], roles: Mapping[int, Role], *, late: bool) -> None:
        if self._record.engine == "llama.cpp":  # one process computes on all its cards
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
        computing = {pid: cards for pid, cards in places.items() if roles.get(pid) == ranks}
        crowding = Counter(gpu for cards in computing.values() for gpu in cards)
        self.present = {}
        for pid, cards in places.items():
            role = roles.get(pid, "other")
            if pid in computing:
                home = self._home(pid, cards, crowding, settled=late)
                self._known.pop((home, pid), None)
                cards = {gpu: holder for gpu, holder in cards.items() if gpu != home}
            elif role == "other" or not has_ranks:
                continue
            for gpu, holder in cards.items():
                self._found(gpu, holder, role, late)
        if not late and ranks == "engine_core":
            self._note_contexts(places)
        self._publish()

    def refused(self, roles: Mapping[int, Role]) -> None:
        """A refusal can come so soon after the workers' contexts that no reading shows them."""
        cores = [pid for pid, role in roles.items() if role == "engine_core"]
        has_workers = "worker" in roles.values() or (len(self._record.gpus or ()) > 1 and len(cores) == 1)
        for (gpu, pid), holder in self._alone.items():
            role = roles.get(pid, "other")
            if (role == "api_server" or (role == "engine_core" and has_workers)) and (gpu, pid) not in self._known:
                self._found(gpu, holder, role, late=False)
        self._publish()

    def _guess(self, places: Places, roles: Mapping[int, Role]) -> None:
        """A start can be over before its processes have titles. Their strays must not pass for a rank's overhead."""
        record = self._record
        is_breaking_up = not self._guesses.keys() <= places.keys()
        if record.engine != "vllm" or not record.gpus or is_breaking_up:
            return
        if (guesses := guess_roles(record.gpus, places, roles)) is not None:
            if not self._guesses.items() <= guesses.items():  # what followed from them is worked out afresh
                self._known = {(gpu, pid): each for (gpu, pid), each in self._known.items() if pid not in places}
            self._guesses = guesses

    def _note_contexts(self, places: dict[int, dict[int, Holder]]) -> None:
        """One that the guard released is forgotten when the next process shows up without it."""
        now = {(gpu, pid): holder for pid, cards in places.items() for gpu, holder in cards.items()}
        if now.keys() - self._alone.keys():
            self._alone = now
        else:
            self._alone |= now

    def _home(self, pid: int, cards: dict[int, Holder], crowding: Counter[int], *, settled: bool) -> int:
        if settled and pid in self._homes:
            return self._homes[pid]
        sizes = sorted((holder.bytes or 0 for holder in cards.values()), reverse=True)
        gpus = self._record.gpus or sorted(cards)
        rank = rank_of(next(iter(cards.values())).name)

        def likelihood(gpu: int) -> tuple[bool, int, bool, bool, int]:
            size = cards[gpu].bytes or 0
            has_weights = size >= LOADED and all(size > 2 * other for other in sizes[1:])
            is_its_rank = rank is not None and gpus[rank : rank + 1] == [gpu]
            # Strays gather on one card, the first visible one as a rule. This works before anything has grown.
            return has_weights, -crowding[gpu], is_its_rank, gpu != gpus[0], size

        home = max(cards, key=likelihood)
        if len(cards) == 1 and (home, pid) in self._known:  # on its way out, it let go of its own card first
            return self._homes.get(pid, -1)
        self._homes[pid] = home
        return home

    def _found(self, gpu: int, holder: Holder, role: Role, late: bool) -> None:
        if not holder.bytes or holder.pid is None:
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
