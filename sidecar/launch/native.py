"""An engine, or any other server, that the command runs directly."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial

from sidecar.core.invocation import find_on_path
from sidecar.core.launches import Changes, EngineName, Installation, Launch
from sidecar.core.paths import with_parents
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.interpreters import interpreter_of, is_python
from sidecar.engines.registry import engine_for
from sidecar.launch.devices import place, place_as_set, rule_out_gpus, stays_on_cpu
from sidecar.launch.guard import GuardFiles
from sidecar.launch.options import has_option, last_value, read_options, values_of
from sidecar.launch.prefixes import InnerCommand, UvCall, shebang
from sidecar.launch.programs import read_small_file
from sidecar.launch.shape import (
    Rewritten,
    Shape,
    block_guard,
    engine_overrides,
    engine_port,
    local_url,
    open_to_changes,
)
from sidecar.state.store import Store

IGNORED_PYTHONPATH = (
    "its Python starts with -I or -E, so it ignores the PYTHONPATH that loads the guard",
    "start it as `python -m vllm.entrypoints.cli.main serve ...`, without -I or -E",
)


def python_has_option(words: Sequence[str], *names: str) -> bool:
    if not words or not is_python(words[0]):
        return False
    return has_option(read_options(words, 1, ("-m", "-c", "-W", "-X"), until=("-m", "-c"))[0], *names)


class NativeShape(Shape):
    def __init__(self, inner: InnerCommand, settings: ModelSettings, engine: EngineName, arguments: list[str]) -> None:
        super().__init__(inner, settings)
        self.engine = engine
        self.arguments = arguments  # the engine's own, which end the command
        self.python, self.program = self._find_programs()
        python_words = inner.tail if is_python(inner.name) else shebang(self.program)
        self.ignores_pythonpath = python_has_option(python_words, "-I", "-E")

    def describe(self) -> Launch:
        inner, engine = self.inner, self.engine
        args = engine_for(engine).read_arguments(self.arguments, inner.read_file)
        launch = Launch(engine=engine, launcher="native", args=args, env=inner.env)
        launch.url = local_url(args.host, engine_port(engine, args))
        open_to_changes(launch)
        if not inner.takes_env:
            block_guard(launch, "sudo drops the variables that load the guard", "put `env` after `sudo`")
            launch.takes_env = False
        if self.ignores_pythonpath:
            block_guard(launch, *IGNORED_PYTHONPATH)
        rule_out_gpus(launch, self.settings, stays_on_cpu(launch, self.arguments))
        return launch

    def resolve(self, gpus: Sequence[Gpu], store: Store, may_run: bool) -> Launch:
        launch, inner = self.describe(), self.inner
        if self.settings.gpus:
            place_as_set(launch, gpus, self.settings.gpus)
        else:
            place(launch, gpus)
        if engine_for(self.engine).value_flag:
            pinned = pinned_version(inner.uv, self.engine) if inner.uv else None
            launch.installation = self.installation(self.engine, self._find_installation(), pinned)
            launch.size = self.size_on_host(launch, gpus)
        self.add_demand(launch, gpus, store, inner.env, partial(os.path.join, inner.cwd))
        return launch

    def rewrite(self, launch: Launch, changes: Changes, guard: GuardFiles | None) -> Rewritten:
        words = self.inner.words
        if changes.utilization is not None:
            head = words[: len(words) - len(self.arguments)]
            words = head + engine_for(self.engine).with_value(self.arguments, changes.utilization)
        return self.deliver(words, engine_overrides(launch, changes, guard.folder if guard else None))

    def arguments_at(self) -> int:
        return len(self.inner.words) - len(self.arguments)

    def _find_programs(self) -> tuple[str | None, str | None]:
        """uv's interpreter, if uv runs the command, and the file that the command's first word names."""
        inner = self.inner
        if not inner.uv or "/" in inner.tail[0]:
            return None, inner.program()
        if not (python := uv_python(inner.uv, self.engine, inner.env)):
            return None, None
        return python, find_on_path(inner.tail[0], os.path.dirname(python), inner.cwd) or inner.program()

    def _find_installation(self) -> Installation | None:
        inner = self.inner
        as_module = is_python(inner.name)
        if as_module:
            interpreter = self.python or self.program
        else:
            interpreter = interpreter_of(self.program, inner.env) if self.program else None
        if not interpreter:
            return None
        env = inner.env | {"PYTHONPATH": ""} if self.ignores_pythonpath else inner.env
        from_cwd = as_module and not python_has_option(inner.tail, "-I", "-P")
        key = (self.engine, interpreter, frozenset(env.items()), inner.cwd, from_cwd)
        if key not in self.installations:
            self.installations[key] = engine_for(self.engine).find_installation(
                interpreter, env, inner.cwd, extra_paths=[inner.cwd] if from_cwd else []
            )
        return self.installations[key]


def pinned_version(call: UvCall, package: str) -> str | None:
    """The version in `vllm==0.11.0` or `vllm@0.11.0`."""
    for request in _requests(call):
        if match := re.fullmatch(rf"{package}(?:\[[\w,-]*\])?(?:==|@)(\d[\w.+]*)", request.replace(" ", "")):
            return match[1]
    return None


def _requests(call: UvCall) -> list[str]:
    extra = ",".join(values_of(call.options, "-w", "--with", "--with-editable", "--from")).split(",")
    return [*extra, call.target] if call.tool else extra


def uv_python(call: UvCall, package: str, env: Mapping[str, str]) -> str | None:
    """The interpreter whose `package` would run. None where uv would build an environment on the spot."""
    if has_option(call.options, "--isolated", "--with-requirements"):
        return None
    if call.tool:
        return _installed_tool(call, package, env)
    if any(re.match(rf"(.*/)?{package}(?![\w-])", request) for request in _requests(call)):
        return None
    wanted = last_value(call.options, "-p", "--python") or env.get("UV_PYTHON") or ""
    start = os.path.abspath(os.path.join(call.cwd, last_value(call.options, "--project") or env.get("UV_PROJECT", "")))
    root = None if has_option(call.options, "--no-project") else _project_root(start)
    active = env.get("VIRTUAL_ENV")
    if root and not (active and has_option(call.options, "--active")):
        return _python_in(os.path.join(root, env.get("UV_PROJECT_ENVIRONMENT") or ".venv"), wanted)
    if "/" in wanted and not root:
        path = os.path.join(call.cwd, wanted)
        return path if os.path.isfile(path) else _python_in(path, "")
    conda = env.get("CONDA_PREFIX") if env.get("CONDA_DEFAULT_ENV") not in ("base", "root") else None
    nearby = (os.path.join(folder, ".venv") for folder in with_parents(os.path.abspath(call.cwd)))
    if venv := active or conda or next(filter(os.path.isdir, nearby), None):
        return _python_in(os.path.join(call.cwd, venv), wanted)
    path = env.get("PATH", os.defpath)
    return None if wanted else find_on_path("python", path, call.cwd) or find_on_path("python3", path, call.cwd)


def _installed_tool(call: UvCall, package: str, env: Mapping[str, str]) -> str | None:
    """uvx reuses what `uv tool install` left, unless it is asked for anything else."""
    if any(request not in ("", package) for request in _requests(call)) or has_option(call.options, "-p", "--python"):
        return None
    data = env.get("XDG_DATA_HOME") or os.path.join(env.get("HOME", "/"), ".local", "share")
    return _python_in(os.path.join(call.cwd, env.get("UV_TOOL_DIR") or os.path.join(data, "uv", "tools"), package), "")


def _project_root(start: str) -> str | None:
    """The folder that holds the environment: the project's, or its workspace's where the lock file is there."""
    files = ((folder, read_small_file(os.path.join(folder, "pyproject.toml"))) for folder in with_parents(start))
    projects = [(folder, text) for folder, text in files if text is not None]
    if not projects or re.search(rb"(?m)^managed\s*=\s*false", projects[0][1]):
        return None
    own = projects[0][0]
    if os.path.exists(os.path.join(own, "uv.lock")):
        return own
    return next((folder for folder, text in projects if b"[tool.uv.workspace]" in text), own)


def _python_in(venv: str, wanted: str) -> str | None:
    """None if the environment is missing, or is of another version than the wanted one."""
    python = os.path.join(venv, "bin", "python")
    if not os.path.exists(python):
        return None
    if "/" in wanted:
        return python if os.path.realpath(wanted) in (os.path.realpath(python), os.path.realpath(venv)) else None
    if wanted:
        settings = os.fsdecode(read_small_file(os.path.join(venv, "pyvenv.cfg")) or b"")
        version = re.escape(wanted.removeprefix("c").removeprefix("python").lstrip("@-"))
        return python if re.search(rf"(?m)^version(_info)?\s*=\s*{version}\b", settings) else None
    return python
