"""`sidecar probe`: runs the CUDA and NCCL probe for a model, and shows what it measured."""

import argparse
from itertools import cycle, islice

from msgspec import structs
from rich import box
from rich.console import Console
from rich.table import Table

from sidecar.cli.output import console, print_json
from sidecar.core.launches import Launch
from sidecar.core.probes import P2P_DISABLE, ProbeResult, Trial, Tuning
from sidecar.core.text import printable
from sidecar.core.units import GIB, MIB, size_text
from sidecar.probe.service import LEAST_SAVING, MOST_SLOWDOWN, memory_by_card, probe, setting_text, tune
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import resolve_entry
from sidecar.survey.workspace import open_workspace

MOST_RANKS = 64


def probe_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's ID or alias")
    parser.add_argument("--tune", action="store_true", help="also compare NCCL settings by memory and speed")
    parser.add_argument(
        "--ranks",
        type=_rank_count,
        metavar="N",
        help="run N ranks on the model's cards, sharing them if need be; plans do not use the result",
    )
    parser.add_argument("--json", action="store_true", help="print JSON; sizes are bytes")


def _rank_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= MOST_RANKS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MOST_RANKS}")
    return int(text)


def probe_run(arguments: argparse.Namespace) -> int:
    workspace = open_workspace(arguments.config, arguments.swap_config)
    model = workspace.swap_config().find(arguments.model).id
    snapshot = survey(workspace).snapshot
    launch = resolve_entry(workspace, model, snapshot).launch
    if arguments.ranks and launch.gpus:
        launch = structs.replace(launch, gpus=list(islice(cycle(launch.gpus), arguments.ranks)))
    errors = console(stderr=True)
    measured = (tune if arguments.tune else probe)(
        launch,
        snapshot,
        workspace.store,
        timeout=workspace.settings.probe_timeout,
        progress=lambda step: errors.print(f"probe: {printable(step)}", style="dim", soft_wrap=True),
        remember=not arguments.ranks,
    )
    result = measured.baseline if isinstance(measured, Tuning) else measured
    if result.error:
        errors.print(f"sidecar: cannot probe {printable(model)}: {result.error}", soft_wrap=True)
    if arguments.json:
        print_json({"model": model, **structs.asdict(measured)})
    elif not result.error:
        out = console()
        _show_result(out, model, result)
        if isinstance(measured, Tuning):
            _show_tuning(out, measured, launch, applies=not arguments.ranks)
    return 1 if result.error else 0


def _table(first: str, *figures: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _show_result(out: Console, model: str, result: ProbeResult) -> None:
    count = len(result.ranks)
    out.print(f"{printable(model)}: {count} rank{'s' * (count > 1)}, probed in {result.seconds:.1f} s", style="bold")
    table = _table("Rank", "GPU", "CUDA context", "After NCCL init", "After all-reduce", "Total", "On other GPUs")
    for rank in result.ranks:
        sizes = map(_mebibytes, (rank.context, rank.after_init, rank.after_all_reduce, rank.total))
        elsewhere = ", ".join(f"{size_text(size)} on GPU{gpu}" for gpu, size in rank.elsewhere.items())
        table.add_row(str(rank.rank), str(rank.gpu), *sizes, elsewhere or "-")
    out.print(table)
    if count == 1:
        out.print("With one rank the engine sets up no NCCL, so the CUDA context is all there is.")
    else:
        out.print(f"NCCL {printable(result.nccl or '')}, transport {result.transport or 'unknown'}.")
        out.print(f"The all-reduce is correct: latency {_latency(result)}, bandwidth {_bandwidth(result)}.")
    if result.p2p_broken:
        out.print(
            f"It fails with P2P. These figures are with {P2P_DISABLE}=1, which plans will set.",
            style="yellow",
        )


def _show_tuning(out: Console, tuning: Tuning, launch: Launch, *, applies: bool) -> None:
    table = _table("Setting", "Per GPU", "Saved", "Latency", "Bandwidth", "Slower by", "Helps")
    baseline = tuning.baseline
    table.add_row("as it is", _per_gpu(baseline), "", _latency(baseline), _bandwidth(baseline))
    for trial in tuning.trials:
        table.add_row(setting_text(trial.env), *_trial_cells(trial), style="green" if trial.helps else None)
    out.print(table)
    for trial in tuning.trials:
        if trial.result.error:
            out.print(f"{setting_text(trial.env)} failed: {trial.result.error}")
    helpful = [trial for trial in tuning.trials if trial.helps]
    if not helpful:
        out.print(
            f"Nothing helps here: no setting saves {size_text(LEAST_SAVING)} at under {MOST_SLOWDOWN:.0%} of speed."
        )
    for trial in helpful:
        use = "A launch that is short of room can get it."
        if any(name in launch.env for name in trial.env):
            use = "The model sets this variable itself, so change it there."
        out.print(f"{setting_text(trial.env)} saves {size_text(trial.saved)} on each GPU. {use if applies else ''}")


def _trial_cells(trial: Trial) -> list[str]:
    result = trial.result
    if result.error:
        return ["failed"]
    slower = f"{trial.slowdown:.1%}" if result.latency else "-"
    helps = "yes" if trial.helps else "no"
    return [_per_gpu(result), _mebibytes(trial.saved), _latency(result), _bandwidth(result), slower, helps]


def _per_gpu(result: ProbeResult) -> str:
    return _mebibytes(max(memory_by_card(result).values()))


def _mebibytes(size: int | None) -> str:
    return "-" if size is None else f"{round(size / MIB):,} MiB"


def _latency(result: ProbeResult) -> str:
    return f"{result.latency * 1e6:,.0f} us" if result.latency else "-"


def _bandwidth(result: ProbeResult) -> str:
    return f"{result.bandwidth / GIB:.2f} GiB/s" if result.bandwidth else "-"
