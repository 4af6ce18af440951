"""How an engine turns its fraction into bytes on each card, and back."""

import math
from typing import Literal

from msgspec import Struct, structs

from sidecar.core.plans import Figure, GpuPlan
from sidecar.core.units import GIB

Rule = Literal[
    "checked",  # vLLM 0.9.1 to 0.33: a share of the total, refused unless that much is free
    "inclusive",  # up to 0.9.0: a share of the total, from which everyone else's use is taken
    "self_sizing",  # from 0.34: that share or what is free, whichever is less
    "of_free",  # SGLang: a share of what is free on the tightest card
]

STEPS = 1000  # values have three decimals
_SELF_SIZING_MARGIN = GIB


def round_down(value: float) -> float:
    return math.floor(value * STEPS + 1e-9) / STEPS


class Sizing(Struct):
    rule: Rule
    cards: list[GpuPlan]

    def base(self, card: GpuPlan) -> int:
        """What the fraction is a fraction of."""
        return max(1, min(each.available for each in self.cards)) if self.rule == "of_free" else card.total

    def budget(self, card: GpuPlan, value: float) -> int:
        share = math.ceil(value * self.base(card)) - self._charged(card)
        return min(share, card.available - _SELF_SIZING_MARGIN) if self.rule == "self_sizing" else share

    def spendable(self, value: float) -> int:
        """Every rank gets the KV cache that the smallest budget allows."""
        return min(self.budget(card, value) for card in self.cards)

    def room(self, card: GpuPlan, value: float) -> int:
        """What stays free beyond the budget and the reserve."""
        return card.available - card.reserve - self.budget(card, value)

    def clean_room(self, card: GpuPlan, value: float) -> int:
        """The room that this value would have with the cards to itself."""
        cleaned = [
            structs.replace(each, available=each.total - each.overhead.bytes, strays=Figure(0), reserve=0)
            for each in self.cards
        ]
        return Sizing(self.rule, cleaned).room(cleaned[self.cards.index(card)], value)

    def value_leaving(self, card: GpuPlan, room: int) -> float:
        return round_down((card.available - card.reserve - room + self._charged(card)) / self.base(card))

    def value_spending(self, size: int) -> float:
        """The lowest value that gives every rank a budget of `size`, given that budgets are rounded up."""
        return max((size - 1 + self._charged(card)) * STEPS // self.base(card) + 1 for card in self.cards) / STEPS

    def limit(self, margin: int = 0) -> float:
        """The highest value that passes the start check with `margin` to spare."""
        if self.rule != "checked":
            return 1.0
        return max(0.0, min(round_down((card.available - margin) / card.total) for card in self.cards))

    def passes(self, value: float) -> bool:
        return self.rule != "checked" or all(self.budget(card, value) <= card.available for card in self.cards)

    def tightest(self, value: float) -> GpuPlan:
        return min(self.cards, key=lambda card: self.room(card, value))

    def at(self, value: float) -> list[GpuPlan]:
        """The cards with their budget, room and idle memory filled in."""
        least = self.room(self.tightest(value), value)
        return [
            structs.replace(
                card,
                budget=self.budget(card, value),
                room=card.available - self.budget(card, value),
                idle=self.room(card, value) - least,
            )
            for card in self.cards
        ]

    def _charged(self, card: GpuPlan) -> int:
        return card.total - card.available if self.rule == "inclusive" else 0
