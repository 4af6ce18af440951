"""The alert for a model that is healthy, but holds so little on its GPUs that part of it must be on the CPU."""

from collections.abc import Iterator

from sidecar.core.plans import GpuPlan, Plan
from sidecar.core.readings import HeldGpu, size_of
from sidecar.core.status import Alert
from sidecar.core.units import GIB, MIB, size_text
from sidecar.diagnosis.alerts.detector import DetectorInput, key_of, launch_alert
from sidecar.planner.explain import holders_text

LEAST_MISSING = 128 * MIB
LEAST_SHARE_MISSING = 0.1
FULL_BELOW = 2 * GIB  # an engine that spills fills its cards to within its margin and a layer


def spills(inputs: DetectorInput) -> Iterator[Alert]:
    for tracker in inputs.serving:
        record, plan = tracker.record, tracker.record.plan
        if not plan or not plan.resident:
            continue
        if known := inputs.open.get(key_of("spill", record)):  # only a reload moves the layers back
            yield known
            continue
        cards = [(card, inputs.frame.gpus.get(card.index)) for card in plan.gpus]
        if not all(now and not now.unified and None not in [each.bytes for each in now.holders] for _, now in cards):
            continue
        peaks = {gpu.index: gpu.peak for gpu in record.seen.gpus}
        held = sum(peaks.values())
        sizes = [(peaks.get(card.index, 0) + _unexplained(card, now, record.id), card) for card, now in cards if now]
        loaded = sum(max(0, size - card.overhead.bytes) for size, card in sizes)
        was_full = any(card.free - size < FULL_BELOW for size, card in sizes)
        # With memory to spare it had no cause to spill, so only missing weights count: a cache may be misjudged.
        expected = plan.resident if was_full else min(plan.resident, plan.weights.bytes if plan.weights else 0)
        if (missing := expected - loaded) >= max(LEAST_MISSING, LEAST_SHARE_MISSING * expected):
            cause, cure = _cause_and_cure(plan, held, was_full)
            yield launch_alert(
                record,
                "spill",
                f"it is healthy, but holds {size_text(held)} on its GPUs where its weights and cache alone take "
                f"{size_text(plan.resident)}, so {'part of it' if loaded else 'it'} runs on the CPU.{cause}",
                cure,
                gpu=plan.limiting_gpu,
                size=missing,
            )


def _unexplained(before: GpuPlan, now: HeldGpu, launch: int) -> int:
    """Memory that has come since the plan and may be the launch's, though no process of it is known to hold it."""
    earlier = {holder.pid for holder in before.holders}
    unnamed = [each for each in now.holders if each.pid is None and each.launch in (None, launch)]
    new = [each for each in now.holders if each.pid and each.launch is None and each.pid not in earlier]
    return size_of(new) + max(0, size_of(unnamed) - size_of([each for each in before.holders if each.pid is None]))


def _cause_and_cure(plan: Plan, held: int, was_full: bool) -> tuple[str, str]:
    if was_full:
        others = " ".join(holders_text(card) for card in plan.gpus if card.holders)
        cause = f" Too little was free when it started. {others}".rstrip()
        return cause, "Free that memory and reload the model, or give it a shorter context or a smaller quantisation."
    if not held:
        return "", "Check that this build supports CUDA and can see the cards; its log lists the devices that it found."
    return "", "Look in its log for why layers stayed on the CPU. An older build needs to be told to offload them."
