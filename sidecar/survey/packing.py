"""Checks what llama-swap's config lets run together against the cards."""

from msgspec import Struct

from sidecar.core.readings import Snapshot
from sidecar.occupancy.holders import without_holders
from sidecar.planner.together import Footprint, Shortfall, fitting_sets, independent_parts, shortfalls
from sidecar.survey.dry_run import resolve_entry
from sidecar.survey.neighbours import footprint_of
from sidecar.survey.workspace import Workspace

MOST_SETS = 200  # in each independent part of a printed matrix


class Packing(Struct, kw_only=True):
    shortfalls: list[Shortfall] = []
    unknown: list[str] = []  # models that may run beside another, and have no footprint yet


def check_packing(workspace: Workspace, snapshot: Snapshot, model: str | None = None) -> Packing:
    """Of all allowed combinations, or of those with `model`."""
    config = workspace.swap_config()
    partners = [model] if model else config.models
    models = [name for name in config.models if any(config.routing.may_overlap(name, other) for other in partners)]
    models += [model] if model and models else []
    footprints = _footprints(workspace, snapshot, models)
    return Packing(
        shortfalls=shortfalls(footprints, _capacity(workspace, snapshot), config.routing.heaviest, model),
        unknown=[name for name in models if name not in footprints],
    )


def fitting_combinations(workspace: Workspace, snapshot: Snapshot) -> tuple[list[list[list[str]]], list[str]]:
    """For each part of the host that shares no card with another, the sets that fit; and the models of unknown size."""
    models = list(workspace.swap_config().models)
    footprints, capacity = _footprints(workspace, snapshot, models), _capacity(workspace, snapshot)
    parts = [fitting_sets(part, capacity, MOST_SETS) for part in independent_parts(footprints.values())]
    return parts, [name for name in models if name not in footprints]


def _footprints(workspace: Workspace, snapshot: Snapshot, models: list[str]) -> dict[str, Footprint]:
    commands = (resolve_entry(workspace, model, snapshot, may_run=False) for model in models)
    found = (footprint_of(resolved, snapshot, workspace.store) for resolved in commands)
    return {footprint.model: footprint for footprint in found if footprint}


def _capacity(workspace: Workspace, snapshot: Snapshot) -> dict[int, int]:
    """What the models have between them: all but what outsiders hold, and the reserve."""
    without_models = without_holders(snapshot, lambda holder: holder.model is not None or holder.kind == "leaving")
    return {gpu.index: gpu.free - workspace.settings.reserve.get(gpu.index, 0) for gpu in without_models.gpus}
