"""One launch's log, and what `Seen` takes from it."""

import re
from collections.abc import Sequence

from sidecar.core.launches import Command
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import secret_values
from sidecar.engines.log_facts import LogFacts
from sidecar.engines.logs import LogReader
from sidecar.preflight.steering import entry_env
from sidecar.swap.config import Entry

MOST_LINES = 120
_INTERRUPTED = b"KeyboardInterrupt"  # what vLLM makes of a SIGTERM during its start
_ANSWERED = re.compile(rb'"POST /v1/[\w/]{1,40} HTTP/1\.[01]" 200')  # the first request often beats the first poll
_SHUTTING_DOWN = b"Shutting down"
_URL_PASSWORD = re.compile(r"://[^/\s:@]{0,256}:([^/\s@]{1,256})@")


def secrets_of(leader: Command | None, entry: Entry | None) -> list[str]:
    """What to mask in a launch's log. The config's too, for a leader that went before it could be read."""
    commands = [(leader.argv, leader.env)] if leader else []
    if entry:
        commands.append((entry.argv, entry_env(entry.env)))
    secrets = []
    for argv, env in commands:
        secrets += [*secret_values(argv, env), *_URL_PASSWORD.findall(" ".join([*argv, *env.values()]))]
    return secrets


class LaunchLog:
    def __init__(self, record: LaunchRecord, secrets: Sequence[str]) -> None:
        self.record = record
        self.is_under_swap = False  # llama-swap has shown the launch as running, so the model's stream is its log
        self.was_signalled = False
        self._secrets = secrets
        self._reader = LogReader(secrets)
        self._survived: str | None = None

    @property
    def facts(self) -> LogFacts:
        return self._reader.facts

    @property
    def shows_ready(self) -> bool:
        return {"ready", "kv_cache"} <= self.facts.phases

    def begin(self) -> None:
        """The log comes from its first line, perhaps not for the first time."""
        self._reader = LogReader(self._secrets)

    def resume(self) -> None:
        """The log comes from somewhere in its middle."""
        if self.record.seen.ready_after is not None:
            self.facts.phases.add("ready")

    def feed(self, text: bytes) -> None:
        self._reader.feed(text)
        self.was_signalled |= _INTERRUPTED in text or _SHUTTING_DOWN in text
        self.record.seen.served = self.record.seen.served or _ANSWERED.search(text) is not None
        self._take_facts()
        if self._survived and self.facts.detail == self._survived:
            self.survived()

    def survived(self) -> None:
        """The engine has served since its error, so that is not what will end it."""
        self._survived, asleep = self.facts.detail, self.facts.asleep
        self.begin()
        self.resume()
        self.facts.asleep = asleep

    def _take_facts(self) -> None:
        facts, seen = self.facts, self.record.seen
        for name in ("weights", "kv_bytes", "kv_tokens", "context", "context_bytes", "utilization"):
            if (value := getattr(facts, name)) is not None:
                setattr(seen, name, value)
        if new := [line for line in facts.lines if line not in seen.lines]:
            seen.lines = [*seen.lines, *new][:MOST_LINES]
