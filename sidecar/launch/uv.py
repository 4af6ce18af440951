"""Which Python environment `uv run` or `uvx` would give a command. uv itself is never run."""

import os
import re
from collections.abc import Mapping

from sidecar.core.invocation import find_on_path
from sidecar.launch.options import has_option, last_value, values_of
from sidecar.launch.prefixes import UvCall
from sidecar.launch.programs import read_small_file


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
    nearby = (os.path.join(folder, ".venv") for folder in _upwards(os.path.abspath(call.cwd)))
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


def _upwards(folder: str) -> list[str]:
    parent = os.path.dirname(folder)
    return [folder] if parent == folder else [folder, *_upwards(parent)]


def _project_root(start: str) -> str | None:
    """The folder that holds the environment: the project's, or its workspace's where the lock file is there."""
    files = ((folder, read_small_file(os.path.join(folder, "pyproject.toml"))) for folder in _upwards(start))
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
