"""Which Python a script runs under, and where that Python imports from, judged from files alone."""

import os
from collections.abc import Mapping, Sequence

from sidecar.engines.site_scan import list_folder, read_text

_MOST_HOPS = 8  # of links, shims and forwarding scripts
_SHELLS = ("sh", "bash", "dash", "zsh")


def is_python(program: str) -> bool:
    return os.path.basename(program).removesuffix("t").rstrip("0123456789.") == "python"


def interpreter_of(script_path: str, env: Mapping[str, str]) -> str | None:
    """The Python that a script such as `vllm` ends up in; None if it is not a Python script."""
    path: str | None = script_path
    for _ in range(_MOST_HOPS):
        path = _started_by(path, env) if path else None
        if path and is_python(path):
            return real_interpreter(path, env)
    return None


def real_interpreter(path: str, env: Mapping[str, str]) -> str:
    """`path`, or what it hands over to if it is a shim or a small shell script."""
    for _ in range(_MOST_HOPS):
        target = _started_by(path, env)
        if target is None or not is_python(target):
            break
        path = target
    return path


def _on_path(name: str, env: Mapping[str, str]) -> str | None:
    candidates = [name] if "/" in name else [f"{folder}/{name}" for folder in env.get("PATH", os.defpath).split(":")]
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _started_by(path: str, env: Mapping[str, str]) -> str | None:
    """The program that a script's first line names, or that a shell script passes all its arguments to."""
    text = read_text(path, 4096)
    first, _, body = text.partition("\n")
    words = first[2:].split() if first.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    if not words:
        return None
    if os.path.basename(words[0]) not in _SHELLS:
        return _on_path(words[0], env)
    if "PYENV_ROOT" in body and os.path.basename(os.path.dirname(path)) == "shims":
        return _behind_pyenv_shim(path, env)
    target = _forwarded_to(body, os.path.dirname(os.path.realpath(path)))
    return _on_path(target, env) if target else None


def _forwarded_to(body: str, folder: str) -> str | None:
    for line in map(str.strip, body.splitlines()):
        # pip and uv write the first form where a path is too long for `#!`, or has a space in it.
        for start in ("'''exec' ", "exec ", ""):
            if line.startswith(start) and line.endswith('"$@"') and not line.startswith("#"):
                rest = line[len(start) :].lstrip()
                if rest.startswith('"$(dirname'):  # a relocatable environment
                    return f"{folder}/" + rest.partition(' "$0" "$@"')[0].rpartition("/")[2].split()[0].strip("'\"")
                return rest[1:].partition(rest[0])[0] if rest[0] in "'\"" else rest.split()[0]
    return None


def _behind_pyenv_shim(shim: str, env: Mapping[str, str]) -> str | None:
    root, name = os.path.dirname(os.path.dirname(shim)), os.path.basename(shim)
    chosen, folder = env.get("PYENV_VERSION", "").replace(":", " "), env.get("PYENV_DIR") or env.get("PWD", "")
    while not chosen and folder.strip("/"):
        chosen, folder = read_text(f"{folder}/.python-version", 4096), os.path.dirname(folder)
    installed = sorted(list_folder(f"{root}/versions"), key=lambda version: (len(version), version), reverse=True)
    for wanted in (chosen or read_text(f"{root}/version", 4096)).split():
        for version in installed:
            path = f"{root}/versions/{version}/bin/{name}"
            if f"{version}.".startswith(f"{wanted}.") and os.path.isfile(path):
                return path
    others = [folder for folder in env.get("PATH", "").split(":") if folder != os.path.dirname(shim)]
    return _on_path(name, {"PATH": ":".join(others)})


def import_path(interpreter: str, env: Mapping[str, str], cwd: str, extra_paths: Sequence[str] = ()) -> list[str]:
    """The folders that the interpreter would import packages from, in its order."""
    written = env["PYTHONPATH"].split(":") if env.get("PYTHONPATH") else []
    folders = [os.path.join(cwd, folder) for folder in (*extra_paths, *written)]
    for site in _site_folders(interpreter, env):
        folders.append(site)
        for name in sorted(name for name in list_folder(site) if name.endswith(".pth")):
            lines = map(str.strip, read_text(f"{site}/{name}", 65536).splitlines())
            folders += [os.path.join(site, line) for line in lines if line and not line.startswith(("#", "import "))]
    return list(dict.fromkeys(map(os.path.normpath, folders)))


def _prefix_of(program: str) -> str:
    return os.path.dirname(os.path.dirname(program))


def _site_folders(interpreter: str, env: Mapping[str, str]) -> list[str]:
    binary = os.path.realpath(interpreter)
    base, version = _prefix_of(binary), os.path.basename(binary).removeprefix("python")
    folders: list[str] = []
    behind_link: list[str] = []
    if venv := _virtual_environment(interpreter):
        prefix, settings, linked = venv
        version = ".".join((settings.get("version_info") or settings.get("version") or version).split(".")[:2])
        # Python takes no notice of an environment that it is only linked into, so that one is the last resort.
        (behind_link if linked else folders).extend(_sites_under(prefix, version))
        if not linked and settings.get("include-system-site-packages", "").lower() != "true":
            return folders
        base = os.path.dirname(settings["home"]) if "home" in settings else base
    system = _sites_under(f"{base}/local", version) + _sites_under(base, version)
    if os.path.isdir(debian := f"{base}/lib/python3/dist-packages"):
        system.append(debian)
    if not env.get("PYTHONNOUSERSITE") and (user := env.get("PYTHONUSERBASE") or _home_base(env)):
        if "." not in version and system:
            version = os.path.basename(os.path.dirname(system[0])).removeprefix("python")
        folders += _sites_under(user, version)
    return folders + system + behind_link


def _home_base(env: Mapping[str, str]) -> str | None:
    return f"{env['HOME']}/.local" if env.get("HOME") else None


def _virtual_environment(interpreter: str) -> tuple[str, dict[str, str], bool] | None:
    """Its folder, the settings in its pyvenv.cfg, and whether it was reached through a link."""
    path = interpreter
    for _ in range(_MOST_HOPS):
        prefix = os.path.dirname(os.path.realpath(os.path.dirname(path)))
        if text := read_text(f"{prefix}/pyvenv.cfg", 8192):
            pairs = (line.partition("=") for line in text.splitlines())
            return prefix, {name.strip().lower(): value.strip() for name, _, value in pairs}, path != interpreter
        if not os.path.islink(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None


def _sites_under(prefix: str, version: str) -> list[str]:
    if "." in version:
        names = [f"python{version}", f"python{version}t"]
    else:
        names = sorted((name for name in list_folder(f"{prefix}/lib") if name.startswith("python3.")), reverse=True)
    candidates = (
        f"{prefix}/{lib}/{name}/{leaf}"
        for name in names
        for lib, leaf in (("lib", "site-packages"), ("lib64", "site-packages"), ("lib", "dist-packages"))
        if lib == "lib" or not os.path.islink(f"{prefix}/lib64")
    )
    return [path for path in candidates if os.path.isdir(path)]
