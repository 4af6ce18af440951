"""The shell script through which a derived config starts the wrapper. It outlives the package and its environment."""

import os
import shlex
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from importlib.util import find_spec

from sidecar.core.errors import InputError
from sidecar.core.paths import writable_by_others, write_if_changed
from sidecar.state.signals import OFF_FILE
from sidecar.swap.wrapping import LAUNCHER_NAME

_PACKAGES = ("sidecar", "msgspec", "pynvml", "yaml")  # those that the wrapper imports
_TOOL_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"

# Runs under `python -I -c`, with the launcher's path and arguments after it. `-I` hides what `pip install --user`
# installed, hence the folders. The engine's environment comes from /proc, so it does not get the variable.
_START = """\
import os, sys
pid, main = os.getpid(), None
try:
    sys.path += [folder for folder in {folders!a} if folder not in sys.path]
    os.environ["SIDECAR_STATE_DIR"] = {state_dir!a}
    from sidecar.preflight.wrapper import main
    status = main(sys.argv[2:])
except (Exception, SystemExit) as error:
    if os.getpid() != pid or (main and isinstance(error, SystemExit)):
        raise
    try:
        os.write(2, b"sidecar: broken (%a); starting the command as written\\n" % type(error).__name__)
    finally:
        import _signal
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)
        given = (item.partition(b"=") for item in open("/proc/self/environ", "rb").read().split(b"\\0"))
        env = {{name: value for name, _, value in given if name}}
        os.execve("/bin/sh", ["sh", sys.argv[1], "--as-written", *sys.argv[2:]], env)
sys.exit(status)
"""


def launcher_path(state_dir: str) -> str:
    return os.path.join(state_dir, LAUNCHER_NAME)


def install_launcher(state_dir: str) -> list[str]:
    """Writes the launcher for this installation, and returns the words that start it."""
    path = launcher_path(state_dir)
    folders = package_folders()
    for trusted in (state_dir, sys.executable, os.path.dirname(os.__file__), *folders, *_doubtful_files()):
        if part := writable_by_others(trusted):
            raise InputError(
                f"another user can write to {part}, and so could have llama-swap run anything; take that right away "
                "(chmod go-w), or keep the sidecar and its state where only root and llama-swap's user can write"
            )
    os.makedirs(state_dir, mode=0o700, exist_ok=True)
    if os.path.islink(path) or writable_by_others(path):
        os.unlink(path)
    if not write_if_changed(path, os.fsencode(launcher_text(state_dir, sys.executable, folders)), 0o700):
        os.utime(path)  # it vouches for any Python that is older than itself
    return [path] if os.access(path, os.X_OK) else ["/bin/sh", path]  # the folder may be mounted noexec


def launcher_text(state_dir: str, python: str, folders: list[str]) -> str:
    prefix = os.path.dirname(os.path.dirname(python))
    values = {
        "python": python,
        # Were our environment deleted from a place like /tmp, anyone could put another there.
        "owned": prefix if os.stat(prefix).st_uid == os.geteuid() else launcher_path(state_dir),
        "off": os.path.join(state_dir, OFF_FILE),
        "sed": shutil.which("sed", path=_TOOL_PATH) or "/bin/sed",
        "env": shutil.which("env", path=_TOOL_PATH) or "/usr/bin/env",
        "start": _START.format(folders=folders, state_dir=state_dir),
    }
    lines = [f"sidecar_launch_{name}={shlex.quote(value)}" for name, value in values.items()]
    checks = " && ".join(f"[ -s {shlex.quote(path)} ]" for path in _needed_to_start())
    template = resources.files(__package__).joinpath("launcher.sh").read_text(encoding="utf-8")
    return template.replace("@SETTINGS@", "\n".join([*lines, f"python_is_whole() {{ {checks}; }}"]))


def package_folders() -> list[str]:
    folders = []
    for spec in filter(None, map(find_spec, _PACKAGES)):
        folder = os.path.dirname(spec.origin or "")
        folders.append(os.path.dirname(folder) if spec.submodule_search_locations else folder)
    return list(dict.fromkeys(folders))


def _doubtful_files() -> Iterator[str]:
    """Of all that the wrapper may import, what is not plainly ours or root's alone."""
    for spec in filter(None, map(find_spec, _PACKAGES)):
        tops = spec.submodule_search_locations or []
        inside = (os.path.join(at, name) for top in tops for at, _, names in os.walk(top) for name in ("", *names))
        for path in (spec.origin or "", *inside):
            with suppress(FileNotFoundError):  # bytecode is replaced as it is written
                info = os.stat(path)
                if info.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or info.st_uid not in (0, os.geteuid()):
                    yield path


def _needed_to_start() -> list[str]:
    """Files without which Python ends before it runs a line."""
    with open("/proc/self/maps", "rb") as maps:
        mapped = {os.fsdecode(line.split(maxsplit=5)[-1].strip()) for line in maps if b"/libpython" in line}
    return [os.path.join(os.path.dirname(os.__file__), "encodings", "__init__.py"), *sorted(mapped)]
