"""Reads an engine's log as it arrives."""

import re
from collections.abc import Iterable

from sidecar.core.guard import GuardSeen
from sidecar.core.records import MEMORY_CAUSES, Cause, FailedIn
from sidecar.core.secrets import mask_text
from sidecar.core.text import printable
from sidecar.engines.failures import (
    CANNOT_RUN,
    FAILURE_SIGNS,
    FORMATS,
    Evidence,
    outside_cause,
    read_failure,
    take_figures,
)
from sidecar.engines.guard_log import GUARD_SIGN, REPORT_SIGN, read_guard_line
from sidecar.engines.log_facts import FAILURE_FACTS, LogFacts, Speaker
from sidecar.engines.roles import rank_of, role_of

_LONGEST_LINE = 16384  # bytes that are read of a line; SGLang prints all its settings in one
_LONGEST_MESSAGE = 2048  # characters that are searched for a failure
_LONGEST_KEPT = 600  # characters that are kept of a line
_MOST_LINES = 60  # of each kind, so that a talkative patcher cannot crowd out the engine

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}[A-Za-z]")
_NAMED_PROCESS = re.compile(r"\(([A-Za-z][\w =:-]{0,48}) pid=([0-9]{1,9})\) ?")
_RANKED_PROCESS = re.compile(r"\[[0-9 :.-]{19,23}((?: [A-Z_]{2,8}[0-9]{1,4}){1,6})\] |\[(rank[0-9]{1,4})\]: ?")
_HEADER = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) [0-9-]{5} [0-9:.]{8,15} (?:\[[^\]]{0,200}\] )?")
_NO_ERROR = re.compile(r"[0-9]{1,6}(?:\.[0-9]{2,3}){3} [DIW] ")  # llama.cpp's header, at the levels below errors
_PATCHER_SUMMARY = re.compile(r"(?i:summary|results?:)|\d (?:applied|skipped|failed)|FAILED|\bP7\b|\bPN517\b")
_PATCHER_SIGNS = ("Genesis", "genesis")
# The wrapper's own lines, and lines that quote a client, can hold any words.
_FOREIGN_SIGNS = ("sidecar: ", "Received request ", "Generated response ", " details: prompt", " HTTP/1.")
_CAUGHT = ("but failed to import", "Failed to load plugin", "Exception ignored in")  # a harmless traceback follows
_FATAL = ("failed to start", "encountered a fatal error", "hit an exception")  # the fatal one follows
_RULES = [rule for log_format in FORMATS for rule in log_format.rules]
_SIGNS = frozenset((*(rule.sign for rule in _RULES), *FAILURE_SIGNS, *_PATCHER_SIGNS, GUARD_SIGN))

_OFTEN_HARMLESS = (None, "bad_model", "bad_flag")  # engines log such errors and go on
_FAILED_AFTER: dict[str, FailedIn] = {
    "ready": "serving",
    "kv_cache": "warm_up",
    "weights": "sizing",
    "context": "weights",
}


