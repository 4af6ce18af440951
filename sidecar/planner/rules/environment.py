"""The rules that set variables. None of them replaces a variable that the user set."""

from sidecar.core.probes import P2P_DISABLE
from sidecar.core.units import size_text
from sidecar.planner.draft import Draft


def isolate_workers(draft: Draft) -> None:
    if draft.engine.one_device_env and "worker" in draft.strays.roles:
        why = "its workers were seen to leave CUDA contexts on each other's cards"
        _set_variables(draft, dict(draft.engine.one_device_env), "one_device", why)


def disable_broken_p2p(draft: Draft) -> None:
    if draft.inputs.probe and draft.inputs.probe.p2p_broken:
        why = "the probe's all-reduce failed twice with P2P, and passed without it"
        _set_variables(draft, {P2P_DISABLE: "1"}, "p2p_broken", why)


def tune_nccl(draft: Draft) -> None:
    """Only the setting that saves most is used, since the savings were measured one at a time."""
    if not draft.inputs.tuning or not _is_short_of_memory(draft):
        return
    for trial in sorted(draft.inputs.tuning.trials, key=lambda trial: -trial.saved):
        why = f"it was measured to save {size_text(trial.saved)} a card, at {max(0, trial.slowdown):.1%} of speed"
        if trial.helps and trial.env.keys().isdisjoint(draft.env) and _set_variables(draft, trial.env, "tuned", why):
            draft.saved = trial.saved
            draft.resize()
            return


def _is_short_of_memory(draft: Draft) -> bool:
    sizing, requested = draft.sizing, draft.requested
    is_thin = any(
        sizing.room(card, requested) < max(draft.usual_headroom(card), draft.headroom.least) for card in sizing.cards
    )
    return draft.cannot_start(requested) or (is_thin and not draft.args.kv_cache_bytes)


def _set_variables(draft: Draft, env: dict[str, str], code: str, why: str) -> bool:
    launch = draft.inputs.launch
    line = " ".join(f"{name}={value}" for name, value in env.items())
    if env.items() <= launch.env.items():
        return False
    if not launch.takes_env or env.keys() & launch.env.keys():
        obstacle = "Your own setting stays." if launch.takes_env else "The sidecar cannot pass it to this engine."
        draft.note(code, "advice", f"Consider {line}: {why}. {obstacle}")
        return False
    if any(draft.omits(name) for name in env):
        return False
    draft.env |= env
    draft.note(code, "change", f"Sets {line}: {why}.")
    return True
