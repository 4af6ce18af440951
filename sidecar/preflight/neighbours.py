"""The footprints of a config's models, and the room to leave for those that may run beside a launch."""

import os
from itertools import islice

from msgspec import structs

from sidecar.core.launches import Command
from sidecar.core.readings import Snapshot
from sidecar.core.settings import Settings
from sidecar.planner.overhead import estimated_context
from sidecar.planner.plan import make_plan
from sidecar.planner.together import Footprint, planned_footprint
from sidecar.preflight import planning
from sidecar.preflight.planning import Subject
from sidecar.preflight.steering import entry_env
from sidecar.state.store import Store
from sidecar.swap.config import Entry, SwapConfig
from sidecar.swap.wrapping import unwrap
from sidecar.tenants.outlook import without_holders

MOST_COMBINATIONS = 5000
_LLAMA_CPP_EXTRA = 1.15  # its KV cache and buffers, as a share of the file


def footprint_of(subject: Subject, host: Snapshot, store: Store) -> Footprint | None:
    """What the model takes at the user's own value. None if nothing tells."""
    if subject.launch.gpus == []:
        return Footprint(model=subject.model, takes={}, needs={}, source="estimated")
    empty = without_holders(host, lambda holder: True)
    subject = structs.replace(subject, settings=structs.replace(subject.settings, mode="fit"))
    situation = planning.situation_of(subject, empty, store, planning.known_probe(subject, empty, store))
    same = [record for record in situation.history if record.setup in (situation.setup, {})]
    plan = make_plan(situation)
    if footprint := planned_footprint(plan, same):
        return footprint
    if stale := planned_footprint(plan, situation.history):
        return structs.replace(stale, source="estimated")
    return _from_model_file(subject, host)


def _from_model_file(subject: Subject, host: Snapshot) -> Footprint | None:
    launch = subject.launch
    path = os.path.join(subject.command.cwd, subject.settings.model_path or launch.args.model or "")
    cards = [gpu for gpu in host.gpus if gpu.index in (launch.gpus or ())]
    if launch.engine != "llama.cpp" or not cards or not os.path.isfile(path):
        return None
    share = int(os.path.getsize(path) * _LLAMA_CPP_EXTRA / len(cards))
    takes = {gpu.index: min(gpu.total, share + estimated_context(gpu)) for gpu in cards}
    return Footprint(model=subject.model, takes=takes, needs=takes, source="estimated")


def room_for_neighbours(
    subject: Subject, snapshot: Snapshot, config: SwapConfig, settings: Settings, store: Store
) -> dict[int, int] | None:
    """By GPU, the most that any allowed combination has yet to take. None if a neighbour's size is unknown."""
    others = [entry for entry in config.models.values() if config.routing.may_overlap(subject.model, entry.id)]
    if subject.model not in config.models or not others:
        return {}
    to_come = {}
    for entry in others:
        if (sizes := _to_come(entry, subject, snapshot, settings, store)) is None:
            return None
        to_come[entry.id] = sizes
    combinations = list(islice(config.routing.combinations(), MOST_COMBINATIONS))
    beside = [each & to_come.keys() for each in combinations if subject.model in each]
    if len(combinations) == MOST_COMBINATIONS:
        beside.append(frozenset(to_come))
    room = {
        gpu.index: max((sum(to_come[m].get(gpu.index, 0) for m in each) for each in beside), default=0)
        for gpu in snapshot.gpus
    }
    return {gpu: size for gpu, size in room.items() if size}


def _to_come(
    entry: Entry, beside: Subject, snapshot: Snapshot, settings: Settings, store: Store
) -> dict[int, int] | None:
    own = beside.command
    env = {name: value for name, value in own.env.items() if name != "CUDA_VISIBLE_DEVICES"} | entry_env(entry.env)
    command = Command(argv=unwrap(entry.argv).argv, env=env, cwd=own.cwd, swap_path=own.swap_path)
    subject = planning.subject_of(entry.id, command, settings, None, snapshot, store, may_run=False)
    held = {gpu.index: sum(each.bytes or 0 for each in gpu.holders if each.model == entry.id) for gpu in snapshot.gpus}
    if footprint := footprint_of(subject, snapshot, store):
        return {gpu: max(0, size - held.get(gpu, 0)) for gpu, size in footprint.needs.items()}
    is_elsewhere = subject.launch.gpus is not None and set(subject.launch.gpus).isdisjoint(beside.launch.gpus or ())
    return {} if is_elsewhere or any(held.values()) else None
