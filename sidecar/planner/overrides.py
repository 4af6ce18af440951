"""Chooses the guard's level and the env overrides. None of them replaces a variable that the user set."""

from msgspec import Struct

from sidecar.core.launches import GuardLevel
from sidecar.core.plans import Blame, Finding, Level
from sidecar.core.probes import P2P_DISABLE, Trial
from sidecar.core.units import size_text
from sidecar.engines.sglang import ONE_DEVICE_VARIABLE
from sidecar.engines.vllm.rules import can_pin, can_release
from sidecar.planner.blame import GUARD, held_back
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.strays import RELEASED_ROLES, StrayRecord


class Overrides(Struct, kw_only=True):
    guard: GuardLevel = "off"
    env: dict[str, str] = {}
    saved: int = 0  # on each card
    omitted: list[str] = []
    findings: list[Finding] = []


def choose_overrides(inputs: PlanInputs, strays: StrayRecord, blame: Blame) -> Overrides:
    overrides = Overrides()
    if inputs.launch.engine == "vllm":
        _choose_guard(overrides, inputs, strays, blame)
    elif "worker" in strays.roles:
        why = "its workers were seen to leave contexts on each other's cards"
        _set(overrides, inputs, blame, {ONE_DEVICE_VARIABLE: "1"}, "one_device", why)
    if inputs.probe and inputs.probe.p2p_broken:
        why = "the probe's all-reduce failed twice with P2P, and passed without it"
        _set(overrides, inputs, blame, {P2P_DISABLE: "1"}, "p2p_broken", why)
    return overrides


def add_tuned_setting(overrides: Overrides, inputs: PlanInputs, blame: Blame) -> None:
    """For a launch that is short of room: the measured setting that saves most. Their savings were not added up."""
    trials = inputs.tuning.trials if inputs.tuning else []
    for trial in sorted((each for each in trials if each.helps), key=lambda each: -each.saved):
        is_free = not trial.env.keys() & overrides.env.keys()
        if is_free and _set(overrides, inputs, blame, trial.env, "tuned", _measurement(trial)):
            overrides.saved = trial.saved
            return


def _measurement(trial: Trial) -> str:
    return f"it was measured to save {size_text(trial.saved)} a card, at {max(0, trial.slowdown):.1%} of speed"


def _set(overrides: Overrides, inputs: PlanInputs, blame: Blame, env: dict[str, str], code: str, why: str) -> bool:
    launch = inputs.launch
    line = " ".join(f"{name}={value}" for name, value in env.items())
    if env.items() <= launch.env.items():
        return False
    if not launch.takes_env or env.keys() & launch.env.keys():
        hindrance = "Your own setting stays." if launch.takes_env else "The sidecar cannot pass it to this engine."
        overrides.findings.append(Finding(code, "advice", f"Consider {line}: {why}. {hindrance}"))
        return False
    if any(_omit(overrides, inputs, blame, name) for name in env):
        return False
    overrides.env |= env
    overrides.findings.append(Finding(code, "change", f"Sets {line}: {why}."))
    return True


def _omit(overrides: Overrides, inputs: PlanInputs, blame: Blame, change: str) -> bool:
    if finding := held_back(blame, change, inputs.model):
        overrides.omitted.append(change)
        overrides.findings.append(finding)
    return finding is not None


def _choose_guard(overrides: Overrides, inputs: PlanInputs, strays: StrayRecord, blame: Blame) -> None:
    launch = inputs.launch
    level = _wanted_level(inputs, strays)
    if level == "off":
        return
    if level == "full" and (reason := can_release(launch)):
        overrides.findings.append(Finding("no_release", "info", f"The guard releases nothing here: {reason}."))
        level = "pin"
    hindrance = inputs.guard_obstacle
    if not launch.takes_guard:
        hindrance = "it cannot be delivered to this command"
    elif level == "pin":
        hindrance = can_pin(launch) or hindrance
    if hindrance:
        weight: Level = "warning" if launch.args.ranks > 1 or level == "full" else "info"
        overrides.findings.append(Finding("no_guard", weight, f"The guard is not used: {hindrance}."))
    elif not _omit(overrides, inputs, blame, GUARD):
        overrides.guard = level


def _wanted_level(inputs: PlanInputs, strays: StrayRecord) -> GuardLevel:
    setting = inputs.settings.guard or "auto"
    if setting != "auto":
        return setting
    if any(role in RELEASED_ROLES for role in strays.roles):
        return "full"
    installation = inputs.launch.installation
    return "pin" if "worker" in strays.roles or (installation and installation.plugins) else "off"
