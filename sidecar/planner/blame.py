"""Which changes the failures on record speak against. `state.learning` weighs each launch."""

import time

from msgspec import structs

from sidecar.core.plans import Blame, Finding
from sidecar.planner.inputs import PlanInputs
from sidecar.state.learning import GUARD, RAISE

_LASTS_WHILE_SAME = ("engine", "plugins", "env")


def utc_text(timestamp: float) -> str:
    """A plan reads the same whichever process makes it, so it does not use the local time zone."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(timestamp))


def weigh_blame(inputs: PlanInputs) -> Blame:
    """A suspicion holds for one set-up, since an edit may have cured the failure. A withdrawal outlasts an edit."""
    setups = inputs.setups_alike(_LASTS_WHILE_SAME)
    withdrawn = {name: when for each in setups for name, when in each.blame.withdrawn.items()}
    return structs.replace(inputs.known.blame, withdrawn=withdrawn)


def held_back(blame: Blame, change: str, model: str) -> Finding | None:
    """Why a change is left out, if it is."""
    name = {GUARD: "The guard", RAISE: "A higher value"}.get(change, change)
    if change in blame.withdrawn:
        return Finding(
            "withdrawn",
            "warning",
            f"{name} stays off: launches failed with it and then worked without it, last on "
            f"{utc_text(blame.withdrawn[change])}. It returns when the engine, its plugins or the env change, or after "
            f"`sidecar forget {model}`.",
        )
    if change in blame.suspects:
        text = f"{name} is left out this time: the last launch failed with it, and this one shows whether it was why."
        return Finding("on_trial", "warning", text)
    return None
