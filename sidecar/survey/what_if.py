"""Plans a command that is not in the config as it stands: an entry with other flags, or a new command."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import takewhile

from msgspec import structs

from sidecar.core.errors import InputError
from sidecar.core.guard import GuardReport
from sidecar.core.launches import Command, Launch
from sidecar.core.plans import Finding
from sidecar.core.secrets import mask_text
from sidecar.core.settings import ModelSettings
from sidecar.engines.base import WrittenFlag
from sidecar.engines.registry import engine_for
from sidecar.launch.shapes import describe, edit, engine_arguments, resolve
from sidecar.survey.dry_run import DryRun
from sidecar.survey.fingerprint import entry_env
from sidecar.survey.inputs import ResolvedCommand, resolve_command
from sidecar.swap.wrapping import unwrap

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def changed(
    dry_run: DryRun,
    base: ResolvedCommand,
    flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    *,
    drop: str | None = None,
) -> ResolvedCommand | None:
    """With those flags and variables added or replaced, and without the flag `drop`. None if they cannot reach it."""
    report = base.launch.report and _changed_report(base.launch, base.launch.report, flags, env or {}, drop)
    command = base.command if report else edit(base.command, base.settings, base.launch, flags, env or {}, drop)
    if not command:
        return None
    gpus, store = dry_run.snapshot.gpus, dry_run.workspace.store
    launch = resolve(command, base.settings, gpus, store, may_run=False, report=report)
    return structs.replace(base, command=command, launch=launch)


def _changed_report(
    launch: Launch, report: GuardReport, flags: Sequence[str], env: Mapping[str, str], drop: str | None
) -> GuardReport:
    """For an engine that a script hides: what the guard would report if the script were edited so."""
    engine = engine_for(launch.engine)
    value = [f"{engine.value_flag}={report.value}"] if report.value else []
    spans = (flags[flag.start : flag.end] for flag in engine.flags_in(flags))
    spelled = [word for span in spans for word in (["=".join(span)] if len(span) == 2 else span)]  # as the guard does
    words = engine.with_flags([*report.flags, *value], spelled, drop)
    args = engine.read_arguments(words, lambda _: None)
    if not args.problem:  # the value is no part of a set-up, so it is kept apart from the flags
        words = engine.with_flags(words, [], (engine.value_flag or "").lstrip("-"))
    return structs.replace(report, flags=words, value=args.utilization, env=report.env | dict(env))


def _leading_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """`NAME=value`, or a container's `-e NAME=value`, and the words that follow them."""
    leading = list(takewhile(lambda word: word == "-e" or _ASSIGNMENT.match(word), words))
    while leading[-1:] == ["-e"]:
        leading.pop()
    return entry_env([word for word in leading if word != "-e"]), words[len(leading) :]


def entry_with_flags(dry_run: DryRun, model: str, words: list[str]) -> tuple[ResolvedCommand, list[Finding]]:
    """Variables may come first, as in an option's text. Also gives what there is to say about the words."""
    base = dry_run.resolve(model)
    engine, (env, words) = engine_for(base.launch.engine), _leading_variables(words)
    if not (resolved := changed(dry_run, base, words, env)):
        if not words or (env and changed(dry_run, base, words)):
            raise InputError(f"no variable can be passed to the engine of {base.model} from outside its command")
        raise InputError(
            f"the command of {base.model} does not show its engine's flags, so they cannot be changed; "
            "plan the engine's own command, as in `sidecar plan -- vllm serve ...`"
        )
    flags = engine.flags_in(words)
    covered = {at for flag in flags for at in range(flag.start, flag.end)}
    if loose := [word for at, word in enumerate(words) if at not in covered]:
        if _ASSIGNMENT.match(loose[0]):
            raise InputError(f"the variable {loose[0].partition('=')[0]} must come before the flags")
        raise InputError(f"{mask_text(loose[0])!r} belongs to no flag; to plan a whole command, leave MODEL out")
    if (problem := resolved.launch.args.problem) and problem != base.launch.args.problem:
        raise InputError(problem)

    def has_effect(flag: WrittenFlag) -> bool:
        alone = changed(dry_run, base, words[flag.start : flag.end])
        return alone is not None and _figures(alone.launch) != _figures(base.launch)

    findings = list(_about_flags(dry_run, resolved, [flag for flag in flags if flag.caveat or not has_effect(flag)]))
    if idle := [name for name in env if not _variable_counts(dry_run, base, words, env, name)]:
        findings.append(Finding("uncounted_variables", "info", f"No figure here changes with {', '.join(idle)}."))
    if resolved.launch.args.tp != base.launch.args.tp:
        findings += _about_tp(resolved.launch)
    if words and (resolved.command.service_flags or resolved.launch.report):
        place = "Compose service" if base.launch.launcher == "compose" else "script"
        text = f"Planned as if the engine's command in its {place} ended in {shlex.join(words)}."
        findings.append(Finding("flags_elsewhere", "info", text))
    return resolved, findings


