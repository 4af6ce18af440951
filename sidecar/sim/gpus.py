"""The simulated GPUs' memory, kept in files so that every process of a simulated host sees the same.

A process's memory goes back when it ends. This module runs inside the simulated vLLM: standard library only.
"""

import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

FOLDER_VARIABLE = "SIM_HOST"
MIB = 2**20


class Card(NamedTuple):
    name: str
    total: int  # CUDA's total
    reserved: int = 0  # NVML's total less CUDA's
    capability: tuple[int, int] = (8, 6)
    context: int = 300 * MIB  # what a process pays for using the card at all
    nccl: int = 100 * MIB


class Holding(NamedTuple):
    pid: int
    gpu: int
    bytes: int
    kind: str  # compute, graphics, both, mps, or hidden from the process lists


class OutOfMemory(Exception):
    def __init__(self, wanted: int, free: int) -> None:
        super().__init__(f"{wanted} bytes were asked for, and {free} are free")
        self.wanted, self.free = wanted, free


def uuid_of(gpu: int) -> str:
    return f"GPU-{0x51D00000 + gpu:08x}-0000-4000-8000-000000000000"


def _process_key(pid: int) -> str | None:
    """Names a live process, and no later one with its PID."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return f"{pid}-{int(fields[19])}" if fields and fields[0] not in b"ZX" else None


class SimGpus:
    """`SimGpus()` opens the host that the environment names. GPUs are NVML indexes."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder or os.environ[FOLDER_VARIABLE]
        with open(f"{self.folder}/cards", encoding="utf-8") as file:
            rows = [line.rstrip("\n").split(" ", 6) for line in file]
        self.cards = [
            Card(name, int(total), int(reserved), (int(major), int(minor)), int(context), int(nccl))
            for total, reserved, major, minor, context, nccl, name in rows
        ]

    @classmethod
    def create(cls, folder: str, cards: Sequence[Card]) -> "SimGpus":
        for part in ("held", "faults", "engines"):
            os.makedirs(f"{folder}/{part}")
        with open(f"{folder}/cards", "w", encoding="utf-8") as file:
            for card in cards:
                print(card.total, card.reserved, *card.capability, card.context, card.nccl, card.name, file=file)
        return cls(folder)

    def visible(self, env: Mapping[str, str] = os.environ) -> list[int]:
        """The GPUs that CUDA shows under `env`, in its order. An invalid entry ends the list."""
        every = range(len(self.cards))
        if "CUDA_VISIBLE_DEVICES" not in env:
            return list(every)
        chosen: list[int] = []
        for entry in map(str.strip, env["CUDA_VISIBLE_DEVICES"].split(",")):
            named = [gpu for gpu in every if entry == str(gpu) or (len(entry) > 4 and uuid_of(gpu).startswith(entry))]
            if len(named) != 1:
                break
            if named[0] in chosen:
                return []
            chosen += named
        return chosen

    def _live_entries(self, part: str, ending: str = "") -> Iterator[tuple[int, str]]:
        """The PID and path of each entry whose process lives. The others are removed."""
        for name in os.listdir(f"{self.folder}/{part}"):
            if name.endswith(ending):
                pid, path = int(name.partition("-")[0]), f"{self.folder}/{part}/{name}"
                if _process_key(pid) == name.partition(".")[0]:
                    yield pid, path
                else:
                    with suppress(FileNotFoundError):
                        os.unlink(path)

    def holdings(self, gpu: int) -> list[Holding]:
        found = []
        for pid, path in self._live_entries("held", f".{gpu}"):
            with suppress(FileNotFoundError), open(path) as file:
                size, kind = file.read().split()
                found.append(Holding(pid, gpu, int(size), kind))
        return sorted(found)

    def free(self, gpu: int) -> int:
        return self.cards[gpu].total - sum(holding.bytes for holding in self.holdings(gpu))

    def held(self, gpu: int, pid: int | None = None) -> int:
        """What `pid`, or this process, holds."""
        return sum(holding.bytes for holding in self.holdings(gpu) if holding.pid == (pid or os.getpid()))

    def allocate(self, gpu: int, size: int, *, pid: int | None = None, kind: str = "compute") -> None:
        """Adds to what `pid`, or this process, holds; a negative size gives back. Raises OutOfMemory."""
        pid = pid or os.getpid()
        if not (key := _process_key(pid)):
            raise ProcessLookupError(f"process {pid} has ended")
        path = f"{self.folder}/held/{key}.{gpu}"
        with self._locked():
            if size > (free := self.free(gpu)):
                raise OutOfMemory(size, free)
            if (now := self.held(gpu, pid) + size) > 0:
                with open(f"{self.folder}/next", "w") as file:
                    print(now, kind, file=file)
                os.replace(file.name, path)
            else:
                with suppress(FileNotFoundError):
                    os.unlink(path)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with open(f"{self.folder}/cards") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def has_fault(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/faults/{name}")

    def set_fault(self, name: str, on: bool) -> None:
        path = f"{self.folder}/faults/{name}"
        if on:
            open(path, "w").close()
        elif os.path.exists(path):
            os.unlink(path)

    def register_engine(self) -> None:
        """Marks this process as part of an engine, to be ended when the host closes."""
        open(f"{self.folder}/engines/{_process_key(os.getpid())}", "w").close()
        if self.has_fault("closed"):
            os._exit(1)

    def engine_pids(self) -> list[int]:
        return [pid for pid, _ in self._live_entries("engines")]
