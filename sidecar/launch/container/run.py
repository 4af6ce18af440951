"""`docker run` and `podman run`."""

import os
import zlib

from sidecar.core.launches import Changes, Launch
from sidecar.core.settings import ModelSettings
from sidecar.launch.container.client import Client
from sidecar.launch.container.run_flags import read_run
from sidecar.launch.container.shape import ContainerShape
from sidecar.launch.guard_env import GuardFiles
from sidecar.launch.shape import Rewritten

LABEL = "sidecar.launch"


class RunShape(ContainerShape):
    def __init__(self, client: Client, settings: ModelSettings, start: int) -> None:
        """`start` is the index of the first word after `run`."""
        super().__init__(client, settings)
        stage = self.stage
        self.spec, self.options, self.operand_at = read_run(
            stage.words, start, stage.env, stage.cwd, podman=client.is_podman
        )

    def rewrite(self, launch: Launch, changes: Changes, guard: GuardFiles | None) -> Rewritten:
        # The label is the same at each launch of a command, so that a dry run shows what will be run.
        mark = zlib.crc32(os.fsencode("\0".join(self.stage.command.argv)))
        label = [] if self.spec.name else ["--label", f"{LABEL}={mark:08x}"]
        return self.deliver(self.with_run_options(launch, changes, guard, label), {})
