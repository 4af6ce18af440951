"""Finding a launch's containers, whose processes do not descend from the launch."""

import re
from collections.abc import Callable
from datetime import datetime

import msgspec
from msgspec import Struct, field

from sidecar.core.launches import Container
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_argv
from sidecar.host import process_table, processes
from sidecar.launch.container.client import ask
from sidecar.launch.container.run import LABEL

_CLOCK_SLACK = 1.0


class _Config(Struct, rename="pascal"):
    cmd: list[str] | None = None


class _Running(Struct, rename="pascal"):
    id: str
    created: datetime
    name: str = ""
    config: _Config = field(default_factory=_Config)


class _NoAnswer(Exception):
    """The client failed, or was late."""


def find_containers(record: LaunchRecord, report: Callable[[str], None] | None = None) -> list[str]:
    """The full IDs of those that run now. `report` is told of an answer that cannot be read.

    Where the client is of no use, as with sudo or rootless Podman in a unit's sandbox, the process table must do.
    """
    if not (container := record.container):
        return []
    try:
        return _ask_client(record, container)
    except _NoAnswer:
        pass
    except (ValueError, RecursionError) as error:
        if report:
            report(f"the answer of `container inspect` about {record.model} cannot be read: {error}")
    return _search_processes(record, container)


def _ask_client(record: LaunchRecord, container: Container) -> list[str]:
    client = container.client
    if container.name:  # the filter is a pattern, so it may match more
        found = _running(client, f"name={container.name}")
        return [each.id for each in found if each.name.removeprefix("/") == container.name]
    if container.service:
        project = [f"label=com.docker.compose.project={name}" for name in container.compose[-1:]]
        found = _running(client, f"label=com.docker.compose.service={container.service}", *project)
        return [each.id for each in found]
    if label := next(
        (word for word in (record.plan.argv if record.plan else []) if word.startswith(f"{LABEL}=")), None
    ):
        return _first_since_launch(record, _running(client, f"label={label}"))
    if container.image:
        found = _running(client, f"ancestor={container.image}")
        return _first_since_launch(record, [each for each in found if _has_command(record, container.image, each)])
    return []


def _running(client: list[str], *filters: str) -> list[_Running]:
    listing = _answer([*client, "ps", "--quiet", "--no-trunc", *(f"--filter={each}" for each in filters)])
    ids = [word.decode() for word in listing.split() if word.isalnum()]
    return msgspec.json.decode(_answer([*client, "container", "inspect", *ids]), type=list[_Running]) if ids else []


def _answer(words: list[str]) -> bytes:
    if (answer := ask(words)) is None:
        raise _NoAnswer
    return answer


def _has_command(record: LaunchRecord, image: str, running: _Running) -> bool:
    """Tells apart two models that start from one image at the same time."""
    command = mask_argv(running.config.cmd or [])
    return record.argv[-1:] == [image] or record.argv[-len(command) - 1 :] == [image, *command]


def _first_since_launch(record: LaunchRecord, found: list[_Running]) -> list[str]:
    """An earlier launch of the same command may have left its container behind, and a later one may have begun."""
    found = sorted(found, key=lambda each: each.created.timestamp())
    if not record.wrapped or record.wakes:  # its container may be older than the record
        return [each.id for each in found[-1:]]
    started = record.time + (record.launched or record.began) - record.began
    return [each.id for each in found if each.created.timestamp() >= started - _CLOCK_SLACK][:1]


def _search_processes(record: LaunchRecord, container: Container) -> list[str]:
    members: dict[str, list[ProcessId]] = {}
    for process in processes.ProcessReader().read(process_table.all_pids()).values():
        if process.container:
            members.setdefault(process.container, []).append(process.id)
    found = sorted(
        (min(each.start for each in inside), container_id)
        for container_id, inside in members.items()
        if _is_launched_by(record, container, inside)
    )
    if not record.wrapped or record.wakes:  # as in `_first_since_launch`
        return [container_id for _, container_id in found[-1:]]
    return [container_id for start, container_id in found if start >= record.leader.start][:1]


def _is_launched_by(record: LaunchRecord, container: Container, inside: list[ProcessId]) -> bool:
    """By its name, which only Podman shows, or else by the words that follow the image."""
    name = next(filter(None, (processes.monitor_option(each.pid, "-n") for each in inside)), None)
    if name and container.name:
        return name == container.name
    if name and container.service:
        return bool(re.search(rf"[-_]{re.escape(container.service)}[-_]\d+$", name))
    argv = record.plan.argv if record.plan else record.argv
    words = argv[argv.index(container.image) + 1 :] if container.image and container.image in argv else []
    return bool(words) and any(
        mask_argv(process_table.command_line(each.pid))[-len(words) :] == words for each in inside
    )
