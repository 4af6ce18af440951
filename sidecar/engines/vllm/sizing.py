"""The three ways in which vLLM's releases turn the fraction into a budget."""

from sidecar.core.plans import GpuPlan
from sidecar.engines.sizing import Sizing


class _FollowsFreeMemory(Sizing):
    """A fuller or smaller card allows less, and every rank takes the KV cache that the tightest allows."""

    def allowance(self, card: GpuPlan, value: float) -> int:
        return super().asked(card, value)

    def asked(self, card: GpuPlan, value: float) -> int:
        least = min(self.for_limiting_stage(each, Sizing.asked(self, each, value)) for each in self.cards)
        return self.from_limiting_stage(card, least)

    def value_asking(self, card: GpuPlan, size: int) -> float:
        limit = self.for_limiting_stage(card, size)
        return max(Sizing.value_asking(self, each, self.from_limiting_stage(each, limit)) for each in self.cards)

    def spendable(self, value: float) -> int:
        return min(self.for_limiting_stage(card, self.allowance(card, value)) for card in self.cards)

    def budget(self, card: GpuPlan, value: float) -> int:
        return self.from_limiting_stage(card, self.spendable(value))


class InclusiveSizing(_FollowsFreeMemory):
    """A share of the total, from which everyone else's use is taken."""

    def charged(self, card: GpuPlan) -> int:
        return card.total - card.available

    def why_fine(self, value: float) -> str:
        return f"This vLLM takes others' memory out of its own budget, so {value:g} stays."


class CheckedSizing(Sizing):
    """A share of the total, refused unless that much is free."""

    checks_at_start = True

    def why_fine(self, value: float) -> str:
        return f"{value:g} passes the start check, with {self._room_text(value, ' of room')}."


class SelfSizing(_FollowsFreeMemory):
    """That share, or what is free less a margin, whichever is less."""

    sizes_itself = True
    fallback_value = 0.92

    def allowance(self, card: GpuPlan, value: float) -> int:
        return min(super().allowance(card, value), card.available - self.margin)

    def why_fine(self, value: float) -> str:
        return "This vLLM sizes itself to the free memory, so the value is left alone."
