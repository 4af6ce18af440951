"""What a report is made from. Any part may be missing: the record, the config's entry, the GPUs."""

import os
from contextlib import suppress

from msgspec import Struct

from sidecar.cli.why.ending import with_verdict
from sidecar.core.errors import InputError
from sidecar.core.launches import Launch
from sidecar.core.paths import home
from sidecar.core.probes import ProbeResult
from sidecar.core.readings import Snapshot
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_argv, secret_values
from sidecar.host.topology import read_topology
from sidecar.preflight.dry_run import subject_in
from sidecar.preflight.steering import setup_of
from sidecar.preflight.survey import survey
from sidecar.preflight.workspace import Workspace
from sidecar.probe.cache import cached_probe


class Sources(Struct, kw_only=True):
    model: str
    record: LaunchRecord | None
    snapshot: Snapshot  # today's
    topology: str | None
    secrets: list[str]
    homes: list[str]
    # From the config's entry as it is today.
    launch: Launch | None = None
    argv: list[str] = []
    setup: dict[str, str] = {}
    probe: ProbeResult | None = None


def gather(workspace: Workspace, model: str) -> Sources:
    """Starts no probe and no container."""
    store, settings, snapshot = workspace.store, workspace.settings, survey(workspace).snapshot
    record = next((with_verdict(each, store) for each in store.launches(model, limit=1)), None)
    inherited = record.surroundings.env if record and record.surroundings else {}
    sources = Sources(
        model=model,
        record=record,
        snapshot=snapshot,
        topology=read_topology() if len(snapshot.gpus) > 1 else None,
        secrets=list(filter(None, (settings.swap_api_key, settings.token))),
        homes=[home(), os.environ.get("HOME", ""), inherited.get("HOME", "")],
    )
    with suppress(InputError):
        sources.secrets += workspace.swap_config().api_keys
        if model in workspace.swap_config().models:
            subject = subject_in(workspace, model, snapshot, None, may_run=False)
            command, launch = subject.command, subject.launch
            sources.launch, sources.argv = launch, mask_argv(command.argv)
            sources.setup = setup_of(command.argv, launch, snapshot)
            sources.probe = cached_probe(launch, snapshot, store)
            sources.secrets += secret_values(command.argv, command.env)
            sources.homes.append(command.env.get("HOME", ""))
    return sources
