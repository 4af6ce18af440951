"""What fits together: as a drawing of the cards, as text, and as YAML for llama-swap's routers."""

import re
from collections.abc import Collection, Iterable, Iterator

import msgspec
from rich.console import Console
from rich.text import Text

from sidecar.cli.bars import LOOKS, MODEL_LOOKS, bar
from sidecar.core.text import printable
from sidecar.core.units import size_text
from sidecar.planner.explain import MOST_MODELS_NAMED, shortfall_text
from sidecar.planner.together import Sets
from sidecar.survey.packing import CardUse, Packing
from sidecar.swap.capacity import CapacityRouting

_MOST_SHOWN = 10
_WIDEST_BAR = 60
_BESIDE_THE_BAR = 30  # columns
_PERSISTENT_COST = 100
_NEEDS_THE_WRAPPER = "# It counts on the models starting through the sidecar, which holds each to its share."
_USABLE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*", re.ASCII)


def show_cards(console: Console, cards: list[CardUse]) -> None:
    if not any(card.models for card in cards):
        return
    console.print(Text("\nEach card under its fullest allowed combination", "bold"))
    width, indent = max(10, min(_WIDEST_BAR, console.width - _BESIDE_THE_BAR)), len(f"GPU{cards[-1].gpu} ")
    for card, following in zip(cards, [*cards[1:], None], strict=True):
        pieces = _pieces(card)
        left = card.space - sum(share.bytes for share in card.models)
        drawn = bar([(kind, size) for kind, size, _ in pieces], card.total, width)
        end = f" {size_text(max(0, left))} idle" if card.fits else Text(" does not fit", "bold red")
        console.print(Text.assemble(f"GPU{card.gpu}".ljust(indent), drawn, end))
        if pieces and (following is None or _pieces(following) != pieces):  # cards that are alike share a legend
            labels = (Text.assemble(LOOKS[kind].mark(), f" {name} {size_text(size)}") for kind, size, name in pieces)
            for line in _filled_lines(labels, console.width - indent):
                console.print(Text(" " * indent) + line)


def _filled_lines(labels: Iterable[Text], width: int) -> list[Text]:
    """No label is broken across lines."""
    lines: list[Text] = []
    for label in labels:
        if lines and lines[-1].cell_len + 2 + label.cell_len <= width:
            lines[-1].append("  ").append_text(label)
        else:
            lines.append(label)
    return lines


def _pieces(card: CardUse) -> list[tuple[str, int, str]]:
    """Each with its look, size and name."""
    shares = sorted(card.models, key=lambda share: -share.bytes)
    most = len(MODEL_LOOKS)
    named = [(share.bytes, printable(share.model)) for share in shares]
    if len(named) > most:
        named[most - 1 :] = [(sum(size for size, _ in named[most - 1 :]), f"{len(named) - most + 1} more")]
    others = [("outsider", card.total - card.space, "others")] if card.total > card.space else []
    return [*others, *((kind, size, name) for kind, (size, name) in zip(MODEL_LOOKS, named, strict=False))]


def show_packing(console: Console, packing: Packing) -> None:
    # Long lists are cut short, and would all read alike, so each card's worst stands for them.
    worst_last = reversed(packing.shortfalls)
    shown = {short.gpu if len(short.models) > MOST_MODELS_NAMED else tuple(short.models): short for short in worst_last}
    lines = [shortfall_text(short) for short in sorted(shown.values(), key=lambda short: -short.bytes)[:_MOST_SHOWN]]
    if len(packing.shortfalls) > len(lines):
        lines.append("More combinations do not fit.")
    if lines:
        lines.append("`sidecar plan --matrix` prints the combinations that do fit.")
    if packing.problems:
        lines += packing.problems[:_MOST_SHOWN]
        if (more := len(packing.problems) - _MOST_SHOWN) > 0:
            lines.append(f"The capacities have {more:,} more faults.")
        lines.append("`sidecar plan --capacity` prints capacities from the sidecar's sizes.")
    if packing.unknown:
        lines.append(f"Not checked until a launch has been watched: {', '.join(packing.unknown)}.")
    if lines:
        console.print(Text("\nRunning together", "bold"))
        console.print("\n".join(map(printable, lines)))


def matrix_block(sets: Sets, unknown: list[str], models: Collection[str], persistent: Collection[str]) -> str:
    """A model that is left out runs alone."""
    unknown_kept = [model for model in unknown if model in persistent]
    kept, guests = [*sets.kept, *unknown_kept], [model for model in unknown if model not in persistent]
    extra = [[model, *beside, *unknown_kept] for model, beside in sets.evicting.items() if beside or unknown_kept]
    extra += [[model, *kept] for model in guests if kept]
    named = {model for chosen in (kept, *extra, *(each for part in sets.parts for each in part)) for model in chosen}
    spare = (f"m{number}" for number in range(1, 2 * len(models) + 1) if f"m{number}" not in models)
    variables = {model: next(spare) for model in sorted(named) if not _USABLE_NAME.fullmatch(model)}

    def joined(chosen: list[str]) -> str:
        return " & ".join(variables.get(model, model) for model in chosen)

    lines = ["# Replaces `groups:` or `matrix:` in llama-swap's config.", _NEEDS_THE_WRAPPER]
    if unknown:
        fate = "not checked, and left beside the persistent models only" if kept else "left to run alone"
        lines.append(f"# Of unknown size, and so {fate}: {_quoted(', '.join(unknown))}")
    if sets.evicting:
        lines.append(f"# Not sure to fit beside the persistent models: {_quoted(', '.join(sets.evicting))}")
    if sets.too_large:
        lines.append(f"# Too large for their cards, even alone: {_quoted(', '.join(sets.too_large))}")
    lines.append("matrix:")
    if variables:
        lines += ["  vars:", *(f"    {name}: {_quoted(model)}" for model, name in variables.items())]
    lines.append("  sets:")
    if len(sets.parts) == 1:
        lines += [f"    fits{at}: {_quoted(joined(kept + chosen))}" for at, chosen in enumerate(sets.parts[0], 1)]
    else:
        choices = [f"({' | '.join(map(joined, part))})" if part[1:] else joined(part[0]) for part in sets.parts]
        lines.append(f"    fits: {_quoted(' & '.join(filter(None, [joined(kept), *choices])))}")
    lines += [f"    other{at}: {_quoted(joined(chosen))}" for at, chosen in enumerate(extra, 1)]
    return "\n".join(lines) + "\n"


def capacity_block(routing: CapacityRouting, unknown: list[str], persistent: Collection[str]) -> str:
    return "".join(f"{line}\n" for line in _capacity_lines(routing, unknown, persistent))


def _capacity_lines(routing: CapacityRouting, unknown: list[str], persistent: Collection[str]) -> Iterator[str]:
    yield "# For llama-swap v267 and later; sizes are MiB. This replaces `groups:` or `matrix:`."
    yield "# Add each model's keys to its entry."
    yield _NEEDS_THE_WRAPPER
    yield from ("routing:", "  router:", "    use: capacity", "    settings:", "      capacity:", "        pools:")
    yield from (f"          {pool}: {size}" for pool, size in routing.pools.items())
    yield "models:"
    for model, amounts in routing.amounts.items():
        yield f"  {_quoted(model)}:"
        note = "  # its size is unknown, so it has its cards to itself" if model in unknown else ""
        yield f"    capacities: {{{', '.join(f'{pool}: {size}' for pool, size in amounts.items())}}}{note}"
        if model in persistent:
            yield f"    evict_cost: {_PERSISTENT_COST}  # it is persistent, so others go first"


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
