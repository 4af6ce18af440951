"""Alerts about memory that no serving rank uses: other programs, orphans, stray contexts and sleeping engines."""

import shlex
from collections.abc import Iterator

from msgspec import structs

from sidecar.core.readings import Holder, ProcessId
from sidecar.core.records import LaunchRecord, Stray
from sidecar.core.status import Alert
from sidecar.core.text import listed
from sidecar.core.units import MIB, size_text
from sidecar.diagnosis.alerts.detector import DetectorInput, key_of, launch_alert, process_text
from sidecar.watch.frame import Frame

INTRUDER = 64 * MIB
INTRUDER_IF_GRAPHICS = 256 * MIB  # every window on a desktop takes a little
RESIDUE_RISE = 512 * MIB
MOST_ORPHANS_NAMED = 16

Place = tuple[int, ProcessId | int | None]  # a GPU and a process; one that /proc hides is known by its PID alone


class Intruders:
    """Programs that came onto a card after the launch that serves there was first seen."""

    def __init__(self) -> None:
        self._earlier: dict[ProcessId, set[Place]] = {}

    def __call__(self, inputs: DetectorInput) -> Iterator[Alert]:
        frame = inputs.frame
        outsiders = {_place(frame, gpu, holder): holder for gpu, holder in frame.outsiders}
        leaders = [each.record.leader for each in inputs.trackers if each.record.launched is not None]
        self._earlier = {leader: self._earlier.get(leader, set(outsiders)) for leader in leaders}
        for (gpu, process), holder in outsiders.items():
            key = f"intruder:{holder.pid}@{process.start if isinstance(process, ProcessId) else 0:.2f}:{gpu}"
            disturbed = [
                each.record
                for each in inputs.serving
                if gpu in frame.held_by(each.record.id)
                and (key in inputs.open or (gpu, process) not in self._earlier[each.record.leader])
            ]
            least = INTRUDER_IF_GRAPHICS if holder.kind == "desktop" else INTRUDER
            is_large = holder.bytes is None or holder.bytes >= (least / 2 if key in inputs.open else least)
            if disturbed and is_large and not _may_be_a_launch(process, inputs):
                alert = launch_alert(
                    disturbed[0],
                    "intruder",
                    f"{process_text(holder)} has come onto GPU{gpu} and holds {size_text(holder.bytes)}, which leaves "
                    f"{size_text(frame.gpus[gpu].free)} free.",
                    "Stop it or move it to another card. If it is to stay, reload the model so that it is fitted "
                    "around it, or set `reserve` for this GPU.",
                    gpu=gpu,
                    pid=holder.pid,
                    size=holder.bytes,
                )
                yield structs.replace(alert, key=key)


def _place(frame: Frame, gpu: int, holder: Holder) -> Place:
    process = frame.reading.processes.get(holder.pid or 0)
    return gpu, process.id if process else holder.pid


def _may_be_a_launch(process: ProcessId | int | None, inputs: DetectorInput) -> bool:
    """True for a container that has not been looked up yet."""
    in_container = isinstance(process, ProcessId) and inputs.frame.reading.processes[process.pid].container is not None
    return in_container and any(each.needs_containers for each in inputs.trackers)


def orphans(inputs: DetectorInput) -> Iterator[Alert]:
    for tracker in inputs.trackers:
        record = tracker.record
        held = inputs.frame.held_by(record.id)
        places = [(gpu, holder) for gpu, holders in held.items() for holder in holders]
        phase = inputs.frame.phases.get(record.id)
        is_shrinking = phase == "leaving" and key_of("orphan", record) in inputs.open  # one of its orphans has ended
        if not places or not (phase == "orphan" or is_shrinking):
            continue
        gpu, largest = max(places, key=lambda place: place[1].bytes or 0)
        size = sum(holder.bytes or 0 for _, holder in places)
        named = [f"{process_text(holder)} {size_text(holder.bytes)} on GPU{index}" for index, holder in places]
        if containers := record.seen.containers:
            command = " ".join([*(record.container.client if record.container else ["docker"]), "stop"])
            cure = f"Stop its container: {command} {' '.join(container[:12] for container in containers)}"
        else:
            pids = " ".join(sorted({str(holder.pid) for _, holder in places}))
            cure = f"End them (kill {pids}), or set `end_orphans: true` to have that done."
        yield launch_alert(
            record,
            "orphan",
            f"its command has ended, but its processes still hold {size_text(size)}: "
            f"{listed(named, MOST_ORPHANS_NAMED)}.",
            cure,
            gpu=gpu,
            pid=largest.pid,
            size=size,
        )


def stray_contexts(inputs: DetectorInput) -> Iterator[Alert]:
    """One alert for a card's strays of the start, and one for each that came later."""
    for tracker in inputs.trackers:
        if not tracker.is_up:
            continue
        groups: dict[str, list[Stray]] = {}
        for stray in tracker.footprint.strays.present.values():
            groups.setdefault(f"{stray.gpu}:{stray.pid if stray.late else ''}", []).append(stray)
        for part, strays in groups.items():
            yield _stray_alert(tracker.record, part, strays)


def _stray_alert(record: LaunchRecord, part: str, strays: list[Stray]) -> Alert:
    first, size = strays[0], sum(stray.bytes for stray in strays)
    named = listed([f"{process_text(stray)} {size_text(stray.bytes)}" for stray in strays])
    see_the_plan = f"`sidecar plan {shlex.quote(record.model)}` shows what a reload would do about it."
    if first.late:
        problem = f"{process_text(first)} now holds {size_text(size)} on GPU{first.gpu}, where it does not compute."
        cure = f"A reload gives the memory back until it happens again. {see_the_plan}"
    else:
        problem = f"{size_text(size)} on GPU{first.gpu} is held by its processes that do not compute there: {named}."
        cure = f"Remove what uses CUDA as the engine loads, usually a plugin, or reload the model. {see_the_plan}"
        if record.plan and any(gpu.index == first.gpu and gpu.strays.bytes >= size / 2 for gpu in record.plan.gpus):
            cure = (
                "The plan left room for them, which can cost KV cache on every card. Remove what uses CUDA as the "
                f"engine loads, usually a plugin; `sidecar why {shlex.quote(record.model)}` says what the guard did."
            )
    return launch_alert(record, "stray_context", problem, cure, part=part, gpu=first.gpu, pid=first.pid, size=size)


def sleep_residues(inputs: DetectorInput) -> Iterator[Alert]:
    for tracker in inputs.trackers:
        record, held = tracker.record, inputs.frame.held_by(tracker.record.id)
        if not record.seen.asleep or not tracker.sleep.is_measured:
            continue
        earlier = tracker.baseline.residues | tracker.sleep.least_kept
        jumps = [
            (gpu.asleep - before, gpu.index, gpu.asleep, before)
            for gpu in record.seen.gpus
            if gpu.asleep is not None and gpu.index in held and (before := earlier.get(gpu.index)) is not None
            if gpu.asleep - before >= max(RESIDUE_RISE, before / 2)
        ]
        if jumps:
            _, gpu, kept, before = max(jumps, key=lambda jump: jump[0])
            yield launch_alert(
                record,
                "sleep_residue",
                f"asleep, {process_text(held[gpu][0])} keeps {size_text(kept)} on GPU{gpu}; before, it kept "
                f"{size_text(before)}.",
                "Other models now have less room. Stop this one fully when they need it, and check what changed: the "
                "engine's version, or expandable_segments in PYTORCH_CUDA_ALLOC_CONF.",
                gpu=gpu,
                pid=held[gpu][0].pid,
                size=kept,
            )
