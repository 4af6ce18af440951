"""Where files live, and how they are written and trusted."""

import fcntl
import os
import pwd
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

APP = "llama-swap-sidecar"
SYSTEM_STATE = f"/var/lib/{APP}"
SYSTEM_UNIT = f"/etc/systemd/system/{APP}.service"


def home() -> str:
    return _home_of(os.geteuid(), os.environ)


def _home_of(user: int, env: Mapping[str, str]) -> str:
    """`$HOME` comes second: a model's `env` may move it, and the daemon would not know."""
    try:
        return pwd.getpwuid(user).pw_dir
    except KeyError:
        return env.get("HOME", "~")


def user_name(uid: int) -> str:
    """As `sudo -u` takes it."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"'#{uid}'"


def state_dir() -> str:
    return state_dir_of(os.geteuid(), os.environ, os.curdir)


def state_dir_of(user: int, env: Mapping[str, str], cwd: str) -> str:
    """A process's `SIDECAR_STATE_DIR`, else the system folder if its account owns that, else one in its home."""
    if chosen := env.get("SIDECAR_STATE_DIR"):
        return os.path.abspath(os.path.join(cwd, chosen))
    with suppress(OSError):
        if os.stat(SYSTEM_STATE).st_uid == user:
            return SYSTEM_STATE
    return os.path.join(_home_of(user, env), ".local", "state", APP)


def writable_by_others(path: str) -> str | None:
    """The first part of `path` through which another local user could replace it; None if there is none."""
    parts = {*with_parents(os.path.abspath(path)), *with_parents(os.path.realpath(path))}
    for part in sorted(parts):
        try:
            info = os.lstat(part)
        except FileNotFoundError:
            continue
        if info.st_uid not in (0, os.geteuid()):
            return part
        is_end = part in (os.path.abspath(path), os.path.realpath(path))
        # In a sticky parent such as /tmp, others can add names but cannot replace ours.
        if stat.S_ISLNK(info.st_mode) or (info.st_mode & stat.S_ISVTX and not is_end):
            continue
        if info.st_mode & stat.S_IWOTH or (info.st_mode & stat.S_IWGRP and not _is_private_group(info.st_gid)):
            return part
    return None


def with_parents(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [path] if parent == path else [path, *with_parents(parent)]


def _is_private_group(gid: int) -> bool:
    """Many distributions give each user a group of their own, and make new files writable by it."""
    import grp

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return group.gr_name in (user.pw_name, "root") and set(group.gr_mem) <= {user.pw_name}


def write_if_changed(path: str, content: bytes, mode: int) -> bool:
    """Replaces the file atomically, unless it holds `content` already. True if it wrote."""
    with suppress(FileNotFoundError), open(path, "rb") as existing:
        if existing.read() == content:
            if stat.S_IMODE(os.fstat(existing.fileno()).st_mode) != mode:
                os.fchmod(existing.fileno(), mode)
            return False
    folder, name = os.path.split(path)
    scratch = os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(scratch)
    return True


@contextmanager
def locked_folder(folder: str, timeout: float) -> Iterator[None]:
    """Raises TimeoutError if another process keeps the lock for `timeout` seconds."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + timeout
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process keeps {folder} locked") from None
                time.sleep(0.005)
            except OSError:  # NFS cannot lock a folder
                break
        yield
    finally:
        os.close(descriptor)
