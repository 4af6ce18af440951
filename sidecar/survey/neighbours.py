"""The footprints of a config's models, and the room to leave for those that may run beside a launch."""

import os

from msgspec import structs

from sidecar.core.launches import Command
from sidecar.core.readings import Snapshot
from sidecar.core.settings import Settings
from sidecar.engines.registry import engine_for
from sidecar.occupancy.holders import without_holders
from sidecar.planner.overhead import estimated_context
from sidecar.planner.plan import make_plan
from sidecar.planner.together import Footprint, planned_footprint
from sidecar.state.store import Store
from sidecar.survey.fingerprint import entry_env
from sidecar.survey.inputs import ResolvedCommand, gather_inputs, known_probe, resolve_command
from sidecar.swap.config import Entry, SwapConfig
from sidecar.swap.wrapping import unwrap


def footprint_of(resolved: ResolvedCommand, host: Snapshot, store: Store) -> Footprint | None:
    """What the model takes at the user's own value. None if nothing tells."""
    if resolved.launch.gpus == []:
        return Footprint(model=resolved.model, takes={}, needs={}, source="estimated")
    empty = without_holders(host, lambda holder: True)
    resolved = structs.replace(resolved, settings=structs.replace(resolved.settings, mode="fit"))
    inputs = gather_inputs(resolved, empty, store, known_probe(resolved, empty, store))
    same = [record for record in inputs.history if record.setup in (inputs.setup, {})]
    plan = make_plan(inputs)
    if footprint := planned_footprint(plan, same):
        return footprint
    if stale := planned_footprint(plan, inputs.history):
        return structs.replace(stale, source="estimated")
    return _from_model_file(resolved, host)


def _from_model_file(resolved: ResolvedCommand, host: Snapshot) -> Footprint | None:
    launch = resolved.launch
    path = os.path.join(resolved.command.cwd, resolved.settings.model_path or launch.args.model or "")
    cards = [gpu for gpu in host.gpus if gpu.index in (launch.gpus or ())]
    if not cards or (size := engine_for(launch.engine).rough_footprint(path)) is None:
        return None
    takes = {gpu.index: min(gpu.total, size // len(cards) + estimated_context(gpu)) for gpu in cards}
    return Footprint(model=resolved.model, takes=takes, needs=takes, source="estimated")


class Neighbours:
    """Keeps the footprints that it works out, for the plans of one moment."""

    def __init__(self, config: SwapConfig, settings: Settings, store: Store) -> None:
        self._config, self._settings, self._store = config, settings, store
        self._known: dict[str, tuple[list[int] | None, Footprint | None]] = {}

    def room_beside(self, resolved: ResolvedCommand, snapshot: Snapshot) -> dict[int, int] | None:
        """By GPU, the most that any allowed combination has yet to take. None if a neighbour's size is unknown."""
        routing, ours = self._config.routing, resolved.launch.gpus or []
        if resolved.model not in self._config.models:
            return {}
        to_come: dict[int, dict[str, int]] = {gpu: {} for gpu in ours}
        for entry in self._config.models.values():
            if not routing.may_overlap(resolved.model, entry.id):
                continue
            gpus, footprint = self._footprint(entry, resolved.command, snapshot)
            held = {gpu.index: sum(h.bytes or 0 for h in gpu.holders if h.model == entry.id) for gpu in snapshot.gpus}
            if not footprint and not any(held.values()) and (gpus is None or set(gpus) & set(ours)):
                return None
            for gpu, sizes in to_come.items():
                if footprint and (size := footprint.needs.get(gpu, 0) - held.get(gpu, 0)) > 0:
                    sizes[entry.id] = size
        return {
            gpu: sum(sizes.get(name, 0) for name in routing.heaviest(sizes | {resolved.model: 0})[resolved.model])
            for gpu, sizes in to_come.items()
            if sizes
        }

    def _footprint(self, entry: Entry, like: Command, host: Snapshot) -> tuple[list[int] | None, Footprint | None]:
        if entry.id not in self._known:
            inherited = {name: value for name, value in like.env.items() if name != "CUDA_VISIBLE_DEVICES"}
            command = structs.replace(like, argv=unwrap(entry.argv).argv, env=inherited | entry_env(entry.env))
            resolved = resolve_command(entry.id, command, self._settings, None, host, self._store, may_run=False)
            self._known[entry.id] = resolved.launch.gpus, footprint_of(resolved, host, self._store)
        return self._known[entry.id]
