"""A launch as Markdown for a bug report. Each section says what is missing from it, and how to get that."""

import os
import platform
import re
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import Struct

from sidecar import __version__
from sidecar.core.clock import date_text
from sidecar.core.errors import InputError
from sidecar.core.launches import Launch
from sidecar.core.paths import home
from sidecar.core.probes import ProbeResult
from sidecar.core.readings import Holder, Running, Snapshot, size_of
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_argv, mask_text, secret_values
from sidecar.core.text import listed, printable
from sidecar.core.units import MIB, size_text
from sidecar.diagnosis.explanation import Explanation, explain_launch
from sidecar.diagnosis.imbalance import AT_LAUNCH, NOTABLE, STEPS, Cards, Excess, excesses, moments_of, owner_of
from sidecar.host.isolated import read_topology
from sidecar.probe.cache import cached_probe
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import resolve_entry
from sidecar.survey.fingerprint import setup_of
from sidecar.survey.running import measure, running_findings, serving_tenants
from sidecar.survey.workspace import Workspace
from sidecar.watch.footprint import AT_FAILURE

_ANY_HOME = r"(?:/var|/usr|/export|/mnt/[a-z])?/(?:home|Users)/[^/\s:;,'\"]+|/root"
_NOW = "now"
_WIDTH = 110
_OWNERS = {"outsider": "an outsider", "stray": "another process's stray CUDA context", "rank": "the rank itself"}
_WATCH_ONE = "Launch it with `sidecar serve` running, and make this report again."


