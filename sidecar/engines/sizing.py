"""How an engine turns its fraction into bytes on each card, and back."""

import math
from collections.abc import Mapping

from msgspec import Struct, structs

from sidecar.core.plans import Figure, GpuPlan
from sidecar.core.units import size_text

STEPS = 1000  # values have three decimals


def round_down(value: float) -> float:
    return math.floor(value * STEPS + 1e-9) / STEPS


class Sizing(Struct):
    """A share of each card's total, with no check. Each engine's folder has the subclasses for its own ways."""

    cards: list[GpuPlan]
    margin: int = 0  # what the engine keeps free by itself
    charges_preloaded: bool = False  # weights that another process holds for it count towards its share
    # By GPU, where pipeline stages differ: the offset and factor that `for_limiting_stage` applies.
    stages: dict[int, tuple[float, float]] = {}

    checks_at_start = False  # it refuses to start unless its budget is free
    sizes_itself = False  # with no value, it takes what is free
    fallback_value = 1.0  # what it takes with no value, if it finds during its start that it cannot size itself

    def base(self, card: GpuPlan) -> int:
        """What the fraction is a fraction of."""
        return card.total

    def charged(self, card: GpuPlan) -> int:
        """Others' memory that the engine takes out of its own share."""
        return card.preloaded if self.charges_preloaded else 0

    def why_fine(self, value: float) -> str:
        """The sentence for a value that needs no change."""
        return f"{value:g} leaves {self._room_text(value)}."

    def asked(self, card: GpuPlan, value: float) -> int:
        """The budget that the value stands for, whether or not so much is free."""
        return math.ceil(value * self.base(card)) - self.charged(card)

    def value_asking(self, card: GpuPlan, size: int) -> float:
        """The highest value that asks for no more than `size` of this card."""
        return min(1.0, round_down((size + self.charged(card)) / self.base(card)))

    def budget(self, card: GpuPlan, value: float) -> int:
        return self.asked(card, value)

    def spendable(self, value: float) -> int:
        """Every rank gets the KV cache that the smallest budget allows."""
        return min(self.for_limiting_stage(card, self.budget(card, value)) for card in self.cards)

    def for_limiting_stage(self, card: GpuPlan, size: int) -> int:
        """The budget with which the limiting pipeline stage holds as many tokens as this card does with `size`."""
        offset, factor = self.stages.get(card.index, (0, 1))
        return int(offset + factor * (size + card.preloaded))

    def from_limiting_stage(self, card: GpuPlan, size: int) -> int:
        """The inverse of `for_limiting_stage`."""
        offset, factor = self.stages.get(card.index, (0, 1))
        return math.ceil((size - offset) / factor) - card.preloaded

    def room(self, card: GpuPlan, value: float) -> int:
        """What stays free beyond the budget and the reserve."""
        return card.available - card.reserve - self.budget(card, value)

    def clean_room(self, card: GpuPlan, value: float) -> int:
        """The room that this value would have with the cards to itself."""
        cleaned = self.on_clean_cards()
        return cleaned.room(cleaned.cards[self.cards.index(card)], value)

    def on_clean_cards(self) -> "Sizing":
        """With no strays, no reserve, and no one else but what holds its weights."""

        def cleaned(card: GpuPlan) -> GpuPlan:
            own = card.overhead.bytes + (card.preloaded and card.preloaded + card.overhead.bytes)
            return structs.replace(card, available=card.total - own, strays=Figure(0), reserve=0)

        return structs.replace(self, cards=list(map(cleaned, self.cards)))

    def with_more_available(self, sizes: Mapping[int, int]) -> "Sizing":
        """With so many more bytes on each GPU, or fewer if they are negative."""
        cards = [structs.replace(card, available=card.available + sizes.get(card.index, 0)) for card in self.cards]
        return structs.replace(self, cards=cards)

    def value_leaving(self, card: GpuPlan, room: int) -> float:
        return self.value_asking(card, card.available - card.reserve - room)

    def value_spending(self, size: int) -> float:
        """The lowest value that gives every rank a budget of `size`, given that budgets are rounded up."""

        def steps(card: GpuPlan) -> int:
            return (self.from_limiting_stage(card, size) - 1 + self.charged(card)) * STEPS // self.base(card) + 1

        return max(map(steps, self.cards)) / STEPS

    def limit(self, margin: int = 0) -> float:
        """The highest value that passes the start check with `margin` to spare."""
        if not self.checks_at_start:
            return 1.0
        return max(
            0.0, min(round_down((card.available - margin + self.charged(card)) / card.total) for card in self.cards)
        )

    def passes(self, value: float) -> bool:
        return not self.checks_at_start or all(self.budget(card, value) <= card.available for card in self.cards)

    def tightest(self, value: float) -> GpuPlan:
        return min(self.cards, key=lambda card: self.room(card, value))

    def at(self, value: float) -> list[GpuPlan]:
        """The cards with their budget, room and idle memory filled in."""
        spendable, cards = self.spendable(value), []
        for card in self.cards:
            budget = self.budget(card, value)
            unspent = max(0, budget - self.from_limiting_stage(card, spendable))
            cards.append(structs.replace(card, budget=budget, unspent=unspent, room=card.available - budget))
        unused = [card.room + card.unspent - card.reserve for card in cards]
        return [structs.replace(card, idle=size - min(unused)) for card, size in zip(cards, unused, strict=True)]

    def _room_text(self, value: float, noun: str = "") -> str:
        card = self.tightest(value)
        return f"{size_text(max(0, self.room(card, value)))}{noun} on GPU{card.index}"