def _variable_counts(dry_run: DryRun, base: ResolvedCommand, words: list[str], env: dict[str, str], name: str) -> bool:
    others = {key: value for key, value in env.items() if key != name}
    given, without = (changed(dry_run, base, words, each) for each in (env, others))
    return not given or not without or _planned(dry_run, given) != _planned(dry_run, without)


def _about_tp(launch: Launch) -> Iterator[Finding]:
    tp, sizes = launch.args.tp or 1, launch.size.tp_sizes if launch.size else []
    if sizes and tp not in sizes and not launch.args.multi_host:
        text = (
            f"The model's heads and widths do not divide among {tp} ranks, so {engine_for(launch.engine).title} is "
            f"likely to refuse it whatever fits in memory. They divide among {', '.join(map(str, sizes))}."
        )
        yield Finding("uneven_tp", "warning", text)


def new_command(dry_run: DryRun, words: list[str]) -> tuple[ResolvedCommand, list[Finding]]:
    """As a shell would take it: in this folder and environment, with any leading `NAME=value`."""
    if len(words) == 1 and not os.path.exists(words[0]):
        try:
            words = shlex.split(words[0].replace("\\\n", " "))
        except ValueError as error:
            raise InputError(f"the command cannot be split into words: {error}") from None
    env, words = _leading_variables(words)
    if not (argv := unwrap(words).argv):
        raise InputError("no command follows `--`")
    if argv[0].startswith("-"):
        raise InputError(f"{argv[0]} is a flag, so name the model before it: sidecar plan MODEL -- FLAG...")
    command = Command(argv=argv, env=os.environ | env, cwd=os.getcwd())
    name = mask_text(os.path.basename((describe(command, ModelSettings()).args.model or argv[0]).rstrip("/")))
    if dry_run.config and name in dry_run.config.models:  # that entry's settings and groups are not this command's
        name += " (new)"
    workspace, snapshot = dry_run.workspace, dry_run.snapshot
    resolved = resolve_command(
        name, command, workspace.settings, dry_run.mode, snapshot, workspace.store, may_run=dry_run.may_run
    )
    if problem := resolved.launch.args.problem:
        raise InputError(problem)
    flags = engine_for(resolved.launch.engine).flags_in(engine_arguments(command, resolved.settings))
    return resolved, [*_about_flags(dry_run, resolved, flags), *_about_tp(resolved.launch)]


def _about_flags(dry_run: DryRun, resolved: ResolvedCommand, flags: list[WrittenFlag]) -> Iterator[Finding]:
    """Names each flag that may bear on memory, but without which the plan would be the same."""
    engine, unknown, uncounted = engine_for(resolved.launch.engine), [], []
    known = engine.known_flags()
    for flag in {flag.name: flag for flag in flags}.values():
        if flag.caveat:
            yield Finding("doubtful_flag", "warning", flag.caveat)
        if flag.caveat or flag.harmless:
            continue
        without = changed(dry_run, resolved, drop=flag.name)
        if not without or _figures(without.launch) != _figures(resolved.launch):
            continue
        if _planned(dry_run, without) != _planned(dry_run, resolved):  # the planner reads a few flags by name
            continue
        if flag.known:
            uncounted.append(flag.written)
        else:
            near = get_close_matches(flag.written.replace("_", "-"), known, n=1, cutoff=0.8)
            unknown.append(flag.written + "".join(f" (did you mean {each}?)" for each in near))
    if unknown:
        text = f"Not understood, and so not counted: {', '.join(unknown)}."
        yield Finding("unknown_flags", "warning", text)
    if uncounted:
        text = f"No figure here changes with {', '.join(uncounted)}, although what {engine.title} takes may."
        yield Finding("uncounted_flags", "info", text)


def _planned(dry_run: DryRun, resolved: ResolvedCommand) -> tuple[object, ...]:
    plan = dry_run.trial(resolved)
    return plan.gpus, plan.kv_tokens, plan.max_context, plan.verdict


def _figures(launch: Launch) -> Launch:
    """All that is understood of a launch. Only an engine with a `demand` lists no flag but those that it counts."""
    if engine_for(launch.engine).has_demand:
        return structs.replace(launch, demand=None)
    return structs.replace(launch, report=None, args=structs.replace(launch.args, memory_flags={}))
