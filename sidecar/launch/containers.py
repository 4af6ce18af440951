"""Finding a launch's containers, whose processes do not descend from the launch."""

from datetime import datetime

from msgspec import Struct, field

from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_argv
from sidecar.launch.container.client import ask, decode
from sidecar.launch.container.images import ImageConfig
from sidecar.launch.container.run import LABEL

_CLOCK_SLACK = 1.0


class _Running(Struct, rename="pascal"):
    id: str
    created: datetime
    name: str = ""
    config: ImageConfig = field(default_factory=ImageConfig)


def find_containers(record: LaunchRecord) -> list[str]:
    """The full IDs of those that run now. Empty if there are none, or if the client does not answer in time."""
    if not (container := record.container):
        return []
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
    listing = ask([*client, "ps", "--quiet", "--no-trunc", *(f"--filter={each}" for each in filters)]) or b""
    ids = [word.decode() for word in listing.split() if word.isalnum()]
    return (decode(ask([*client, "container", "inspect", *ids]), list[_Running]) or []) if ids else []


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
