"""`uv run` and `uvx`: where the command begins, and which environment uv would give it. uv itself is never run."""

import os
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from sidecar.launch.options import Option, has_option, last_value, name_set, read_options, values_of
from sidecar.launch.programs import ReadFile, find_on_path, read_small_file

_WITH_VALUE = name_set("""
    --extra --no-extra --group --no-group --only-group --no-editable-package --env-file -w --with --with-editable
    --with-requirements --package --python-platform --index --default-index -i --index-url --extra-index-url -f
    --find-links --index-strategy --keyring-provider -P --upgrade-package --upgrade-group --resolution --prerelease
    --prerelease-package --fork-strategy --exclude-newer --exclude-newer-package --no-sources-package
    --reinstall-package --link-mode -C --config-setting --config-settings-package --no-build-isolation-package
    --no-build-package --no-binary-package --cache-dir --refresh-package -p --python --python-preference --color
    --allow-insecure-host --directory --project --config-file --from -c --constraints -b --build-constraints
    --overrides --torch-backend --preview-features
""")


class UvCall(Struct, kw_only=True):
    options: list[Option]
    start: int  # where its command stands
    target: str  # that command's first word, such as `vllm@0.11.0`
    cwd: str
    tool: bool  # `uvx` or `uv tool run`
    module: bool


def read_uv(words: Sequence[str], start: int, env: Mapping[str, str], cwd: str) -> UvCall | None:
    options, at = read_options(words, start + 1, _WITH_VALUE)
    tool = os.path.basename(words[start]) == "uvx"
    if not tool:
        tool = list(words[at : at + 2]) == ["tool", "run"]
        if not tool and list(words[at : at + 1]) != ["run"]:
            return None
        more, at = read_options(words, at + 1 + tool, _WITH_VALUE)
        options += more
    if at >= len(words):
        return None
    folder = last_value(options, "--directory") or env.get("UV_WORKING_DIR")
    return UvCall(
        options=options,
        start=at,
        target=words[at],
        cwd=os.path.join(cwd, folder) if folder else cwd,
        tool=tool,
        module=has_option(options, "-m", "--module"),
    )


def env_from_files(call: UvCall, env: Mapping[str, str], read_file: ReadFile) -> dict[str, str]:
    """What `--env-file` adds. A later file beats an earlier one, and the real environment beats both."""
    if has_option(call.options, "--no-env-file") or env.get("UV_NO_ENV_FILE", "").lower() in ("1", "true"):
        return {}
    found: dict[str, str] = {}
    for path in " ".join(values_of(call.options, "--env-file") or [env.get("UV_ENV_FILE", "")]).split():
        for line in os.fsdecode(read_file(os.path.join(call.cwd, path)) or b"").splitlines():
            if match := re.match(r"""\s*(?:export\s+)?([\w.]+)\s*=\s*(?:'([^']*)'|"([^"]*)"|([^\s#]\S*|))""", line):
                literal, text = match[2], match[3] or match[4] or ""
                found[match[1]] = literal or _substitute(text, {**found, **env})
    return found


def _substitute(text: str, env: Mapping[str, str]) -> str:
    return re.sub(r"\$(?:\{(\w+)\}|([A-Za-z0-9]+))", lambda match: env.get(match[1] or match[2], ""), text)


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