class Markdown:
    """`code` and `block` mask secrets and home folders and escape outside text. The other methods take Markdown."""

    def __init__(self, secrets: Iterable[str], homes: Iterable[str]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)  # longest first, as one may contain another
        folders = sorted(filter(None, {home.rstrip("/") for home in homes}), key=len, reverse=True)
        self._home = re.compile(rf"(?:{'|'.join([*map(re.escape, folders), _ANY_HOME])})(?![\w-])")
        self._parts: list[str] = []

    def __str__(self) -> str:
        return "\n\n".join(self._parts) + "\n"

    def masked(self, text: str) -> str:
        return printable(self._home.sub("~", mask_text(text, self._secrets)))

    def code(self, text: str) -> str:
        text = self.masked(text) or " "
        ticks = _longer_than_any_run(text, 1)
        pad = " " if "`" in text else ""
        return f"{ticks}{pad}{text}{pad}{ticks}"

    def block(self, lines: Iterable[str]) -> None:
        text = "\n".join(map(self.masked, lines))
        fence = _longer_than_any_run(text, 3)
        self.add(f"{fence}text\n{text}\n{fence}")

    def add(self, paragraph: str) -> None:
        self._parts.append(paragraph)

    def heading(self, title: str) -> None:
        self.add(f"### {title}")

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = (headings, ["---"] * len(headings), *rows)
        self.add("\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines))


def _longer_than_any_run(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


class Sources(Struct, kw_only=True):
    model: str
    record: LaunchRecord | None
    explanation: Explanation | None
    snapshot: Snapshot  # today's
    running: Running | None
    topology: str | None
    secrets: list[str]
    homes: list[str]
    # From the config's entry as it is today.
    launch: Launch | None = None
    argv: list[str] = []
    setup: dict[str, str] = {}
    probe: ProbeResult | None = None


def gather(workspace: Workspace, model: str, record: LaunchRecord | None) -> Sources:
    """Starts no probe and no container."""
    store, settings, occupancy = workspace.store, workspace.settings, survey(workspace)
    snapshot, tenant = occupancy.snapshot, serving_tenants(occupancy).get(model)
    inherited = record.surroundings.env if record and record.surroundings else {}
    sources = Sources(
        model=model,
        record=record,
        explanation=explain_launch(workspace, record) if record else None,
        snapshot=snapshot,
        running=measure(tenant.record, snapshot)[0] if tenant else None,
        topology=read_topology() if len(snapshot.gpus) > 1 else None,
        secrets=list(filter(None, (settings.swap_api_key, settings.token))),
        homes=[home(), os.environ.get("HOME", ""), inherited.get("HOME", "")],
    )
    with suppress(InputError):
        sources.secrets += workspace.swap_config().api_keys
        if model in workspace.swap_config().models:
            resolved = resolve_entry(workspace, model, snapshot, may_run=False)
            command, launch = resolved.command, resolved.launch
            sources.launch, sources.argv = launch, mask_argv(command.argv)
            sources.setup = setup_of(command.argv, launch, snapshot)
            sources.probe = cached_probe(launch, snapshot, store)
            sources.secrets += secret_values(command.argv, command.env)
            sources.homes.append(command.env.get("HOME", ""))
    return sources


def report_text(sources: Sources) -> str:
    page, record = Markdown(sources.secrets, sources.homes), sources.record
    page.add(f"## GPU memory of {page.code(sources.model)}")
    if explanation := sources.explanation:
        page.add(f"Launch {explanation.launch.id} of {date_text(explanation.launch.time)}.")
        ending = explanation.ending
        _prose(page, [ending.text, *([f"What to do: {ending.cure}"] if ending.cure else [])])
    else:
        page.add("No launch of this model is on record, so this shows its config and the host as they are now.")
    moments = moments_of(record) if record else _moment_now(sources)
    if sources.running:
        page.heading("As it runs now")
        _prose(page, [finding.text for finding in running_findings(sources.running)])
    if record or not sources.running:
        _verdict(page, moments, record)
    for section in (_versions, _topology, _command, _probe):
        section(page, sources)
    at_failure = record.seen.holders.get(AT_FAILURE) if record else None
    _memory(page, moments | ({"at the failure": at_failure} if at_failure else {}), record, sources)
    _log_lines(page, record)
    return str(page)


def _moment_now(sources: Sources) -> dict[str, Cards]:
    chosen = sources.launch.gpus if sources.launch else None
    cards = {gpu.index: gpu.holders for gpu in sources.snapshot.gpus if chosen is None or gpu.index in chosen}
    return {_NOW: cards} if cards else {}


def _prose(page: Markdown, paragraphs: list[str]) -> None:
    """For sentences that quote users' text. Masking comes first, since a line break could split a secret."""
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    page.block(line for text in paragraphs for line in wrapper.wrap(page.masked(text)))


def _verdict(page: Markdown, moments: dict[str, Cards], record: LaunchRecord | None) -> None:
    page.heading("Verdict")
    if record is None:
        page.add(f"None yet: there is no launch to judge. {_WATCH_ONE}")
        return
    found, is_whole = excesses(moments, record), STEPS["after_kv_cache"] in moments
    last = list(moments.values())[-1] if moments else {}
    if found:
        page.add("\n".join(f"- {_excess_text(page, each, len(last))}" for each in found))
    elif any(holder.bytes is None for holders in last.values() for holder in holders):
        page.add("Not known: this driver gives no memory by process.")
    elif is_whole and len(last) == 1:
        page.add("**No imbalance**: it runs on one GPU, where no outsider or stray CUDA context holds much.")
    elif is_whole:
        page.add(f"**No imbalance**: after the KV cache, no kind of holder differs by {size_text(NOTABLE)} a card.")
    else:
        page.add(f"Not known. Nothing stood out {list(moments)[-1]}." if moments else "Not known.")
    if is_whole:
        return
    if record.seen.watched_start:
        page.add("The start was not seen to finish, so the ranks' own memory cannot be compared.")
    elif not record.seen.gpus and record.seen.outcome in ("failed_start", "cancelled"):
        page.add("It ended before it was seen to hold any GPU memory.")
    elif record.seen.ready_after is not None:
        page.add("It was watched, but not from the start or not by process, so the steps of its start are not known.")
    else:
        page.add(f"Nobody watched this start, so what the engine itself did in it is not known. {_WATCH_ONE}")


def _excess_text(page: Markdown, excess: Excess, cards: int) -> str:
    when = "It was there before the engine started" if excess.since == AT_LAUNCH else f"First seen {excess.since}"
    names = [f"{_process(page, holder)} {size_text(holder.bytes)}" for holder in excess.holders]
    return (
        f"**GPU{excess.gpu} holds {size_text(excess.bytes)} {'extra' if cards > 1 else 'besides the rank'}: "
        f"{_OWNERS[excess.owner]}.** {when}{f': {listed(names)}' if names else ''}."
    )


def _process(page: Markdown, holder: Holder) -> str:
    return page.code(holder.name) + (f" (pid {holder.pid})" if holder.pid else "")


def _versions(page: Markdown, sources: Sources) -> None:
    record, launch = sources.record, sources.launch
    setup = record.setup if record else sources.setup
    installation = (record.plan and record.plan.installation) if record else (launch and launch.installation)
    versions = {
        "Engine": setup.get("engine") or (record and record.engine),
        "NCCL": installation and installation.nccl,
        "Plugins": (setup.get("plugins") or "none") if installation else None,
        "Driver": setup.get("driver") or sources.snapshot.driver,
        "Kernel": platform.release(),
        "llama-swap-sidecar": __version__,
    }
    page.heading("Versions")
    page.table(
        ("Part", "Version"), [(part, page.code(text) if text else "not known") for part, text in versions.items()]
    )
    if changed := [part for part, text in setup.items() if sources.setup.get(part, text) != text]:
        page.add(f"These are the launch's. Changed since, or not readable now: {', '.join(changed)}.")


def _topology(page: Markdown, sources: Sources) -> None:
    snapshot, resolved = sources.snapshot, sources.record or sources.launch
    page.heading("GPUs and topology")
    if not snapshot.gpus:
        page.add(f"No GPU can be read now{f': {page.code(snapshot.error)}' if snapshot.error else ''}.")
        return
    used = resolved.gpus if resolved else None
    rows = [
        (
            f"GPU{gpu.index}",
            page.code(gpu.name),
            page.code(gpu.error) if gpu.error else size_text(gpu.total),
            "not known" if used is None else "yes" if gpu.index in used else "no",
        )
        for gpu in snapshot.gpus
    ]
    page.table(("GPU", "Name", "CUDA's total", "Used by this model"), rows)
    if sources.topology:
        page.block(sources.topology.splitlines())
    elif len(snapshot.gpus) > 1:
        page.add("The links between them could not be read.")


def _command(page: Markdown, sources: Sources) -> None:
    record = sources.record
    page.heading("Command, as given")
    page.block([shlex.join(map(page.masked, record.argv if record else sources.argv))])
    if env := (record.setup if record else sources.setup).get("env"):
        page.add(f"Variables that may affect memory: {page.code(env)}")
    if explanation := sources.explanation:
        page.add(f"The sidecar changed: {', '.join(map(page.code, explanation.changes)) or 'nothing'}. Its reasons:")
        _prose(page, [finding.text for finding in explanation.findings])


def _probe(page: Markdown, sources: Sources) -> None:
    probe = sources.probe
    page.heading("Probe")
    if probe is None:
        page.add("No result is cached for the model as it is configured now. `sidecar probe MODEL` measures one.")
        return
    if probe.error:
        page.add(f"It failed on {date_text(probe.time)}: {page.code(probe.error)}")
        return
    page.add(f"CUDA and NCCL alone, without the engine or its plugins, measured on {date_text(probe.time)}. In MiB:")
    rows = [
        (
            str(rank.rank),
            f"GPU{rank.gpu}",
            *map(_mebibytes, (rank.context, rank.after_init, rank.after_all_reduce, rank.total)),
            ", ".join(f"{_mebibytes(size)} on GPU{gpu}" for gpu, size in rank.elsewhere.items()) or "-",
        )
        for rank in probe.ranks
    ]
    page.table(("Rank", "GPU", "CUDA context", "After NCCL init", "After all-reduce", "Total", "On other GPUs"), rows)
    if probe.nccl:
        broken = " The all-reduce fails with P2P; these figures are without it." if probe.p2p_broken else ""
        page.add(f"NCCL {page.code(probe.nccl)}, transport {page.code(probe.transport or 'unknown')}.{broken}")


def _memory(page: Markdown, moments: dict[str, Cards], record: LaunchRecord | None, sources: Sources) -> None:
    page.heading("Memory by process")
    rows = [
        row
        for gpu in sorted({gpu for cards in moments.values() for gpu in cards})
        for row in _rows_of_card(page, gpu, list(moments.values()), record, sources)
    ]
    if rows:
        page.table(("GPU", "Process", "Whose", *(f"{label[0].upper()}{label[1:]} (MiB)" for label in moments)), rows)
    if missing := [label for label in STEPS.values() if label not in moments]:
        page.add(f"No reading is on record for: {', '.join(missing)}.")
    if record and record.seen.gpus:
        peaks = ", ".join(f"GPU{gpu.index} {_mebibytes(gpu.peak)}" for gpu in record.seen.gpus)
        page.add(f"The most that it was seen to hold, in MiB and without stray CUDA contexts: {peaks}.")
    if record and record.seen.disturbed:
        page.add("Other programs' memory moved during this start.")


def _rows_of_card(
    page: Markdown, gpu: int, moments: list[Cards], record: LaunchRecord | None, sources: Sources
) -> list[list[str]]:
    """A process is known by its PID, and goes by its last name: workers rename themselves."""
    columns = [{holder.pid or holder.name: holder for holder in cards.get(gpu, ())} for cards in moments]
    rows = []
    for key, holder in {key: holder for column in columns for key, holder in column.items()}.items():
        owner: str = owner_of(holder, gpu, record)
        if not record and sources.running and holder.model == sources.model:
            owner = (
                "stray" if any(holder in card.strays for card in sources.running.gpus if card.index == gpu) else "rank"
            )
        if owner == "outsider" and holder.kind not in ("other", "unattributed"):
            owner = holder.kind + (f" {page.code(holder.model)}" if holder.model else "")
        sizes = (_mebibytes(column[key].bytes, "not known") if key in column else "-" for column in columns)
        rows.append([f"GPU{gpu}", _process(page, holder), owner, *sizes])
    totals = (f"**{_mebibytes(size_of(cards[gpu]))}**" if gpu in cards else "-" for cards in moments)
    return [*rows, [f"GPU{gpu}", "**all**", "", *totals]]


def _log_lines(page: Markdown, record: LaunchRecord | None) -> None:
    page.heading("The engine's memory lines, and any patcher's summary")
    if record and record.seen.lines:
        page.block(record.seen.lines)
    else:
        page.add("None are on record. `sidecar serve` takes them from llama-swap's log while a model starts.")


def _mebibytes(size: int | None, unknown: str = "-") -> str:
    return unknown if size is None else f"{round(size / MIB):,}"
