"""What to tell the user about the next launch. No cure promises a correction that will not come."""

from sidecar.core.plans import SAME_VALUE
from sidecar.core.records import LaunchRecord

PASS_THE_VALUE_ON = "Let the script or image pass the value on: see `value_env` and `value_flag` in the settings."


def lost_its_correction(record: LaunchRecord) -> bool:
    """The engine reports another fraction than the plan set."""
    planned, reported = record.plan.changes.utilization if record.plan else None, record.seen.utilization
    return planned is not None and reported is not None and abs(planned - reported) > SAME_VALUE


def promise_or_advice(record: LaunchRecord, promise: str) -> str:
    """`promise` says what the next plan will do. Where no plan can, this is what the user must do instead."""
    plan = record.plan
    if record.engine in ("llama.cpp", "other"):
        return "Free memory on its GPUs, or make it need less: the sidecar cannot size this engine."
    if not record.wrapped:
        return "Lower its memory fraction, or start it through `sidecar exec`, which does that."
    if plan and plan.mode == "observe":
        return "Set `mode: fit`, or lower the value yourself: in `observe` mode the sidecar corrects nothing."
    if plan and (plan.verdict == "passthrough" or any(finding.code == "passthrough" for finding in plan.findings)):
        return "Lower its memory fraction yourself: the sidecar could not set it, and `sidecar why` says why."
    if plan and plan.verdict == "will_not_fit":
        return "Free memory on its GPUs, or make it need less: no value fitted. `sidecar plan` says what would."
    return PASS_THE_VALUE_ON if lost_its_correction(record) else promise
