"""The models that may run beside a launch: their footprints, and the share of the cards that they leave it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, cached_property, partial

from msgspec import json, structs

from sidecar.core.plans import OVER_ITS_SHARE, CardShare
from sidecar.core.readings import Snapshot
from sidecar.core.settings import Settings
from sidecar.occupancy.holders import Tenant, without_holders
from sidecar.planner.footprints import CardFootprint, Footprint, footprint_of
from sidecar.planner.inputs import Sharing, desktop_rise
from sidecar.planner.shares import MOST_PLACES, SharedCard, Space
from sidecar.planner.together import shortfall
from sidecar.state.store import Store, unless_broken
from sidecar.survey.commitments import Commitments, held_by, with_unwrapped_named
from sidecar.survey.inputs import ResolvedCommand, gather_inputs, known_probe
from sidecar.survey.swap_lookup import RunningSwap
from sidecar.swap.capacity import CapacityRouting
from sidecar.swap.config import SwapConfig
from sidecar.swap.routing import Combination, GroupRouting
from sidecar.swap.source import original
from sidecar.swap.wrapping import is_wrapped, unwrap


class Neighbours:
    """Keeps what it works out, for the plans of one reading of the cards."""

    def __init__(
        self,
        config: SwapConfig,
        resolve: Callable[[str], ResolvedCommand],
        settings: Settings,
        store: Store,
        host: Snapshot,
        swap: RunningSwap | None,
    ) -> None:
        """`resolve` gives a model's entry as it would be launched, without starting a container to find out."""
        self.config, self.routing = config, config.routing
        self.resolved, self._settings, self._store = cache(resolve), settings, store
        self._empty = without_holders(host, lambda holder: True)
        self.totals = {gpu.index: gpu.total for gpu in host.gpus if not gpu.error}
        # Where some entries are wrapped by hand, the rest run as written, unless a derived config wraps them.
        is_derived = bool(swap and swap.source and original(swap.source) != swap.source)
        wrapped = set() if is_derived else {model for model, entry in config.models.items() if is_wrapped(entry.argv)}
        self._unwrapped = config.models.keys() - wrapped if wrapped else set()
        self._footprints: dict[str, Footprint | None] = {}
        self._cards: dict[object, SharedCard] = {}

    def bear_on(self, resolved: ResolvedCommand) -> bool:
        """False if the config lets nothing run beside the model, and declares no capacity for it."""
        model, routing = self.id_of(resolved), self.routing
        return model is not None and (isinstance(routing, CapacityRouting) or bool(routing.overlapping(model)))

    def footprints(self, models: Iterable[str]) -> dict[str, Footprint]:
        """Of those whose size is known."""
        return {model: footprint for model in models if (footprint := self._footprint(model))}

    def gpus_of(self, model: str) -> Collection[int]:
        """The cards that it may use."""
        if footprint := self._footprint(model):
            return footprint.cards
        gpus = self.resolved(model).launch.gpus
        return self.totals if gpus is None else gpus

    @cached_property
    def met(self) -> frozenset[Combination]:
        """The pairs that are companions only because one has been launched beside the other."""
        routing, pairs = self.routing, set[Combination]()
        for model in self.config.models if isinstance(routing, GroupRouting) else ():
            if strangers := routing.overlapping(model) - routing.companions(model):
                learned = unless_broken(partial(self._store.learned, model)) or []
                pairs |= {frozenset((model, other)) for each in learned for other in strangers & set(each.beside)}
        return frozenset(pairs)

    def space(self, snapshot: Snapshot) -> Space:
        """The same whichever models run, so that a share does not depend on the order of the starts."""
        emptied = without_holders(snapshot, lambda holder: holder.kind in ("model", "starting", "leaving"))
        desktops = [gpu for gpu in snapshot.gpus if any(holder.kind == "desktop" for holder in gpu.holders)]
        periods = unless_broken(self._store.card_periods) or {}
        return Space(
            free={gpu.index: gpu.free - self._settings.reserve.get(gpu.index, 0) for gpu in emptied.gpus},
            residue=held_by(snapshot, lambda holder: holder.kind == "sleeper"),
            rise={gpu.index: desktop_rise(gpu, periods.get(gpu.uuid, [])) for gpu in desktops},
        )

    def card(
        self,
        gpu: int,
        models: Collection[str],
        space: Space,
        met: frozenset[Combination] | None,
        replaced: Sequence[Footprint] = (),
    ) -> SharedCard:
        key = (gpu, frozenset(models), json.encode((space, replaced)), met)
        if key not in self._cards:
            footprints = self.footprints(models) | {each.model: each for each in replaced}
            self._cards[key] = SharedCard(gpu, self.totals[gpu], footprints, space, self.routing, met)
        return self._cards[key]

    def sharing(
        self, resolved: ResolvedCommand, snapshot: Snapshot, tenants: Sequence[Tenant], *, for_launch: bool
    ) -> Sharing:
        routing, model = self.routing, self.id_of(resolved)
        if model is None or not self.bear_on(resolved):
            return Sharing()
        if not resolved.settings.share or not routing.is_known:
            return Sharing(router_is_known=routing.is_known)
        if for_launch:  # a dry run has looked for them already
            snapshot = with_unwrapped_named(snapshot, self.config.models.values())
        own = self._own_footprint(model, resolved, for_launch)
        ours = set(own.cards if own else self.totals if resolved.launch.gpus is None else resolved.launch.gpus)
        others = Commitments(model, snapshot, tenants, self._footprint_if_configured)
        held = others.held
        strangers = (held.keys() & routing.overlapping(model)) - routing.companions(model, self.met)
        met = self.met | {frozenset((model, other)) for other in strangers if not ours.isdisjoint(held[other])}
        meant = routing.companions(model, met)
        companions = sorted(other for other in meant if not ours.isdisjoint(self.gpus_of(other)))
        unknown = [other for other in companions if not self._footprint(other)]
        growth, freed = others.growth(sorted(ours)), others.freed(ours)
        sharing = Sharing(companions=companions, unknown=unknown, growth=growth, freed=freed)
        if not own:
            return structs.replace(sharing, unknown=[resolved.model, *unknown] if companions else [])
        # With few combinations, a model's share follows from its own companions alone, which spares a launch the rest.
        is_few = for_launch and routing.combinations(list(self.config.models), met, MOST_PLACES // 20) is not None
        models = [model, *companions] if is_few or not companions else self.config.models
        space, replaced = self.space(snapshot), [] if own == self._footprint(model) else [own]
        for gpu in sorted(ours & self.totals.keys()):
            card = self.card(gpu, models, space, met, replaced)
            shares = [card.share_of(model)]
            there = others.on(gpu, held | space.residue)
            if overgrown := [each for each in there if each.model in card.members and _exceeds_share(each, card)]:
                shares.append(self.card(gpu, models, space, met, [*replaced, *overgrown]).share_of(model))
                beside = shares[0].beside if shares[0] else []
                names = (each.model for each in overgrown if each.model in beside and each.model in held)
                sharing.over_share += [name for name in names if _exceeds_share(card.members[name], card)]
            if running := [each for each in there if each.model in held]:
                shares.append(_what_is_left(own, running, gpu, space))
            if share := min(filter(None, shares), key=lambda each: each.bytes, default=None):
                sharing.shares.append(share)
                sharing.beside_fixed += _beside_fixed(card, share, held, space)
            fullest = next(each for each in card.fullest if model in each)
            sharing.short = sharing.short or shortfall([card.members[name] for name in fullest], gpu, space)
        return sharing

    def room_beside(self, resolved: ResolvedCommand, snapshot: Snapshot) -> dict[int, int] | None:
        """By GPU, the most that any allowed combination has yet to take. None if a neighbour's size is unknown."""
        model, ours = self.id_of(resolved), resolved.launch.gpus or []
        if model is None or not self.routing.is_known:
            return {}
        held = held_by(snapshot, lambda holder: True)
        to_come: dict[int, dict[str, int]] = {gpu: {} for gpu in ours}
        for other in self.routing.overlapping(model):
            footprint = self._footprint(other)
            if not footprint and other not in held and set(self.gpus_of(other)) & set(ours):
                return None
            for gpu, card in footprint.cards.items() if footprint else ():
                if gpu in to_come and (size := card.last - held.get(other, {}).get(gpu, 0)) > 0:
                    to_come[gpu][other] = size
        return {
            gpu: sum(sizes.get(name, 0) for name in self.routing.heaviest(sizes | {model: 0})[model])
            for gpu, sizes in to_come.items()
            if sizes
        }

    def id_of(self, resolved: ResolvedCommand) -> str | None:
        """A wrapper without `--model` is known by its command."""
        if resolved.model in self.config.models:
            return resolved.model
        entries = (each for each in self.config.models.values() if is_wrapped(each.argv))
        return next((each.id for each in entries if unwrap(each.argv).argv == resolved.command.argv), None)

    def _footprint(self, model: str) -> Footprint | None:
        if model not in self._footprints:
            footprint = self._measured(model, self.resolved(model))
            self._footprints[model] = footprint if not footprint or self._is_held(model) else footprint.as_written()
        return self._footprints[model]

    def _footprint_if_configured(self, model: str) -> Footprint | None:
        return self._footprint(model) if model in self.config.models else None

    def _own_footprint(self, model: str, resolved: ResolvedCommand, for_launch: bool) -> Footprint | None:
        """The command that is being planned may differ from the entry's."""
        if not for_launch and resolved is self.resolved(model) and self._is_held(model):
            return self._footprint(model)
        footprint = self._measured(model, resolved)
        if for_launch:
            self._footprints[model] = footprint
        return footprint

    def _is_held(self, model: str) -> bool:
        """Where all models only observe, the plans show what `fit` would do."""
        settings = self.resolved(model).settings
        observes = settings.mode == "observe" and self._settings.mode != "observe"
        return bool(settings.share) and not observes and model not in self._unwrapped

    def _measured(self, model: str, resolved: ResolvedCommand) -> Footprint | None:
        # The reserve is taken off the space, once for all models.
        settings = structs.replace(resolved.settings, mode="fit", reserve={})
        resolved, empty = structs.replace(resolved, settings=settings), self._empty
        footprint = footprint_of(gather_inputs(resolved, empty, self._store, known_probe(resolved, empty, self._store)))
        return footprint and structs.replace(footprint, model=model)


def _beside_fixed(card: SharedCard, share: CardShare, running: Collection[str], space: Space) -> list[CardShare]:
    """Empty unless a companion is yet to come that asks for no more than its need, and so cannot make way."""
    others = {name: card.members[name].cards[card.gpu] for name in share.beside if name in card.members}
    fixed = [name for name, each in others.items() if each.need == each.ask and not each.margin]
    if not (coming := [name for name in fixed if name not in running]):
        return []

    def taken(name: str, each: CardFootprint) -> int:
        if name in fixed and not each.room:  # it counts with half of its doubt, as room for load does
            return each.sure - each.spare // 2
        # One with a value still starts where it finds none of its own room.
        return each.least - (each.room - each.spare) if name in coming else each.least

    left = space.of(card.gpu, others) - sum(taken(name, each) for name, each in others.items())
    return [CardShare(gpu=card.gpu, bytes=left, beside=coming)]


def _exceeds_share(running: Footprint, card: SharedCard) -> bool:
    share = card.share_of(running.model)
    return share is not None and running.cards[card.gpu].ask > share.bytes * OVER_ITS_SHARE


def _what_is_left(own: Footprint, running: Sequence[Footprint], gpu: int, space: Space) -> CardShare | None:
    """None if the model as written leaves the running ones their growth, or if no share would hold it."""
    card, size = own.cards[gpu], space.of(gpu, [own.model])
    if not card.least <= size - sum(each.cards[gpu].least for each in running) < card.ask - card.spare:
        return None
    left = size - sum(each.cards[gpu].ask for each in running)
    return CardShare(gpu=gpu, bytes=max(0, left), beside=sorted(each.model for each in running))
