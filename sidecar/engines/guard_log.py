"""Reads the lines that the guard writes into an engine's log."""

import re
from contextlib import suppress

import msgspec

from sidecar.core.guard import GuardReport, GuardSeen, Lowering

GUARD_SIGN = "sidecar guard:"
REPORT_SIGN = "found {"

_MOST_DECLINED = 8
_LONGEST_KEPT = 600
_LINE = re.compile(rf"{GUARD_SIGN} \S+ (.*)")
_LOWERED = re.compile(r"(capped|rescued) .{0,40}value from (?:unset|([01](?:\.[0-9]{1,9})?)) to (0\.[0-9]{1,9})")
_DECLINED = ("not capped: ", "not rescued: ", "gave up, ")


def read_guard_line(seen: GuardSeen, line: str) -> None:
    """`line` is masked already."""
    text = found[1] if (found := _LINE.search(line)) else ""
    if text.startswith(REPORT_SIGN):
        with suppress(msgspec.DecodeError):
            report = msgspec.json.decode(text.removeprefix("found "), type=GuardReport)
            if report.value is None or 0 < report.value <= 1:
                seen.several_engines |= seen.report is not None and seen.report.stamp != report.stamp
                seen.report = seen.report or report
    elif lowered := _LOWERED.match(text):
        lowering = Lowering(float(lowered[2]) if lowered[2] else None, float(lowered[3]))
        earlier = getattr(seen, lowered[1])
        if earlier is None or lowering.after < earlier.after:
            setattr(seen, lowered[1], lowering)
    elif text.startswith(_DECLINED) and text not in seen.declined and len(seen.declined) < _MOST_DECLINED:
        seen.declined.append(text[:_LONGEST_KEPT])
