"""The rules that keep a plan from claiming a change that will not be made."""

from sidecar.core.plans import Finding
from sidecar.planner.draft import Draft
from sidecar.planner.explain import sentence


def keep_unreachable_value(draft: Draft) -> None:
    launch = draft.inputs.launch
    if not launch.takes_value:
        draft.applies_value = False
        text = f"The value stays as written: {sentence(launch.obstacle or 'the value cannot be set from outside')}"
        draft.withheld.append(Finding("passthrough", "info" if draft.value == draft.requested else "warning", text))


def only_observe(draft: Draft) -> None:
    if draft.inputs.settings.mode == "observe":
        draft.applies_value = draft.applies_env = False
        draft.withheld.insert(0, Finding("observing", "info", "The mode is `observe`, so nothing is changed."))
