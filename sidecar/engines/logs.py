"""Reads an engine's log as it arrives."""

import re
from collections.abc import Iterable

from sidecar.core.secrets import mask_text
from sidecar.core.text import printable
from sidecar.engines.failures import CANNOT_RUN, FAILURE_SIGNS, FORMATS, Evidence, failed_allocation, read_failure
from sidecar.engines.log_facts import LogFacts
from sidecar.engines.roles import rank_of, role_of

_LONGEST_LINE = 2048  # bytes that are read of a line
_LONGEST_KEPT = 600  # characters that are kept of it
_MOST_LINES = 60  # of each kind, so that a talkative patcher cannot crowd out the engine

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}[A-Za-z]")
_SPEAKER = re.compile(r"\(([A-Za-z][\w =:-]{0,48}) pid=[0-9]{1,9}\) ?")
_HEADER = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) [0-9-]{5} [0-9:.]{8,15} (?:\[[^\]]{0,200}\] )?")
_PATCHER_SUMMARY = re.compile(r"(?i:summary|results?:)|\d (?:applied|skipped|failed)|FAILED|\bP7\b|\bPN517\b")
_PATCHER_SIGNS = ("Genesis", "genesis")
_GUARD_SIGN = "sidecar guard:"
# The wrapper's own lines, and lines that quote a client, can hold any words.
_FOREIGN_SIGNS = ("sidecar: ", "Received request ", "Generated response ", " details: prompt", " HTTP/1.")
_RULES = [rule for log_format in FORMATS for rule in log_format.rules]
_SIGNS = frozenset((*(rule.sign for rule in _RULES), *FAILURE_SIGNS, *_PATCHER_SIGNS, _GUARD_SIGN))


class LogReader:
    """Takes one launch's log in chunks of any size, in bounded memory. `secrets` are masked in what it keeps."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.facts = LogFacts()
        self._secrets = list(secrets)
        self._unfinished = b""
        self._evidence = Evidence.NONE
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
        prefix, header = _SPEAKER.search(line, 0, 200), _HEADER.search(line, 0, 300)
        speaker = prefix[1] if prefix else ""
        message = line[max(prefix.end() if prefix else 0, header.end() if header else 0) :]
        if _GUARD_SIGN in message:
            self._keep("guard", message)
            return
        self._read_facts(message, speaker)
        if any(sign in line for sign in _PATCHER_SIGNS) and _PATCHER_SUMMARY.search(message):
            self._keep("patcher", message)
        # A warning does not end the engine, and an indented line is a traceback's source code.
        elif not (header and header[1] in ("DEBUG", "INFO", "WARNING")) and not message.startswith("    "):
            self._read_failure(message, speaker)

    def _read_facts(self, message: str, speaker: str) -> None:
        facts, was_ready = self.facts, "ready" in self.facts.phases
        for rule in _RULES:
            if rule.sign in message and (found := rule.pattern.search(message)):
                if rule.take:
                    rule.take(facts, found, _rank_of_speaker(speaker))
                if rule.keep:
                    self._keep("engine", message)
        if "ready" in facts.phases and not was_ready:  # it has survived whatever it complained of so far
            self._evidence, facts.cause, facts.detail, facts.failed_allocation = Evidence.NONE, None, None, None

    def _read_failure(self, message: str, speaker: str) -> None:
        facts = self.facts
        if self._evidence < Evidence.CERTAIN:
            evidence, cause = read_failure(message)
            if "ready" in facts.phases and cause not in ("out_of_memory", "cuda_error", "port_in_use"):
                if evidence > Evidence.ECHO and role_of(speaker, is_leader=False) == "api_server":
                    return  # a bad request
                evidence, cause = min(evidence, Evidence.UNEXPLAINED), None
            if evidence > self._evidence:
                self._evidence, facts.cause, facts.detail = evidence, cause, self._shown(message)
                if cause:
                    self._keep("failure", message)
        if facts.cause == "out_of_memory" and facts.failed_allocation is None:
            facts.failed_allocation = failed_allocation(message)

    def _keep(self, kind: str, message: str) -> None:
        kept = self._kept[kind]
        if len(kept) < _MOST_LINES and message not in kept:
            kept.add(message)
            if (shown := self._shown(message)) not in self.facts.lines:
                self.facts.lines.append(shown)

    def _shown(self, message: str) -> str:
        return printable(mask_text(message.strip(), self._secrets))[:_LONGEST_KEPT]


def _rank_of_speaker(speaker: str) -> int | None:
    """With one GPU, the engine core is the rank."""
    return 0 if speaker in ("EngineCore", "EngineCore_0", "EngineCore_DP0") else rank_of(speaker)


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
