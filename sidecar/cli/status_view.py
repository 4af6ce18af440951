"""A status for people: the verdict, a bar per GPU, and the models."""

from collections.abc import Iterator, Sequence

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from sidecar.cli.bars import bar, legend
from sidecar.core.clock import date_text
from sidecar.core.status import Alert, GpuStatus, ModelStatus, ShareKind, Status
from sidecar.core.text import printable
from sidecar.core.units import GIB, size_text
from sidecar.diagnosis.guard import value_asked
from sidecar.survey.running import waste_findings

NOTED_A_CARD = 4
BESIDE_A_BAR = 46  # columns
BESIDE_WITH_PIDS = 80

_LABELS: dict[ShareKind, str] = {
    "weights": "weights",
    "kv": "KV cache",
    "overhead": "overhead",
    "model": "models",
    "stray": "strays",
    "orphan": "orphans",
    "outsider": "other programs",
    "idle": "idle",
    "free": "free",
}
_STATE_STYLES = {"ready": "green", "failed": "bold red", "orphaned": "bold yellow", "stopped": "dim"}


def status_view(status: Status, absence: str | None, width: int) -> RenderableType:
    """`absence` says why no daemon gave this status."""
    parts: list[RenderableType] = [Group(*_verdict(status, absence))]
    if status.alerts:
        parts.append(alerts_view(status.alerts))
    if status.gpus:
        parts.append(gpus_view(status.gpus, width, with_pids=absence is not None))
    if status.models:
        parts += filter(None, (_models(status.models), _reasons(status.models)))
    if not absence and status.swap != "connected":
        parts.append(_text(f"llama-swap: {status.swap}", "dim"))
    return Group(*[each for part in parts for each in ("", part)][1:])


def alerts_view(alerts: Sequence[Alert]) -> RenderableType:
    table = _grid(2)
    for alert in alerts:
        table.add_row(Text(alert.kind.replace("_", " "), "bold yellow"), _text(alert.message))
        table.add_row(Text("  what to do", "dim"), _text(alert.cure))
    return table


def gpus_view(gpus: Sequence[GpuStatus], width: int, *, with_pids: bool = False) -> RenderableType:
    """All bars are on one scale. Beside each are its strays, orphans and outsiders, or `with_pids` every holder."""
    cells = max(16, min(56, width - (BESIDE_WITH_PIDS if with_pids else BESIDE_A_BAR)))
    largest = max(1, *(gpu.total for gpu in gpus))
    table = _grid(4)
    table.padding = (0, 2)
    table.columns[2].justify = "right"
    for gpu in gpus:
        if gpu.error:
            table.add_row(f"GPU{gpu.index}", "", "", _text(f"cannot be read: {gpu.error}", "bold red"))
            continue
        drawn = bar([(share.kind, share.bytes) for share in gpu.shares], gpu.total, round(cells * gpu.total / largest))
        notes = _holder_notes(gpu) if with_pids else _share_notes(gpu)
        if len(notes) > NOTED_A_CARD + 1:
            notes[NOTED_A_CARD:] = [f"and {len(notes) - NOTED_A_CARD} more"]
        used = f"{(gpu.total - gpu.free) / GIB:.1f}/{gpu.total / GIB:.1f} GiB"
        table.add_row(f"GPU{gpu.index}", drawn, used, Group(*map(_text, notes)))
    totals = {kind: total_of(gpus, kind) for kind in _LABELS}
    keys = [legend([(kind, f"{_LABELS[kind]} {size_text(size)}")]) for kind, size in totals.items() if size]
    return Group(table, Columns(keys, padding=(0, 2)))


def total_of(gpus: Sequence[GpuStatus], kind: ShareKind) -> int:
    return sum(share.bytes for gpu in gpus for share in gpu.shares if share.kind == kind)


def _verdict(status: Status, absence: str | None) -> Iterator[Text]:
    """It never says that all is well on figures that are old or missing."""
    if status.simulated:
        yield Text("Simulated host: no real GPU is behind these figures.", "magenta")
    if absence:
        yield _text(absence, "bold yellow")
        yield Text("These are this host's GPUs as they are now. `sidecar serve` adds history and alerts.")
    if status.stale:
        age = "yet" if status.sample_age is None else f"for {status.sample_age:.0f} s"
        yield Text(f"These figures are out of date: the GPUs have not answered {age}.", "bold yellow")
    if status.error:
        yield _text(f"The GPUs cannot be read: {status.error.rstrip('.')}. Try `sidecar doctor`.", "bold red")
    elif status.sample_age is None:
        yield Text("The GPUs have not been read yet.", "bold")
    elif not status.gpus:
        yield Text("No GPU can be seen.", "bold")
    if status.alerts:
        yield Text(f"{len(status.alerts)} open alert{'s' * (len(status.alerts) > 1)}", "bold yellow")
    elif status.gpus and not (absence or status.stale or status.error):
        yield Text("All is well.", "bold green")
    if not status.enabled:
        yield Text("The sidecar is off, so launches run as written. `sidecar on` undoes that.", "yellow")


def _share_notes(gpu: GpuStatus) -> list[str]:
    names = {"stray": "strays", "idle": "idle", "orphan": "orphans of {}", "outsider": "{}"}
    shares = sorted((share for share in gpu.shares if share.kind in names), key=lambda share: -share.bytes)
    return [f"{size_text(share.bytes)} {names[share.kind].format(share.name)}" for share in shares]


def _holder_notes(gpu: GpuStatus) -> list[str]:
    notes = []
    for holder in sorted(gpu.holders, key=lambda holder: -(holder.bytes or 0)):
        about = ", ".join(filter(None, (holder.model, f"pid {holder.pid}" if holder.pid else None)))
        notes.append(f"{size_text(holder.bytes)} {holder.name}" + (f" ({about})" if about else ""))
    return notes


def _models(models: dict[str, ModelStatus]) -> RenderableType:
    table = Table("Model", "State", "Asked", "Applied", "KV tokens", "Last launch", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for name, model in models.items():
        asked = applied = None
        if (launch := model.launch) and launch.plan:
            applied = launch.plan.changes.utilization or launch.plan.utilization.requested
        if launch:
            asked = value_asked(launch)
            applied = launch.seen.utilization or applied
        cause = f" ({launch.seen.cause.replace('_', ' ')})" if launch and launch.seen.cause else ""
        table.add_row(
            _text(name),
            Text(model.state + cause, _STATE_STYLES.get(model.state, "")),
            *(f"{value:g}" if value else "-" for value in (asked, applied)),
            f"{model.kv_tokens:,}" if model.kv_tokens else "-",
            date_text(launch.time) if launch else "never",
        )
    return table


def _reasons(models: dict[str, ModelStatus]) -> RenderableType | None:
    """Why each running launch was changed, and what it wastes."""
    table = _grid(2)
    for name, model in models.items():
        for finding in waste_findings(model.running) if model.running else ():
            table.add_row(_text(f"{name}:", "dim"), _text(finding.text))
        if model.state in ("starting", "ready", "asleep") and model.launch and model.launch.plan:
            for finding in model.launch.plan.findings:
                if finding.level in ("change", "warning"):
                    table.add_row(_text(f"{name}:", "dim"), _text(finding.text))
    return table if table.rows else None


def _grid(columns: int) -> Table:
    """Only its last column wraps, and it drops nothing."""
    table = Table.grid(padding=(0, 1))
    for column in range(columns):
        table.add_column(no_wrap=column < columns - 1, overflow="fold")
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
