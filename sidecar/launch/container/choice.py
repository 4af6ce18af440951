"""Which of the container shapes a client's command is."""

from sidecar.core.settings import ModelSettings
from sidecar.launch.container.client import Client
from sidecar.launch.container.compose import OWN_VALUES, ComposeShape
from sidecar.launch.container.run import RunShape
from sidecar.launch.options import read_options
from sidecar.launch.prefixes import Stage
from sidecar.launch.shape import Shape


def container_shape(stage: Stage, settings: ModelSettings) -> Shape | None:
    """None for the verbs that start no new container, such as `start` and `exec`."""
    client = Client(stage)
    words, at = stage.words, client.verb_at
    if client.is_compose or words[at : at + 1] == ["compose"]:
        start = at + (not client.is_compose)
        verb_at = read_options(words, start, OWN_VALUES)[1]
        return ComposeShape(client, settings, start) if words[verb_at : verb_at + 1] in (["up"], ["run"]) else None
    at += words[at : at + 1] == ["container"]
    return RunShape(client, settings, at + 1) if words[at : at + 1] == ["run"] else None
