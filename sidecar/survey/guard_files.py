"""The folder that goes on an engine's PYTHONPATH: the guard and its metadata, and nothing else."""

import os
import stat
import zlib
from functools import cache

from sidecar import __version__
from sidecar.core.launches import GUARD_PLUGIN, Launch
from sidecar.core.paths import locked_folder, writable_by_others, write_if_changed
from sidecar.core.settings import Settings
from sidecar.launch.guard import GuardFiles

_METADATA = f"{GUARD_PLUGIN}-{__version__}.dist-info"
_ENTRY_POINTS = f"[vllm.general_plugins]\n{GUARD_PLUGIN} = {GUARD_PLUGIN}:register\n"
# A container's user is another one, and must be able to read them.
_FOLDER_MODE, _FILE_MODE = 0o755, 0o644
_LOCK_SECONDS = 2


@cache
def _contents() -> dict[str, bytes]:
    package = os.path.dirname(os.path.dirname(__file__))
    with open(os.path.join(package, "guard", f"{GUARD_PLUGIN}.py"), "rb") as file:
        return {
            f"{GUARD_PLUGIN}.py": file.read(),
            f"{_METADATA}/METADATA": f"Metadata-Version: 2.1\nName: sidecar-guard\nVersion: {__version__}\n".encode(),
            f"{_METADATA}/entry_points.txt": _ENTRY_POINTS.encode(),
        }


def guard_folder(state_dir: str) -> str:
    """Named after its content, so that an upgrade never changes the files under a running engine."""
    return os.path.join(state_dir, "guard", f"{zlib.crc32(b''.join(_contents().values())):08x}")


def install_guard(state_dir: str) -> str:
    """Makes or repairs the folder. Raises OSError if it cannot be written, or if another user could write it."""
    folder = guard_folder(state_dir)
    _refuse_if_shared(folder)
    if not _is_intact(folder):
        _rebuild(state_dir, folder)
    return folder


def guard_files_for(launch: Launch, settings: Settings, state_dir: str, *, install: bool) -> GuardFiles:
    """Raises OSError, with the cause, if the guard cannot be put where this launch would load it."""
    folder = guard_folder(state_dir)
    if ":" in folder:
        raise OSError(f"PYTHONPATH cannot hold the colon in {folder}")
    _refuse_if_shared(folder)
    host_folder = folder
    if settings.host_state_dir:
        host_folder = os.path.join(settings.host_state_dir, os.path.relpath(folder, state_dir))
    elif launch.container and any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))):
        raise OSError("the sidecar runs in a container, so mounting it takes the `host_state_dir` setting")
    return GuardFiles(install_guard(state_dir) if install else folder, host_folder, may_write=install)


def _refuse_if_shared(folder: str) -> None:
    if part := writable_by_others(folder):
        raise PermissionError(f"another user could write to {part}")


def _is_ours(path: str, mode: int) -> bool:
    info = os.lstat(path)
    return info.st_uid == os.geteuid() and info.st_mode & ~stat.S_ISGID == mode


def _is_intact(folder: str) -> bool:
    try:
        names: set[str] = set()
        for prefix in ("", f"{_METADATA}/"):
            if not _is_ours(f"{folder}/{prefix}".rstrip("/"), stat.S_IFDIR | _FOLDER_MODE):
                return False
            names.update(prefix + name for name in os.listdir(f"{folder}/{prefix}"))
        if "__pycache__" in names and _is_private_cache(f"{folder}/__pycache__"):
            names.remove("__pycache__")
        return names == {_METADATA, *_contents()} and all(_holds(f"{folder}/{n}", c) for n, c in _contents().items())
    except OSError:
        return False


def _is_private_cache(path: str) -> bool:
    """Python caches the guard's bytecode beside it, under the engine's umask."""
    return not any(writable_by_others(os.path.join(path, name)) for name in ("", *os.listdir(path)))


def _holds(path: str, content: bytes) -> bool:
    if not _is_ours(path, stat.S_IFREG | _FILE_MODE):
        return False
    with open(path, "rb") as file:
        return file.read(len(content) + 1) == content


def _rebuild(state_dir: str, folder: str) -> None:
    """Builds it aside and renames it in, so that no engine sees half a folder."""
    import shutil

    parent = os.path.dirname(folder)
    os.makedirs(state_dir, 0o700, exist_ok=True)
    os.makedirs(parent, _FOLDER_MODE, exist_ok=True)
    scratch = os.path.join(parent, f".{os.urandom(6).hex()}")
    _refuse_if_shared(scratch)
    os.mkdir(scratch, 0o700)
    try:
        fresh = f"{scratch}/fresh"
        for made in (fresh, f"{fresh}/{_METADATA}"):
            os.mkdir(made)
            os.chmod(made, _FOLDER_MODE)
        for name, content in _contents().items():
            write_if_changed(f"{fresh}/{name}", content, _FILE_MODE)
        with locked_folder(parent, _LOCK_SECONDS):  # so that one launch never moves away what another has repaired
            if not _is_intact(folder):
                if os.path.lexists(folder):
                    os.rename(folder, f"{scratch}/damaged")
                os.rename(fresh, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
