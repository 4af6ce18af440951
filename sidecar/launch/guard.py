"""Getting the guard into an engine through its environment, and using what the guard has reported of it."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.guard import GuardReport
from sidecar.core.launches import GUARD_PLUGIN, Changes, Launch
from sidecar.core.units import MIB
from sidecar.engines.registry import GUARDED_ENGINE, engine_for

WRAP_INSIDE = "put `sidecar exec --` before the engine's own command"

_PREFIX = "SIDECAR_GUARD"
_COMMENT = re.compile(r"(?m)^[ \t]*#.*\n?")
_SIZE_OR_PORT = re.compile(r"(?i)((?:len|length|ctx|context|tokens|size)[ =][0-9]+)|\b[0-9]{4,5}\b")
_WRAPPER = re.compile(r"""\bsidecar(-launch)?["']?\s+(--\S+\s+(\S+\s+)?){0,2}exec\b""")
# With these, the guard is not given: it could not arrive, or its variable would change what the script does.
_OBSTACLES = (
    (
        r"\b(docker|podman|nerdctl)(-compose|\s+(container\s+)?(run|start|exec|compose))\b",
        "starts a container, which the guard cannot enter",
    ),
    (r"\bsystemctl\s+(--\S+\s+)*(re)?start\b|\bsystemd-run\b", "starts a service, which the guard cannot enter"),
    (
        r"""\$\{PYTHONPATH:?[-=][^}]|-z\s+"?\$\{?PYTHONPATH|setdefault\(.PYTHONPATH""",
        "has a default for PYTHONPATH, which loading the guard would displace",
    ),
)
# With these it is given all the same, since the line may not apply to the engine.
_DOUBTS = (
    (
        r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)",
        "replaces PYTHONPATH",
        "Begin its value with `${PYTHONPATH:+$PYTHONPATH:}`.",
    ),
    (r"\b(unset|-u)\s+PYTHONPATH|\benv\s+-i\b", "clears PYTHONPATH", f"In it, {WRAP_INSIDE}."),
    (rf"\bVLLM_PLUGINS=(?!\S*{GUARD_PLUGIN})", "sets VLLM_PLUGINS", f"Add {GUARD_PLUGIN} to that list."),
    (r"\bpython[\d.]*\s+-[IE]\b", "runs Python with -I or -E", "Remove that option."),
)


class GuardFiles(Struct, frozen=True):
    folder: str
    host_folder: str | None  # the same folder as the container engine's host names it, if that is known
    may_write: bool = False  # it is for a launch, and not for a dry run


class GuardUnusable(OSError):
    """The guard cannot be added to this command, for this reason."""


def loading_env(folder: str, env: Mapping[str, str]) -> dict[str, str]:
    """The overrides that make vLLM load the guard, for an engine whose environment is `env`."""
    if ":" in folder:
        raise InputError(f"the guard's folder {folder} has a colon in its path, which PYTHONPATH cannot hold")
    # Plugins load in the order of sys.path, and the guard must be first.
    own_path = env.get("PYTHONPATH", "")
    overrides = {}
    if own_path.split(":")[0] != folder:
        overrides["PYTHONPATH"] = f"{folder}:{own_path}" if own_path else folder
    allowed = env.get("VLLM_PLUGINS")
    if allowed is not None and GUARD_PLUGIN not in allowed.split(","):
        overrides["VLLM_PLUGINS"] = f"{allowed},{GUARD_PLUGIN}" if allowed else GUARD_PLUGIN
    return overrides


def guard_settings(launch: Launch, changes: Changes) -> dict[str, str]:
    """The variables that tell the guard what to do, apart from any that the user has set."""
    rescue, report = changes.rescue, launch.report
    settings = {
        "": changes.guard != "off" and changes.guard,
        "_RESCUE_MIB": rescue and max(1, rescue.room // MIB),
        "_LEAST_MIB": rescue and rescue.least // MIB,
        "_CAP": changes.cap,
        "_CAP_FOR": changes.cap and report and report.stamp,
    }
    return {
        _PREFIX + name: str(value) for name, value in settings.items() if value and not launch.env.get(_PREFIX + name)
    }


def guard_env(launch: Launch, changes: Changes, folder: str) -> dict[str, str]:
    return loading_env(folder, launch.env) | guard_settings(launch, changes) if changes.loads_guard else {}


def without_guard(env: Mapping[str, str], state_dir: str) -> dict[str, str]:
    """The overrides that undo what an outer wrapper gave to a script. An empty variable counts as unset."""
    paths = env.get("PYTHONPATH", "").split(":")
    own_paths = [path for path in paths if os.path.dirname(path) != os.path.join(state_dir, "guard")]
    if own_paths == paths:
        return {}
    undone = {name: "" for name, value in env.items() if name.startswith(_PREFIX) and value != "off"}
    undone["PYTHONPATH"] = ":".join(own_paths)
    if "VLLM_PLUGINS" in env:
        undone["VLLM_PLUGINS"] = ",".join(name for name in env["VLLM_PLUGINS"].split(",") if name != GUARD_PLUGIN)
    return undone


class ScriptText:
    """A command that hides its engine, with the scripts that it names. It is searched, and never evaluated."""

    def __init__(self, words: Sequence[str], scripts: Sequence[bytes] = ()) -> None:
        self._command = _COMMENT.sub("", " ".join(words))
        self._scripts = _COMMENT.sub("", "\n".join(map(os.fsdecode, scripts)))
        self._text = f"{self._command}\n{self._scripts}"

    def stamp(self) -> str:
        """Changes when the command or a script is edited. Ports are left out: they shift when a model is added."""
        without_ports = _SIZE_OR_PORT.sub(r"\1", self._command)
        return f"{zlib.crc32(os.fsencode(without_ports + self._scripts)):08x}"

    def mentions(self, names: Sequence[str]) -> bool:
        return any(name in self._text.lower().replace("_", "-") for name in names)

    def has_wrapper(self) -> bool:
        return bool(_WRAPPER.search(self._text))

    def obstacle(self) -> str | None:
        return next((f"the script {does}" for pattern, does in _OBSTACLES if re.search(pattern, self._text)), None)

    def doubt(self) -> str | None:
        found = ((does, cure) for pattern, does, cure in _DOUBTS if re.search(pattern, self._text))
        return next((f"The script {does}, which may hide the guard. {cure}" for does, cure in found), None)


def take_report(launch: Launch, report: GuardReport) -> None:
    """Describes a hidden engine as the guard found it at an earlier launch of the same command."""
    engine = engine_for(GUARDED_ENGINE)
    value = [f"{engine.value_flag}={report.value}"] if report.value else []
    args = engine.read_arguments([f"--model={report.model}", *report.flags, *value], lambda _: None)
    args.host, args.port = launch.args.host, launch.args.port
    launch.engine, launch.args, launch.report = engine.name, args, report
    launch.notes.append(f"It is planned as the guard last found it, with the model {report.model}.")
    launch.env = {name: text for name, text in launch.env.items() if name != "CUDA_VISIBLE_DEVICES"} | report.env
