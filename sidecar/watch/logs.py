"""Splits a model's log, which spans its launches, by launch, and copies its facts into each record."""

import os
import re
from collections.abc import Callable, Sequence

from sidecar.core.launches import Command
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import secret_values
from sidecar.engines.log_facts import SIZE_FACTS, LogFacts
from sidecar.engines.logs import LogReader
from sidecar.survey.fingerprint import entry_env
from sidecar.swap.config import Entry

MOST_LINES = 120
_INTERRUPTED = b"KeyboardInterrupt"  # vLLM logs this on a SIGTERM during its start
_ANSWERED = re.compile(rb'"POST /v1/[\w/]{1,40} HTTP/1\.[01]" 200')  # the first request often precedes the first poll
_SHUTTING_DOWN = b"Shutting down"
_URL_PASSWORD = re.compile(r"://[^/\s:@]{0,256}:([^/\s@]{1,256})@")
_MARKER = re.compile(rb"sidecar: launch ([0-9]{1,18})\b")
LONGEST_LINE = 4096
MOST_UNCLAIMED = 256 * 1024  # well above llama-swap's history
HISTORY_SECONDS = 1.0  # llama-swap sends its history within this time
MARKER_SECONDS = 2.0  # and a launch's first line within this
FILE_HISTORY = 2**20
FILE_CHUNK = 2**20
MOST_CHUNKS_A_STEP = 8


def secrets_of(leader: Command | None, entry: Entry | None) -> list[str]:
    """What to mask in a launch's log. The config's entry counts too, since the leader may have exited already."""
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
        """Starts reading at the launch's first line. A reconnection sends it again."""
        self._reader = LogReader(self._secrets)

    def resume(self) -> None:
        """Starts reading in the middle of the launch's log."""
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
        """Forgets the last error, since the engine has served requests after it."""
        self._survived, asleep = self.facts.detail, self.facts.asleep
        self.begin()
        self.resume()
        self.facts.asleep = asleep

    def _take_facts(self) -> None:
        facts, seen = self.facts, self.record.seen
        for name in SIZE_FACTS:
            if (value := getattr(facts, name)) is not None:
                setattr(seen, name, value)
        seen.guard = facts.guard or seen.guard
        seen.utilization = (seen.guard and seen.guard.value) or seen.utilization
        if new := [line for line in facts.lines if line not in seen.lines]:
            seen.lines = [*seen.lines, *new][:MOST_LINES]


class LogStream:
    """One connection. A wrapper's first line marks where its launch begins.

    That line may have been dropped or have left the history, and an unwrapped launch has none. Such text waits until
    a line of it names a process of a launch, or until it is clear that no mark is coming.
    """

    def __init__(self, logs: Callable[[int | None], Sequence[LaunchLog]]) -> None:
        """`logs` gives the model's followed launches, oldest first. It gets the ID in a mark, which may be new."""
        self._logs = logs
        self._owner: LaunchLog | None = None
        self._owned: set[int] = set()
        self._unfinished = b""
        self._unclaimed = b""
        self._has_marks = False
        self._began: float | None = None
        self._searched: object = None

    def feed(self, chunk: bytes) -> None:
        text = self._unfinished + chunk
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        text, self._unfinished = text[:end], text[end:][:LONGEST_LINE]
        done = 0
        for mark in _MARKER.finditer(text):
            launch = int(mark[1])
            owner = next((log for log in self._logs(launch) if log.record.id == launch), None)
            if owner and owner is self._owner:  # a wrapper may print several lines
                continue
            # A killed launch can leave a line unfinished. Otherwise a mark in mid-line is only quoted.
            if text[mark.start() - 1 : mark.start()] in b"\r\n" or (owner and launch not in self._owned):
                self._deliver(text[done : mark.start()] + b"\n")
                self._claim_by_pid()
                self._switch(owner)
                done = mark.start()
        self._deliver(text[done:])

    def step(self, now: float) -> None:
        logs = self._logs(None)
        self._owned &= {log.record.id for log in logs}
        if self._began is None and (self._owner or self._unclaimed):
            self._began = now
        if self._began is None or not logs:
            return
        latest, history_is_in = logs[-1], now - self._began >= HISTORY_SECONDS
        launched = latest.record.launched or now
        if self._owner not in (None, latest) and history_is_in and now - launched >= MARKER_SECONDS:
            self._owner = None
        self._claim_by_pid()
        is_overdue = history_is_in and not self._has_marks and self._began - launched >= MARKER_SECONDS
        if self._unclaimed and is_overdue and latest.record.wrapped and latest.is_under_swap:
            self._claim(latest, 0)

    def _switch(self, owner: LaunchLog | None) -> None:
        self._owner, self._unclaimed, self._has_marks = owner, b"", True
        if owner:
            self._owned.add(owner.record.id)
            owner.begin()

    def _deliver(self, text: bytes) -> None:
        if self._owner:
            self._owner.feed(text)
            return
        self._unclaimed += text
        if len(self._unclaimed) > MOST_UNCLAIMED:
            self._claim_by_pid()
            self._unclaimed = self._unclaimed[-MOST_UNCLAIMED:]

    def _claim_by_pid(self) -> None:
        if not self._unclaimed:
            return
        for log in reversed(self._logs(None)):
            record = log.record
            pids = {record.leader.pid, *(member.id.pid for member in record.seen.members)}
            search = (record.id, pids, self._unclaimed)
            if record.id in self._owned or search == self._searched:
                continue
            self._searched = search
            if named := re.search(rb" pid=(?:%s)\)" % b"|".join(b"%d" % pid for pid in pids), self._unclaimed):
                self._claim(log, self._unclaimed.rfind(b"\n", 0, named.start()) + 1)
                return

    def _claim(self, owner: LaunchLog, start: int) -> None:
        text, self._unclaimed, self._owner, self._searched = self._unclaimed[start:], b"", owner, None
        self._owned.add(owner.record.id)
        owner.resume()
        owner.feed(text)


class LogFile:
    """A leader's stdout, where that is a regular file. It stays readable after the leader has gone."""

    def __init__(self, descriptor: int, log: LaunchLog) -> None:
        self._descriptor = descriptor
        self._stream = LogStream(lambda _: [log])
        self._offset = max(0, os.fstat(descriptor).st_size - FILE_HISTORY)

    def read(self, now: float) -> None:
        try:
            if os.fstat(self._descriptor).st_size < self._offset:  # it was truncated
                self._offset = 0
            for _ in range(MOST_CHUNKS_A_STEP):
                if not (chunk := os.pread(self._descriptor, FILE_CHUNK, self._offset)):
                    break
                self._offset += len(chunk)
                self._stream.feed(chunk)
        except OSError:
            return
        self._stream.step(now)

    def close(self) -> None:
        os.close(self._descriptor)
