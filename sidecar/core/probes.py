"""What the CUDA and NCCL probe measured."""

from msgspec import Struct

PROBE_NAME = "sidecar-probe"  # of its processes
P2P_DISABLE = "NCCL_P2P_DISABLE"


class RankProbe(Struct, kw_only=True):
    """One rank's memory on its own card after each step, in bytes."""

    rank: int
    gpu: int
    context: int
    after_init: int | None = None  # None with one rank, where the engine sets up no NCCL
    after_all_reduce: int | None = None
    total: int  # with as many communicators as the engine makes
    elsewhere: dict[int, int] = {}  # what it put on other cards


class ProbeResult(Struct, kw_only=True):
    time: float
    seconds: float = 0.0
    ranks: list[RankProbe] = []
    nccl: str | None = None
    transport: str | None = None
    latency: float | None = None  # seconds for a small all-reduce
    bandwidth: float | None = None  # bytes a second in a large one
    p2p_broken: bool = False  # the all-reduce fails with P2P; the figures are from a run without it
    error: str | None = None  # why there are no figures


class Trial(Struct, kw_only=True):
    """The probe under one setting."""

    env: dict[str, str]
    result: ProbeResult
    saved: int = 0  # on the card that saves least
    slowdown: float = 0.0  # the worse of latency and bandwidth; 0.05 is 5%
    helps: bool = False


class Tuning(Struct, kw_only=True):
    time: float
    baseline: ProbeResult
    trials: list[Trial] = []
