"""The log lines that say why an engine failed."""

import re
from enum import IntEnum

from sidecar.core.records import Cause
from sidecar.core.units import GIB, KIB, MIB
from sidecar.engines.registry import ENGINES

CANNOT_RUN = "sidecar: cannot run "  # the wrapper's last line, where the command's program is missing

# Every line that can show a failure holds one of these, which is far quicker to search for than the patterns.
FAILURE_SIGNS = (
    "rror",
    "Exception",
    "out of memory",
    "ailed to ",
    "lready in use",
    "couldn't bind",
    "lready allocated",
    CANNOT_RUN,
)

# In order of precedence, with the wordings of Python, CUDA, Hugging Face and Docker. Each engine adds its own.
_SHARED: dict[Cause, str] = {
    "refused": "",
    "memory_freed": "",
    "kv_too_small": "",
    "unbalanced": "",
    "out_of_memory": r"CUDA out of memory|CUDA [Ee]rror: out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED"
    r"|Cuda failure [^\n]{0,20}out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
    "port_in_use": r"[Aa]ddress already in use|port is already allocated",
    "bad_flag": r"error: (?:unrecognized arguments|argument |ambiguous option|invalid argument"
    r"|the following arguments)",
    "bad_model": r"(?:RepositoryNotFound|GatedRepo|LocalEntryNotFound|HFValidation|RevisionNotFound|Safetensor)Error:"
    r"|Repo id must be in the form|is not a local folder and is not a valid|does not recognize this architecture"
    r"|Can't load the configuration of|does not appear to have a file named|trying to access a gated repo"
    r"|No such file or directory: [^\n]{0,400}(?:config\.json|\.safetensors)",
    "timeout": "",
    "cuda_error": r"CUDA (?:driver |runtime )?[Ee]rror|Triton Error \[CUDA\]|CUBLAS_STATUS_|CUDA_ERROR_|NCCL error"
    r"|an illegal memory access|No CUDA GPUs are available|Cannot re-initialize CUDA",
}
# Every engine's lines are looked for in every log, since a script may start another engine than its name suggests.
FORMATS = [log_format for engine in ENGINES if (log_format := engine.log_format())]
_PATTERNS = [
    (cause, re.compile("|".join(filter(None, (shared, *(each.causes.get(cause) for each in FORMATS))))))
    for cause, shared in _SHARED.items()
]
# These often come ahead of the line that gives their reason.
_VAGUE = re.compile(r"NCCL error|failed to load model|Timed out waiting")
_INVALID_SETTINGS = re.compile(r"validation errors? for \w{1,40}Config")
_EXCEPTION = re.compile(r"(?:^|[\]:] )[\w.]{0,120}(?:Error|Exception): ")
_ECHO = re.compile(r"EngineDeadError|initialization failed|root cause")
_ALLOCATION = re.compile(r"(?:Tried to allocate|allocating) ([0-9]{1,9}(?:\.[0-9]{1,9})?) (GiB|MiB|KiB|bytes)")
_UNITS = {"GiB": GIB, "MiB": MIB, "KiB": KIB, "bytes": 1}


class Evidence(IntEnum):
    """How much a line says about a failure. Among equals the first line counts, since the rest follow from it."""

    NONE = 0
    ECHO = 1
    UNEXPLAINED = 2
    PROBABLE = 3
    CERTAIN = 4


def read_failure(message: str) -> tuple[Evidence, Cause | None]:
    if message.startswith(CANNOT_RUN):
        return Evidence.CERTAIN, "bad_flag"
    for cause, pattern in _PATTERNS:
        if pattern.search(message):
            vague = cause != "out_of_memory" and _VAGUE.search(message)
            return Evidence.PROBABLE if vague else Evidence.CERTAIN, cause
    if _INVALID_SETTINGS.search(message):
        return Evidence.PROBABLE, "bad_flag"
    if _EXCEPTION.search(message) and "CancelledError" not in message:  # that one comes with a normal stop
        return Evidence.ECHO if _ECHO.search(message) else Evidence.UNEXPLAINED, None
    return Evidence.NONE, None


def failed_allocation(message: str) -> int | None:
    asked = _ALLOCATION.search(message)
    return min(int(float(asked[1]) * _UNITS[asked[2]]), 2**50) if asked else None
