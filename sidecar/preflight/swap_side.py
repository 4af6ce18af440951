"""What the wrapper knows of llama-swap. Each part is looked up only when a launch needs it."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

from sidecar.core.errors import InputError
from sidecar.core.records import LaunchRecord
from sidecar.core.settings import Settings
from sidecar.preflight.swap_lookup import RunningSwap, locate_config, parent_swap

if TYPE_CHECKING:
    from sidecar.swap.config import Entry, SwapConfig


class SwapSide:
    def __init__(self, named_config: str | None, settings: Settings) -> None:
        self._named_config = named_config
        self._settings = settings

    @cached_property
    def process(self) -> RunningSwap | None:
        return parent_swap()

    @cached_property
    def config(self) -> "SwapConfig | None":
        """None where there is none, or it is broken: llama-swap may well be running on an earlier one."""
        try:
            if not (source := locate_config(self._named_config, self._settings)):
                return None
            from sidecar.swap.config import load_config

            return load_config(source, (self.process and self.process.env) or os.environ)
        except InputError:
            return None

    def entry(self, model: str) -> "Entry | None":
        return self.config.models.get(model) if self.config else None

    def url_of(self, record: LaunchRecord) -> str | None:
        if record.url:
            return record.url
        entry = self.entry(record.model)
        return entry.proxy if entry else None

    def states(self) -> dict[str, str] | None:
        """From the llama-swap that started this launch."""
        if not self.process:
            return None
        from sidecar.preflight.asking import swap_states

        return swap_states(self.process.url, next(iter(self.config.api_keys), None) if self.config else None)
