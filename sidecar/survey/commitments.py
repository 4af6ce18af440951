"""What the models that are on the cards hold, and what they have yet to take."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial

from msgspec import structs

from sidecar.core.plans import CardShare, Plan
from sidecar.core.readings import Holder, Snapshot
from sidecar.host.processes import command_line, read_process
from sidecar.occupancy.holders import Tenant
from sidecar.planner.footprints import CardFootprint, Footprint
from sidecar.swap.config import Entry

Held = dict[str, dict[int, int]]  # bytes by model and GPU


class Commitments:
    """Of all models but `own`, which is the one being planned."""

    def __init__(
        self, own: str, snapshot: Snapshot, tenants: Sequence[Tenant], footprint_of: Callable[[str], Footprint | None]
    ) -> None:
        self._own, self._tenants, self._footprint_of = own, tenants, footprint_of
        self._holders = {gpu.index: gpu.holders for gpu in snapshot.gpus}
        self.held = held_by(snapshot, lambda holder: holder.kind in ("model", "starting") and holder.model != own)
        self._running_on = cache(partial(self.on, held=self.held))

    def on(self, gpu: int, held: Held) -> list[Footprint]:
        """The models on a card at the size that they started with, with the growth that is still expected of them."""
        found = []
        for model, sizes in held.items():
            if model == self._own or gpu not in sizes:
                continue
            footprint = self._footprint_of(model)
            card = (footprint.cards.get(gpu) if footprint else None) or CardFootprint.fixed(0)
            size = max(sizes[gpu], self._without_growth(model, gpu, sizes[gpu]) + card.room)
            spare = min(card.spare, size - sizes[gpu])
            fixed = structs.replace(CardFootprint.fixed(size), least=size - spare, last=size - spare, spare=spare)
            cards = (footprint.cards if footprint else {}) | {gpu: fixed}
            found.append(Footprint(model=model, cards=cards, written=True))
        return found

    def growth(self, gpus: Iterable[int]) -> list[CardShare]:
        """What the running models have yet to take under load, without the room that is only a precaution."""
        found = []
        for gpu in gpus:
            to_come = {each.model: each.cards[gpu].least - self.held[each.model][gpu] for each in self._running_on(gpu)}
            if growing := sorted(model for model, size in to_come.items() if size > 0):
                found.append(CardShare(gpu=gpu, bytes=sum(to_come.values()), beside=growing))
        return found

    def freed(self, gpus: Iterable[int]) -> dict[int, int]:
        """By GPU, what the running models would have taken too, had they not been held to their shares."""
        freed: dict[int, int] = {}
        for gpu in gpus:
            for running in self._running_on(gpu):
                plan, footprint = self._plan_of(running.model, gpu), self._footprint_of(running.model)
                if plan and _holds_to_a_share(plan) and footprint and (card := footprint.cards.get(gpu)):
                    freed[gpu] = freed.get(gpu, 0) + max(0, card.ask - card.spare - running.cards[gpu].least)
        return freed

    def _plan_of(self, model: str, gpu: int) -> Plan | None:
        plans = (each.record.plan for each in self._tenants if each.record.model == model and each.held.get(gpu))
        return next(filter(None, plans), None)

    def _without_growth(self, model: str, gpu: int, held: int) -> int:
        """Its budget, CUDA context and strays. Without a plan, that is what it holds."""
        plan = self._plan_of(model, gpu)
        if not plan or not (card := next((each for each in plan.gpus if each.index == gpu and each.budget), None)):
            return held
        processes = sorted(each.bytes or 0 for each in self._holders[gpu] if each.model == model and each.pid)
        size = card.budget - card.unspent + card.overhead.bytes + max(card.strays.bytes, sum(processes[:-1]))
        if plan.non_kv and plan.weights and len(plan.gpus) > 1 and model in self.held:
            # A pipeline stage's part is only an estimate. Beyond what it holds, only activations come later.
            size = min(size, held + max(0, plan.non_kv.bytes - plan.weights.bytes))
        return size


def _holds_to_a_share(plan: Plan) -> bool:
    return any((each.code, each.level) == ("shared", "change") for each in plan.findings)


def with_unwrapped_named(snapshot: Snapshot, entries: Collection[Entry]) -> Snapshot:
    """A companion that runs without the wrapper or a record would count twice: as an outsider, and with its share."""

    def named(holder: Holder) -> Holder:
        if holder.kind != "other" or not (process := holder.pid and read_process(holder.pid)):
            return holder
        lines = [command_line(each.pid) or [] for each in (process.id, *process.ancestors)]
        # A script's command line starts with its interpreter, so only the arguments are compared.
        tails = ((entry, line[1 - len(entry.argv) :]) for line in lines for entry in entries if entry.argv[1:])
        entry = next((entry for entry, tail in tails if tail == entry.argv[1:]), None)
        return structs.replace(holder, kind="model", model=entry.id) if entry else holder

    gpus = [structs.replace(gpu, holders=list(map(named, gpu.holders))) for gpu in snapshot.gpus]
    return structs.replace(snapshot, gpus=gpus)


def held_by(snapshot: Snapshot, counts: Callable[[Holder], bool]) -> Held:
    held: Held = {}
    for gpu in snapshot.gpus:
        for holder in gpu.holders:
            if holder.model and holder.bytes and counts(holder):
                sizes = held.setdefault(holder.model, {})
                sizes[gpu.index] = sizes.get(gpu.index, 0) + holder.bytes
    return held