class LogReader:
    """Takes one launch's log in chunks of any size, in bounded memory. `secrets` are masked in what it keeps.

    The cause is the error that ended the start. Of several errors the first counts, since the rest follow from it,
    but an error is forgotten once the engine is seen to go on.
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.facts = LogFacts()
        self._secrets = list(secrets)
        self._unfinished = b""
        self._evidence = Evidence.NONE
        self._failed = Speaker()
        self._catching: Speaker | None = None  # it is printing an exception that it has caught
        self._is_ending = False
        self._kept: dict[str, set[str]] = {"engine": set(), "patcher": set(), "guard": set(), "failure": set()}

    def feed(self, chunk: bytes) -> None:
        *lines, rest = (self._unfinished + chunk).replace(b"\r", b"\n").split(b"\n")
        self._unfinished = rest[:_LONGEST_LINE]
        if not lines:
            return
        text = b"\n".join([line[:_LONGEST_LINE] for line in lines]).decode(errors="replace") + "\n"
        text = _without_foreign_lines(_COLOUR.sub("", text))
        for start, end in _lines_with(_SIGNS, text):
            self._read(text[start:end])

    def _read(self, line: str) -> None:
        (speaker, start), header = _speaker_of(line), _HEADER.search(line, 0, 300)
        message = line[max(start, header.end() if header else 0) :]
        if GUARD_SIGN in message:
            self._read_guard(message)
            return
        self._read_facts(message, speaker)
        is_no_error = header[1] in ("DEBUG", "INFO", "WARNING") if header else _NO_ERROR.search(line, 0, 100)
        if any(sign in line for sign in _PATCHER_SIGNS) and _PATCHER_SUMMARY.search(message):
            self._keep("patcher", message)
        # A warning does not end the engine, and an indented line is a traceback's source code.
        elif not is_no_error and not message.startswith("    "):
            self._read_failure(message[:_LONGEST_MESSAGE], speaker)

    def _read_guard(self, message: str) -> None:
        if "ready" in self.facts.phases:  # the guard is done by then, so this only quotes a client
            return
        self.facts.guard = self.facts.guard or GuardSeen()
        read_guard_line(self.facts.guard, printable(mask_text(message.strip(), self._secrets)))
        if REPORT_SIGN not in message:
            self._keep("guard", message)

    def _read_facts(self, message: str, speaker: Speaker) -> None:
        facts, reached = self.facts, set(self.facts.phases)
        for rule in _RULES:
            if rule.sign in message and (found := rule.pattern.search(message)):
                if rule.goes_on and self._has_survived(speaker):
                    self._forget_failure()
                if rule.take:
                    rule.take(facts, found, speaker)
                if rule.keep:
                    self._keep("engine", message)
        if "ready" in facts.phases - reached:
            self._forget_failure()

    def _has_survived(self, speaker: Speaker) -> bool:
        """Whether progress by `speaker` shows that the error was harmless. Ranks go on for a while after one fails."""
        if self._is_ending or self.facts.cause == "timeout" or "ready" in self.facts.phases:
            return False
        is_rank = role_of(self._failed.name, is_leader=False) == "worker"
        return speaker.key == self._failed.key or not (is_rank or self.facts.cause in MEMORY_CAUSES)

    def _forget_failure(self) -> None:
        self._evidence, self._is_ending, self._catching, self._failed = Evidence.NONE, False, None, Speaker()
        for name in ("cause", *FAILURE_FACTS):
            setattr(self.facts, name, None)

    def _read_failure(self, message: str, speaker: Speaker) -> None:
        facts = self.facts
        if any(sign in message for sign in _CAUGHT):
            self._catching = speaker
            return
        if any(sign in message for sign in _FATAL) and not self._is_ending:
            self._is_ending, self._catching = "ready" not in facts.phases, None
            if facts.cause in _OFTEN_HARMLESS and self._evidence:
                self._evidence = Evidence.ECHO
        evidence, cause = read_failure(message)
        if evidence and speaker == self._catching:
            self._catching = None
            if cause not in MEMORY_CAUSES:
                return
        if "ready" in facts.phases and cause not in ("out_of_memory", "cuda_error", "port_in_use"):
            if evidence > Evidence.ECHO and role_of(speaker.name, is_leader=False) == "api_server":
                return  # a bad request
            evidence, cause = min(evidence, Evidence.UNEXPLAINED), None
        if self._replaces(evidence, cause, speaker):
            self._evidence, self._failed, facts.cause, facts.detail = evidence, speaker, cause, self._shown(message)
            facts.outside_cause = outside_cause(message) if cause in (None, "bad_model") else None
            if cause:
                self._keep("failure", message)
        is_about_it = cause == facts.cause and speaker.key in ("", self._failed.key)  # other ranks have other figures
        if facts.cause in MEMORY_CAUSES and (is_about_it or "current device" in message):
            take_figures(facts, message)
        if facts.cause == "out_of_memory":
            stages = (stage for phase, stage in _FAILED_AFTER.items() if phase in facts.phases)
            facts.failed_in = facts.failed_in or next(stages, None)

    def _replaces(self, evidence: Evidence, cause: Cause | None, speaker: Speaker) -> bool:
        if (evidence, cause, speaker) == (Evidence.PROBABLE, "bad_model", self._failed) and self.facts.outside_cause:
            return False  # "failed to load model", after the reason why
        if evidence != self._evidence:
            return evidence > self._evidence
        if evidence == Evidence.UNEXPLAINED:  # of a process's exceptions, the last is the one that it did not catch
            return not self._is_ending and self._failed.key in ("", speaker.key)
        return cause in MEMORY_CAUSES and self.facts.cause in ("bad_model", "bad_flag")  # it got past that

    def _keep(self, kind: str, message: str) -> None:
        kept = self._kept[kind]
        if len(kept) < _MOST_LINES and message not in kept:
            kept.add(message)
            if (shown := self._shown(message)) not in self.facts.lines:
                self.facts.lines.append(shown)

    def _shown(self, message: str) -> str:
        return printable(mask_text(message.strip(), self._secrets))[:_LONGEST_KEPT]


def _speaker_of(line: str) -> tuple[Speaker, int]:
    """Who wrote a line, and where the prefix that says so ends."""
    if named := _NAMED_PROCESS.search(line, 0, 200):
        return Speaker(named[2], named[1], rank_of(named[1])), named.end()
    if ranked := _RANKED_PROCESS.search(line, 0, 200):
        return Speaker(ranked[1] or ranked[2], "Worker"), ranked.end()
    return Speaker(), 0


def _lines_with(signs: Iterable[str], text: str) -> list[tuple[int, int]]:
    """Where the lines that hold a sign start and end. Searching the whole text spares a look at every other line."""
    spans = set()
    for sign in signs:
        end = 0
        while (at := text.find(sign, end)) >= 0:
            end = text.index("\n", at)
            spans.add((text.rfind("\n", 0, at) + 1, end))
    return sorted(spans)


def _without_foreign_lines(text: str) -> str:
    pieces, done = [], 0
    for start, end in _lines_with(_FOREIGN_SIGNS, text):
        if not text.startswith(CANNOT_RUN, start):
            pieces.append(text[done:start])
            done = end
    return "".join(pieces) + text[done:]
