"""What the sidecar understands of an entry in llama-swap's config, and what it will do with it."""

from typing import Literal

from msgspec import Struct

from sidecar.core.launches import EngineName, Launch, Launcher
from sidecar.core.secrets import mask_text
from sidecar.core.text import storable
from sidecar.engines.base import NO_VALUE
from sidecar.engines.registry import engine_for
from sidecar.launch.shapes import describe
from sidecar.survey.inputs import last_report
from sidecar.survey.workspace import Workspace
from sidecar.swap.config import Entry
from sidecar.swap.wrapping import is_wrapped

Handling = Literal["corrected", "watched only", "untouched"]

_HELD_BY_VARIABLE = "it has no value to set; where it picks its own context, the wrapper can still hold it to a share"


class EntrySummary(Struct, kw_only=True):
    argv: list[str]
    env: list[str]
    proxy: str
    aliases: list[str]
    engine: EngineName
    launcher: Launcher
    tp: int | None
    utilization: float | None
    wrapped: bool  # in this file; a derived config wraps the rest
    handling: Handling
    guard_only: bool  # the guard is what rescues or caps it
    obstacle: str | None
    remedy: str | None

    @property
    def limit(self) -> str | None:
        """Why less is done for it than for a launch whose value can be set."""
        if self.obstacle or self.handling != "watched only":
            return self.obstacle
        return _HELD_BY_VARIABLE if engine_for(self.engine).has_demand else NO_VALUE


def summary_of(workspace: Workspace, entry: Entry) -> EntrySummary:
    command, settings = workspace.command_for(entry), workspace.settings.for_model(entry.id)
    launch = describe(command, settings)
    if report := last_report(entry.id, launch, settings, workspace.store):
        launch = describe(command, settings, report)
    return EntrySummary(
        argv=[storable(word) for word in entry.argv],
        env=[storable(item) for item in entry.env],
        proxy=entry.proxy,
        aliases=entry.aliases,
        engine=launch.engine,
        launcher=launch.launcher,
        tp=launch.args.tp,
        utilization=launch.args.utilization,
        wrapped=is_wrapped(entry.argv) or launch.has_inner_wrapper,
        handling=_handling(entry, launch),
        guard_only=launch.guard_only and launch.takes_guard and settings.guard != "off",
        obstacle=launch.obstacle and mask_text(launch.obstacle),
        remedy=launch.remedy and mask_text(launch.remedy),
    )


def _handling(entry: Entry, launch: Launch) -> Handling:
    if launch.takes_value or launch.has_inner_wrapper:
        return "corrected"
    return "untouched" if launch.gpus == [] or not entry.argv else "watched only"
