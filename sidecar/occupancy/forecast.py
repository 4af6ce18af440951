"""The cards as a new launch will find them."""

from collections.abc import Callable, Sequence

from msgspec import structs

from sidecar.core.readings import HeldGpu, Holder, Snapshot
from sidecar.occupancy.holders import Tenant


def without_holders(snapshot: Snapshot, will_go: Callable[[Holder], bool]) -> Snapshot:
    """Counts as free what those holders have."""

    def freed(gpu: HeldGpu) -> HeldGpu:
        released = sum(holder.bytes or 0 for holder in gpu.holders if will_go(holder))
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
                holders.append(
                    Holder(
                        pid=None,
                        name=record.model,
                        bytes=to_come,
                        kind="starting",
                        model=record.model,
                        launch=record.id,
                    )
                )
        return structs.replace(gpu, free=free, holders=holders)

    return structs.replace(snapshot, gpus=[claimed(gpu) for gpu in snapshot.gpus])
