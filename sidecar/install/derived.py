"""Renders the derived config, which llama-swap loads in place of the user's."""

import copy
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import structs

from sidecar.core.errors import InputError
from sidecar.core.launches import Command, Launch
from sidecar.core.paths import writable_by_others, write_if_changed
from sidecar.core.text import printable
from sidecar.engines.registry import find_engine
from sidecar.install.launcher import install_launcher
from sidecar.launch.devices import stays_on_cpu
from sidecar.launch.prefixes import strip_prefixes
from sidecar.launch.scripts import WITHOUT_GPU
from sidecar.launch.shapes import rewrite
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import DryRun, resolve_entry
from sidecar.survey.fingerprint import entry_env
from sidecar.survey.swap_lookup import running_swap
from sidecar.survey.workspace import Workspace
from sidecar.swap.config import Entry
from sidecar.swap.deriving import Derivation, Edit, Prefix, Replacement
from sidecar.swap.nodes import quoted
from sidecar.swap.source import ConfigSource, origin_of
from sidecar.swap.splitting import split_command
from sidecar.swap.wrapping import is_wrapped

DERIVED_NAME = "llama-swap.yaml"
STATIC_NOTE = "These are today's values. They go stale when what else is on the GPUs, an engine or a model changes."


@dataclass(frozen=True)
class Rendered:
    path: str
    changed: bool
    models: list[str]  # those whose command differs from the source's
    warnings: list[str]


def derived_path(workspace: Workspace) -> str:
    return workspace.settings.derived_config or os.path.join(workspace.state_dir, DERIVED_NAME)


def render_derived(workspace: Workspace, output: str | None = None) -> Rendered:
    """Wraps every command that could use a GPU. The file is written only if its content changes."""
    path, derivation = _begin(workspace, output)
    prefix = install_launcher(workspace.state_dir)
    if workspace.settings_path:
        prefix += ["--config", workspace.settings_path]
    edits = {
        model: Prefix(prefix) for model, entry in derivation.as_written.items() if _needs_wrapper(workspace, entry)
    }
    return _write(path, derivation, edits)


def render_static(workspace: Workspace, output: str | None = None) -> Rendered:
    """Bakes today's plans into the commands, which then need nothing of the sidecar."""
    path, derivation = _begin(workspace, output)
    unguarded = copy.copy(workspace)  # the guard is a file of the sidecar's, so no plan may count on it
    models = {name: structs.replace(own, guard=None) for name, own in workspace.settings.models.items()}
    unguarded.settings = structs.replace(workspace.settings, guard="off", models=models)
    occupancy = survey(unguarded)
    if not occupancy.snapshot.gpus:
        raise InputError("no GPU can be read here, so there are no values to write; `sidecar doctor` says why")
    edits: dict[str, Edit] = {}
    for model, entry in derivation.config.models.items():
        if not _needs_wrapper(workspace, entry):
            continue
        plan = DryRun(unguarded, occupancy).plan(model)
        if plan.verdict == "will_not_fit":
            derivation.warnings.append(f"model {quoted(model)} will not fit today; `sidecar plan` says why")
        if plan.argv != entry.argv or plan.env:
            words = split_command(derivation.as_written[model].template)
            command = structs.replace(workspace.command_for(entry), argv=words)
            launch = resolve_entry(unguarded, model, occupancy.snapshot).launch
            template = rewrite(command, unguarded.settings.for_model(model), launch, plan.changes, None).argv
            edits[model] = Replacement(template, plan.argv, [f"{name}={value}" for name, value in plan.env.items()])
    return _write(path, derivation, edits, STATIC_NOTE)


def _needs_wrapper(workspace: Workspace, entry: Entry) -> bool:
    """Judged by the entry's words and its `gpus` setting, never by a file or a program.

    Any change of the derived config stops every model, while a needless wrapper costs a tenth of a second.
    """
    if not entry.argv or is_wrapped(entry.argv):
        return False
    if (gpus := workspace.settings.for_model(entry.id).gpus) is not None:
        return bool(gpus)
    inner = strip_prefixes(Command(argv=entry.argv, env=entry_env(entry.env), cwd="/"), read_file=lambda path: None)
    if found := find_engine(inner.tail):
        engine, start = found
        return not stays_on_cpu(Launch(engine=engine, launcher="native", env=inner.env), inner.tail[start:])
    return inner.name not in WITHOUT_GPU


def _begin(workspace: Workspace, output: str | None) -> tuple[str, Derivation]:
    source = workspace.required_source()
    derivation = Derivation(source, workspace.config_env)
    path = os.path.abspath(output or derived_path(workspace))
    _check_destination(path, source, derivation.config.files)
    if (other := origin_of(path)) and other.resolved() != source.resolved() and _is_loaded(path, other):
        raise InputError(
            f"{printable(path)} is derived from {printable(str(other))}, and a running llama-swap uses it; "
            "name another file with -o, or stop that llama-swap first"
        )
    if os.path.dirname(path) == workspace.state_dir:
        os.makedirs(workspace.state_dir, mode=0o700, exist_ok=True)
    return path, derivation


def _is_loaded(path: str, origin: ConfigSource) -> bool:
    swap = running_swap(origin)
    return bool(swap and swap.source and swap.source.resolved().file == os.path.realpath(path))


def _check_destination(path: str, source: ConfigSource, files: list[str]) -> None:
    folder = os.path.dirname(path)
    if os.path.exists(path) and any(os.path.samefile(path, file) for file in files):
        problem = "is the source, which is never written"
    elif source.folder and os.path.realpath(folder) == os.path.realpath(source.folder):
        problem = "is in the config folder, where llama-swap would load it beside its source"
    elif os.path.exists(path) and not (os.path.isfile(path) and (origin_of(path) or not os.path.getsize(path))):
        problem = "exists, and is not a derived config"
    else:
        return
    raise InputError(f"{printable(path)} {problem}; choose another place with -o or the `derived_config` setting")


def _write(path: str, derivation: Derivation, edits: Mapping[str, Edit], note: str = "") -> Rendered:
    text, models = derivation.text(edits, note)
    try:
        changed = write_if_changed(os.path.realpath(path), text.encode(), _mode(derivation.config.files))
    except OSError as error:
        raise InputError(f"{printable(path)}: cannot write the derived config: {error.strerror}") from None
    if part := writable_by_others(path):
        derivation.warnings.append(f"another user can write to {printable(part)}, and so replace the derived config")
    return Rendered(path, changed, models, derivation.warnings)


def _mode(files: list[str]) -> int:
    """Readable by others only if anyone can reach and read every source."""
    mode = 0o644
    for file in map(os.path.realpath, files):
        mode &= os.stat(file).st_mode | stat.S_IRUSR
        while file != (file := os.path.dirname(file)):
            mode &= 0o644 if os.stat(file).st_mode & stat.S_IXOTH else 0o600
    return mode if mode & 0o044 == 0o044 else mode & 0o600
