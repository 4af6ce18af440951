"""Names the holder of each card's memory, and forecasts the cards as a new launch will find them."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, structs

from sidecar.core.probes import PROBE_NAME
from sidecar.core.readings import (
    Gpu,
    GpuReading,
    GpuUse,
    HeldGpu,
    Holder,
    HolderKind,
    Process,
    ProcessId,
    Reading,
    Snapshot,
    size_of,
)
from sidecar.core.records import LaunchRecord
from sidecar.core.units import GIB, MIB
from sidecar.host.processes import is_alive

if TYPE_CHECKING:
    from sidecar.core.status import ModelState

Phase = Literal["waiting", "starting", "serving", "asleep", "leaving", "orphan", "gone"]

ORPHAN_SECONDS = 30.0
UNIFIED_RELEASE_SECONDS = 600.0  # unified memory has taken minutes to come back after its process had gone

STATE_OF_PHASE: dict[Phase, "ModelState"] = {
    "waiting": "waiting",
    "starting": "starting",
    "serving": "ready",
    "asleep": "asleep",
    "leaving": "stopping",
    "orphan": "orphaned",
}
_KINDS: dict[Phase, HolderKind] = {
    "waiting": "starting",
    "starting": "starting",
    "serving": "model",
    "asleep": "sleeper",
    "leaving": "leaving",
    "orphan": "orphan",
    "gone": "leaving",
}


class Tenant(Struct):
    """A launch, and what it holds."""

    record: LaunchRecord
    phase: Phase
    held: dict[int, int] = {}  # bytes by GPU; 0 where the driver gives no size
    leader_alive: bool = True


class Occupancy(Struct):
    snapshot: Snapshot
    tenants: list[Tenant]
    unmanaged: list[str] = []  # models that were started outside llama-swap, which therefore will not stop them
    unfound: list[str] = []  # models that llama-swap runs, but whose processes were not found


def find_occupancy(
    reading: Reading,
    records: Sequence[LaunchRecord],
    *,
    alive: Callable[[ProcessId], bool] = is_alive,
    stopping: Collection[int] = (),
    falling: Collection[int] = (),
) -> Occupancy:
    """Names each holder. `records` are of this boot, oldest first, and their `seen` tells who is ready or asleep.

    `stopping` has the IDs of launches known to be on their way out although their leader lives, and `falling` those
    whose memory is still going down, which keeps them from being called orphans.
    """
    living = [record for record in records if alive(record.leader)]
    tenants = {}
    for record in records:
        phase = _phase(record, living, reading.uptime, record.id in stopping, record.id in falling)
        tenants[record.id] = Tenant(record, phase, leader_alive=any(other is record for other in living))
    owners = {pid: owner_of(process, records) for pid, process in reading.processes.items()}
    tenant_of = {pid: tenants[owner.id] for pid, owner in owners.items() if owner}
    gpus = [_held_gpu(gpu, reading, tenant_of, list(tenants.values())) for gpu in reading.gpus]
    for tenant in tenants.values():
        if not tenant.leader_alive and not tenant.held:
            tenant.phase = "gone"
    snapshot = Snapshot(
        time=reading.time,
        driver=reading.driver,
        gpus=gpus,
        wsl=reading.wsl,
        foreign_pids=reading.foreign_pids,
        error=reading.error,
    )
    return Occupancy(snapshot, list(tenants.values()))


def owner_of(process: Process, records: Sequence[LaunchRecord]) -> LaunchRecord | None:
    """Among records of this boot, oldest first. The nearest leader, else a launch that left the process behind."""
    for relative in (process.id, *process.ancestors):
        for record in reversed(records):
            if relative in (record.leader, record.planned_by):
                return record
    return next((record for record in reversed(records) if _is_left_behind_by(process, record)), None)


def _is_left_behind_by(process: Process, record: LaunchRecord) -> bool:
    lineage = (process.id, *process.ancestors)
    if process.container in record.seen.containers or any(member.id in lineage for member in record.seen.members):
        return True
    # Orphans keep their group. If a newer process leads a group of that number, the number has been reused.
    reused = any(relative.pid == record.group for relative in lineage)
    return process.group == record.group and process.id.start >= record.leader.start and not reused


def _phase(record: LaunchRecord, living: Sequence[LaunchRecord], now: float, stopping: bool, falling: bool) -> Phase:
    seen = record.seen
    if seen.asleep:
        return "asleep"
    # A sleeping engine outlives the command that started it; a later command wakes it.
    if not any(other is record or (record.wakes and other.wakes and other.url == record.url) for other in living):
        is_late = seen.leader_gone is not None and now - seen.leader_gone >= ORPHAN_SECONDS
        return "orphan" if is_late and not falling else "leaving"
    if stopping:
        return "leaving"
    if record.launched is None:
        return "waiting"
    return "starting" if seen.ready_after is None else "serving"


def _held_gpu(gpu: GpuReading, reading: Reading, tenant_of: dict[int, Tenant], tenants: list[Tenant]) -> HeldGpu:
    holders = [
        _holder(use, gpu.index, reading, tenant_of.get(use.pid) or _ending_tenant(use, gpu.index, reading, tenants))
        for use in gpu.uses
    ]
    unexplained = gpu.total - gpu.free - size_of(holders)
    is_blind = gpu.unified or reading.wsl or any(use.bytes is None for use in gpu.uses)
    if reading.foreign_pids:
        # No PID can be told from another, so only the sum of the compute processes says anything.
        unexplained += size_of(holder for holder in holders if holder.kind != "desktop")
        holders, is_blind = [holder for holder in holders if holder.kind == "desktop"], True
    for tenant in reversed(tenants):
        if presumed := _presumed_share(tenant, gpu, unexplained, is_blind, reading.uptime):
            unexplained -= presumed
            holders.append(_owned(tenant, gpu.index, None, tenant.record.model, presumed))
    if unexplained >= MIB:
        holders.append(Holder(pid=None, name="unattributed", bytes=unexplained, kind="unattributed"))
    holders.sort(key=lambda holder: -(holder.bytes or 0))
    return HeldGpu(**{name: getattr(gpu, name) for name in Gpu.__struct_fields__}, holders=holders)


def _ending_tenant(use: GpuUse, gpu: int, reading: Reading, tenants: list[Tenant]) -> Tenant | None:
    """The driver lists a process until its memory is back, which is after /proc has lost it."""
    if use.pid in reading.processes or use.graphics or reading.foreign_pids:
        return None
    if owner := next((tenant for tenant in reversed(tenants) if _member_name(tenant, use.pid) is not None), None):
        return owner
    for tenant in reversed(tenants):
        plan = tenant.record.plan
        planned = [each for each in (plan.gpus if plan else ()) if each.index == gpu]
        if tenant.phase == "leaving" and planned and all(holder.pid != use.pid for holder in planned[0].holders):
            return tenant
    return None


def _member_name(tenant: Tenant, pid: int) -> str | None:
    return next((member.name for member in tenant.record.seen.members if member.id.pid == pid), None)


def _holder(use: GpuUse, gpu: int, reading: Reading, tenant: Tenant | None) -> Holder:
    process = reading.processes.get(use.pid)
    name = process.name if process else (tenant and _member_name(tenant, use.pid)) or "unknown"
    if tenant:
        return _owned(tenant, gpu, use.pid, name, use.bytes)
    holder = Holder(pid=use.pid, name=name, bytes=use.bytes, kind="desktop" if use.graphics else "other")
    return structs.replace(holder, kind="leaving") if name == PROBE_NAME else holder


def _owned(tenant: Tenant, gpu: int, pid: int | None, name: str, size: int | None) -> Holder:
    """Also adds the size to what the tenant holds."""
    tenant.held[gpu] = tenant.held.get(gpu, 0) + (size or 0)
    return _launch_holder(tenant.record, _KINDS[tenant.phase], pid, name, size)


def _launch_holder(record: LaunchRecord, kind: HolderKind, pid: int | None, name: str, size: int | None) -> Holder:
    return Holder(pid=pid, name=name, bytes=size, kind=kind, model=record.model, launch=record.id)


def _presumed_share(tenant: Tenant, gpu: GpuReading, unexplained: int, is_blind: bool, now: float) -> int:
    """Memory that no process accounts for, but that came with this launch and is about its size."""
    record = tenant.record
    planned = next((each for each in record.plan.gpus if each.index == gpu.index), None) if record.plan else None
    if not planned or tenant.held.get(gpu.index) or (tenant.leader_alive and not is_blind):
        return 0
    before = size_of(holder for holder in planned.holders if holder.kind == "unattributed")
    arrived = unexplained - before
    if planned.budget:
        arrived = min(arrived, planned.budget + planned.overhead.bytes + GIB)
    if tenant.leader_alive or gpu.index in tenant.held or tenant.phase in ("asleep", "serving"):
        return max(arrived, 0)
    if not planned.budget or arrived < planned.budget // (8 if is_blind else 2):
        return 0
    if gpu.unified and now - (record.seen.leader_gone or now) < UNIFIED_RELEASE_SECONDS:
        tenant.phase = "leaving"
    return arrived if tenant.phase == "leaving" else 0


def without_holders(snapshot: Snapshot, will_go: Callable[[Holder], bool]) -> Snapshot:
    """Counts as free what those holders have."""

    def freed(gpu: HeldGpu) -> HeldGpu:
        released = size_of(holder for holder in gpu.holders if will_go(holder))
        staying = [holder for holder in gpu.holders if not will_go(holder)]
        return structs.replace(gpu, free=min(gpu.total, gpu.free + released), holders=staying)

    return structs.replace(snapshot, gpus=[freed(gpu) for gpu in snapshot.gpus])


def with_full_budgets(snapshot: Snapshot, starting: Sequence[Tenant]) -> Snapshot:
    """Counts as held all that launches which are still starting are going to take."""

    def claimed(gpu: HeldGpu) -> HeldGpu:
        free, holders = gpu.free, list(gpu.holders)
        for tenant in starting:
            record = tenant.record
            planned = [each for each in (record.plan.gpus if record.plan else ()) if each.index == gpu.index]
            wanted = sum(each.budget + each.overhead.bytes + each.strays.bytes for each in planned)
            if (to_come := min(free, wanted - tenant.held.get(gpu.index, 0))) > 0:
                free -= to_come
                holders.append(_launch_holder(record, "starting", None, record.model, to_come))
        return structs.replace(gpu, free=free, holders=holders)

    return structs.replace(snapshot, gpus=[claimed(gpu) for gpu in snapshot.gpus])
