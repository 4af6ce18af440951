"""What a running model has now, from NVML and its own /metrics. It needs no wrapper, daemon or record."""

from collections.abc import Iterator

from msgspec import structs

from sidecar.core.plans import Finding
from sidecar.core.readings import SMALLEST_IDLE, Holder, Running, RunningGpu, Snapshot, size_of
from sidecar.core.records import GpuSeen, LaunchRecord, Role, Seen, Stray
from sidecar.core.text import listed
from sidecar.core.units import size_text
from sidecar.engines.registry import engine_for
from sidecar.engines.roles import role_of
from sidecar.host.processes import read_process
from sidecar.occupancy.holders import Occupancy, Tenant
from sidecar.occupancy.strays import SMALLEST_CONTEXT, StrayFinder
from sidecar.survey.local_http import get


def serving_tenants(occupancy: Occupancy) -> dict[str, Tenant]:
    """By model."""
    return {each.record.model: each for each in occupancy.tenants if each.phase == "serving" and each.held}


def measure(record: LaunchRecord, snapshot: Snapshot) -> tuple[Running, Seen]:
    """For a launch that serves. The second result is its `seen`, with what no daemon has filled in."""
    held = {gpu.index: [each for each in gpu.holders if each.launch == record.id] for gpu in snapshot.gpus}
    held = {gpu: holders for gpu, holders in held.items() if holders}
    roles = _roles(record, [holder for holders in held.values() for holder in holders])
    strays = _strays(record, held, roles)
    seen = structs.replace(record.seen, strays=record.seen.strays if record.seen.gpus else strays)
    _ask_metrics(record, seen, has_engine_titles=bool({"worker", "engine_core"} & set(roles.values())))
    _ask_context(record, seen)

    gpus = []
    for gpu, holders in held.items():
        misplaced = [each for each in holders if any((stray.gpu, stray.pid) == (gpu, each.pid) for stray in strays)]
        own = size_of(each for each in holders if each not in misplaced)
        gpus.append(RunningGpu(index=gpu, held=own, strays=misplaced))
    if not seen.gpus:
        cards = {gpu.index: gpu for gpu in snapshot.gpus}
        ranks = [(cards[gpu.index], gpu.held) for gpu in gpus if gpu.held >= SMALLEST_CONTEXT]
        seen.gpus = [
            GpuSeen(index=card.index, total=card.total, peak=own, free_at_peak=card.free) for card, own in ranks
        ]
    if engine_for(record.engine).value_flag or strays:
        _note_idle(gpus, snapshot)
    return Running(utilization=seen.utilization, kv_tokens=seen.kv_tokens, context=seen.context, gpus=gpus), seen


def _roles(record: LaunchRecord, holders: list[Holder]) -> dict[int, Role]:
    """Behind a script or in a container the API server is not the leader, but it is still above the others."""
    roles = {each.pid: role_of(each.name, each.pid == record.leader.pid) for each in holders if each.pid}
    computing = (read_process(pid) for pid, role in roles.items() if role in ("worker", "engine_core"))
    above = {ancestor.pid for process in computing if process for ancestor in process.ancestors}
    return {pid: "api_server" if role == "other" and pid in above else role for pid, role in roles.items()}


def _strays(record: LaunchRecord, held: dict[int, list[Holder]], roles: dict[int, Role]) -> list[Stray]:
    finder = StrayFinder(structs.replace(record, seen=Seen()))
    finder.update(held, roles, late=False)
    return list(finder.present.values())


def _ask_metrics(record: LaunchRecord, seen: Seen, *, has_engine_titles: bool) -> None:
    """A server that is not known to be harmless to ask is left alone: llama.cpp, for one, would load its model."""
    if not record.url or not (engine_for(record.engine).metric_names or has_engine_titles):
        return
    status, body = get(f"{record.url.rstrip('/')}/metrics") or (0, b"")
    if status == 200:
        from sidecar.engines.metrics import read_metrics

        report = read_metrics(body.decode(errors="replace"))
        seen.utilization, seen.kv_tokens = seen.utilization or report.utilization, seen.kv_tokens or report.kv_tokens


def _ask_context(record: LaunchRecord, seen: Seen) -> None:
    engine = engine_for(record.engine)
    if record.url and engine.context_path and not seen.context:
        status, body = get(record.url.rstrip("/") + engine.context_path) or (0, b"")
        seen.context = engine.read_context(body) if status == 200 else None


def _note_idle(gpus: list[RunningGpu], snapshot: Snapshot) -> None:
    """All ranks get one size, so what a card has beyond the tightest card is of no use to the model."""
    cards = {gpu.index: gpu for gpu in snapshot.gpus}
    ranks = [gpu for gpu in gpus if gpu.held >= SMALLEST_CONTEXT]
    # A rank's own memory counts as usable: one that has grown since its start makes no card the tightest.
    usable = {gpu.index: cards[gpu.index].free + gpu.held for gpu in ranks}
    least = min(usable.values(), default=0)
    without_strays = min((usable[gpu.index] + gpu.stray_bytes for gpu in ranks), default=0)
    for gpu in ranks:
        if (idle := min(usable[gpu.index] - least, cards[gpu.index].free)) >= SMALLEST_IDLE:
            gpu.idle, gpu.idle_by_strays = idle, min(idle, without_strays - least)


def running_findings(running: Running) -> Iterator[Finding]:
    gpus = running.gpus
    used = f"{len(gpus)} cards" if len(gpus) > 2 else " and ".join(f"GPU{gpu.index}" for gpu in gpus)
    value = f" at {running.utilization:g}" if running.utilization and running.utilization < 1 else ""  # 1 is unset
    tokens = f" with {running.kv_tokens:,} KV tokens" if running.kv_tokens else ""
    if running.context and not tokens:
        tokens = f" with a context of {running.context:,}"
    held = sum(gpu.held + gpu.stray_bytes for gpu in gpus)
    holds = f", and holds {size_text(held)} on {used}" if held else ""
    yield Finding("running", "info", f"It is running now{value}{tokens}{holds}.")
    yield from waste_findings(running)


def waste_findings(running: Running) -> Iterator[Finding]:
    """Its strays, and the memory that stays idle."""
    gpus = running.gpus
    idle, by_strays = sum(gpu.idle for gpu in gpus), sum(gpu.idle_by_strays for gpu in gpus)
    if places := [_strays_text(gpu) for gpu in gpus if gpu.strays]:
        text = f"Its stray CUDA contexts hold {'; '.join(places)}."
        if by_strays >= SMALLEST_IDLE:
            text += f" Every rank gets the same budget, so they leave {size_text(by_strays)} idle on the other cards."
        yield Finding("running_strays", "warning", text)
    if idle - by_strays >= SMALLEST_IDLE:
        tightest = next(gpu.index for gpu in gpus if gpu.held >= SMALLEST_CONTEXT and not gpu.idle)
        size = f"{'Another ' * (by_strays > 0)}{size_text(idle - by_strays)}"
        text = f"{size} is idle on its other cards, since no rank gets more than the one on GPU{tightest}."
        yield Finding("running_idle", "info", text)


def _strays_text(gpu: RunningGpu) -> str:
    names = [f"{each.name} (pid {each.pid})" for each in sorted(gpu.strays, key=lambda each: each.pid or 0)]
    return f"{size_text(gpu.stray_bytes)} on GPU{gpu.index}: {listed(names, 9)}"
