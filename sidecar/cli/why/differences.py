"""What differs between two launches of a model."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from sidecar.core.records import LaunchRecord
from sidecar.core.units import MIB, size_text

_NOTABLE = 64 * MIB
_LISTS = ("plugins", "env", "flags", "cards")  # parts of the set-up of which only the differing items are shown


class Difference(Struct):
    """An empty side means that it was not there."""

    part: str
    before: str
    after: str


def differences(before: LaunchRecord, after: LaunchRecord) -> list[Difference]:
    """A part that one of the records lacks is unknown, and so no difference."""
    found = [*_in_setup(before, after), *_in_plan(before, after), *_in_holders(before, after)]
    if before.seen.kv_tokens and (tokens := _tokens(after)):
        found.append(Difference("KV tokens", f"{before.seen.kv_tokens:,}", tokens))
    return [each for each in found if each.before != each.after]


def _in_setup(before: LaunchRecord, after: LaunchRecord) -> Iterator[Difference]:
    for part, was in before.setup.items():
        now = after.setup.get(part, was)
        yield _between(part, _items(was), _items(now)) if part in _LISTS else Difference(part, was, now)
    if not (before.setup and after.setup) or before.setup.get("flags") == after.setup.get("flags"):
        yield _between("command", *(_command_items(record) for record in (before, after)))


def _command_items(record: LaunchRecord) -> list[str]:
    """Without the fraction, if the plans' values show that."""
    fractions = ("--gpu-memory-utilization", "--mem-fraction-static") if record.plan else ()
    return [item for item in _with_values(record.argv) if not item.replace("_", "-").startswith(fractions)]


def _between(part: str, before: list[str], after: list[str]) -> Difference:
    gone, new = Counter(before) - Counter(after), Counter(after) - Counter(before)
    return Difference(part, " ".join(gone.elements()), " ".join(new.elements()))


def _items(text: str) -> list[str]:
    """Splits at spaces, but not inside a JSON value."""
    words: list[str] = []
    depth = 0
    for word in text.split():
        words.append(f"{words.pop()} {word}" if depth > 0 else word)
        depth = max(0, depth + sum(map(word.count, "{[")) - sum(map(word.count, "}]")))
    return _with_values(words)


def _with_values(words: list[str]) -> list[str]:
    """A flag and the word after it are one item."""
    items: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        is_value = previous.startswith("-") and "=" not in previous and not word.startswith("-")
        items.append(f"{items.pop()} {word}" if is_value else word)
    return items


def _in_plan(before: LaunchRecord, after: LaunchRecord) -> Iterator[Difference]:
    if not (before.plan and after.plan):
        return
    was, now = before.plan, after.plan
    for part, values in (
        ("value asked", (was.utilization.requested, now.utilization.requested)),
        ("value used", (was.utilization.planned, now.utilization.planned)),
    ):
        yield Difference(part, *(f"{value:g}" if value else "" for value in values))
    yield Difference("mode", was.mode, now.mode)
    yield Difference("guard", was.changes.guard, now.changes.guard)
    overrides = ([f"{name}={value}" for name, value in plan.changes.env.items()] for plan in (was, now))
    yield _between("env overrides", *overrides)


def _in_holders(before: LaunchRecord, after: LaunchRecord) -> Iterator[Difference]:
    was, now = _holders(before), _holders(after)
    for gpu in sorted(was.keys() & now.keys()):
        names = [name for name in was[gpu] | now[gpu] if abs(was[gpu][name] - now[gpu][name]) >= _NOTABLE]
        sides = (
            ", ".join(f"{name} {size_text(held[name])}" for name in names if held[name])
            for held in (was[gpu], now[gpu])
        )
        yield Difference(f"holders on GPU{gpu}", *sides)


def _holders(record: LaunchRecord) -> dict[int, Counter[str]]:
    """By name, since PIDs differ from one day to the next."""
    held: dict[int, Counter[str]] = {}
    for gpu in record.plan.gpus if record.plan else ():
        sizes = held[gpu.index] = Counter()
        for holder in gpu.holders:
            sizes[holder.model or holder.name] += holder.bytes or 0
    return held


def _tokens(record: LaunchRecord) -> str | None:
    if record.seen.kv_tokens:
        return f"{record.seen.kv_tokens:,}"
    return f"{record.plan.kv_tokens:,} (planned, not seen)" if record.plan and record.plan.kv_tokens else None
