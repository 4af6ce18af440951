"""Reads a saved snapshot."""

import codecs

import msgspec

from sidecar.core.errors import InputError
from sidecar.core.readings import SNAPSHOT_FORMAT, Snapshot
from sidecar.core.units import MIB

LARGEST_FILE = 16 * MIB
_ABSURD = 2**56


class _Head(msgspec.Struct):
    format: int = SNAPSHOT_FORMAT


def load_snapshot(path: str) -> Snapshot:
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise InputError(f"{path} is larger than the 16 MiB that a snapshot may have")
        # PowerShell's `>` writes UTF-16.
        text = content.decode("utf-16" if content.startswith(codecs.BOM_UTF16_LE) else "utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Head).format) > SNAPSHOT_FORMAT:
            raise InputError(f"{path} is from a newer release (format {found}); upgrade the sidecar to read it")
        snapshot = msgspec.json.decode(text, type=Snapshot)
    except OSError as error:
        raise InputError(f"cannot read the snapshot {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not a snapshot that `sidecar snapshot` wrote: {error}") from error
    for gpu in snapshot.gpus:
        if not all(0 <= (size or 0) < _ABSURD for size in (gpu.total, *(holder.bytes for holder in gpu.holders))):
            raise InputError(f"{path}: GPU{gpu.index} has a size that no card has")
        if not gpu.error and not 0 <= gpu.free <= gpu.total > 0:
            raise InputError(f"{path}: GPU{gpu.index} has {gpu.free} bytes free of {gpu.total}")
    return snapshot
