"""The probe's CUDA and NCCL on a simulated host: name this module in `SIDECAR_PROBE_MODULE`.

Faults: `probe-missing`, `probe-hang`, `probe-crash`, `probe-rubbish`, `probe-stray` (each rank also makes a context on
the first card), and `p2p-hang` and `p2p-wrong`, which `NCCL_P2P_DISABLE=1` cures. Under `roomy-nccl`, NCCL takes
more, as on NVLink, and its settings matter.
"""

import os
import signal
from array import array

from sidecar.sim.gpus import MIB, SimGpus, uuid_of

LATENCY = 20e-6
BANDWIDTH = 10e9
CHANNELS = 16
DEFAULT_BUFFER = 4 * MIB


class Driver:
    """Has the shape of `sidecar.probe.native.Driver`."""

    def __init__(self) -> None:
        self._gpus = SimGpus()
        if self._gpus.has_fault("probe-missing"):
            raise OSError("libcuda.so.1: cannot open shared object file: No such file or directory")
        self._p2p = os.environ.get("NCCL_P2P_DISABLE", "0") == "0"
        self._channels = min(CHANNELS, int(os.environ.get("NCCL_MAX_NCHANNELS", CHANNELS)))
        self._gpu = self._rank = self._ranks = 0

    def open_context(self, wanted: str) -> str:
        visible = self._gpus.visible()
        self._gpu = {uuid_of(gpu): gpu for gpu in visible}[wanted]
        for gpu in {self._gpu, visible[0]} if self._gpus.has_fault("probe-stray") else {self._gpu}:
            self._gpus.allocate(gpu, self._gpus.cards[gpu].context)
        if self._gpus.has_fault("probe-hang"):
            signal.pause()
        if self._gpus.has_fault("probe-crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        return "\0\xff rubbish" if self._gpus.has_fault("probe-rubbish") else uuid_of(self._gpu)

    def load_nccl(self, path: str) -> str:
        return "simulated"

    def unique_id(self) -> bytes:
        return os.urandom(128)

    def join(self, unique_id: bytes, rank: int, ranks: int) -> None:
        if not self._ranks:  # the simulated vLLM, too, pays once for all its communicators
            self._gpus.allocate(self._gpu, self._gpus.cards[self._gpu].nccl + self._buffers())
        self._rank, self._ranks = rank, ranks
        os.write(
            1, f"NCCL INFO Channel 00 : {rank} -> {(rank + 1) % ranks} via {'P2P' if self._p2p else 'SHM'}\n".encode()
        )

    def all_reduce(self, floats: bytes, copies: int) -> bytes:
        if self._p2p and self._gpus.has_fault("p2p-hang"):
            signal.pause()
        if self._p2p and self._gpus.has_fault("p2p-wrong"):
            return floats * copies
        # Rank r gives r + 1 times what rank 0 gives, so the sum follows from any one share.
        shares = self._ranks * (self._ranks + 1) // 2
        return array("f", (value / (self._rank + 1) * shares for value in array("f", floats))).tobytes() * copies

    def time_all_reduce(self, size: int, repeats: int) -> float:
        share = self._channels / CHANNELS if self._gpus.has_fault("roomy-nccl") else 1.0
        return LATENCY + size / (BANDWIDTH * share * (1.0 if self._p2p else 0.5))

    def _buffers(self) -> int:
        if not (self._p2p and self._gpus.has_fault("roomy-nccl")):
            return 0
        return 4 * self._channels * int(os.environ.get("NCCL_BUFFSIZE", DEFAULT_BUFFER))
