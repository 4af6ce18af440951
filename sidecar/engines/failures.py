"""The log lines that say why an engine failed."""

import re
from enum import IntEnum

from sidecar.core.records import Cause
from sidecar.core.units import GIB, KIB, MIB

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

_CAUSES: tuple[tuple[Cause, str], ...] = (
    ("refused", r"on startup is less than desired GPU memory utilization"),
    ("memory_freed", r"Error in memory profiling"),
    (
        "kv_too_small",
        r"KV cache is needed, which is larger than|No available memory for the cache blocks"
        r"|Cannot auto-fit max_model_len|larger than the maximum number of tokens that can be stored in KV cache"
        r"|Not enough memory\. Please try to increase --mem-fraction-static|exceeds available Mamba cache blocks",
    ),
    ("unbalanced", r"Error: The memory capacity is unbalanced"),
    (
        "out_of_memory",
        r"CUDA out of memory|CUDA [Ee]rror: out of memory|Failed to load model - not enough GPU memory"
        r"|OutOfMemoryError|cudaMalloc failed: out of memory|failed to allocate CUDA\d|_STATUS_ALLOC_FAILED"
        r"|Cuda failure [^\n]{0,20}out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
    ),
    ("port_in_use", r"[Aa]ddress already in use|couldn't bind HTTP server socket|port is already allocated"),
    (
        "bad_flag",
        r"error: (?:unrecognized arguments|argument |ambiguous option|invalid argument|the following arguments)"
        r"|error while handling argument|User-specified max_model_len|must be divisible by tensor parallel size"
        r"|invalid tool call parser|is larger than the number of available GPUs",
    ),
    (
        "bad_model",
        r"Invalid repository ID or local directory|(?:RepositoryNotFound|GatedRepo|LocalEntryNotFound|HFValidation"
        r"|RevisionNotFound|Safetensor)Error:|Repo id must be in the form|is not a local folder and is not a valid"
        r"|Cannot find any model weights|are not supported for now|does not recognize this architecture"
        r"|Can't load the configuration of|does not appear to have a file named|trying to access a gated repo"
        r"|No such file or directory: [^\n]{0,400}(?:config\.json|\.safetensors)|failed to open GGUF file"
        r"|failed to load model",
    ),
    ("timeout", r"Timed out waiting for engine"),
    (
        "cuda_error",
        r"CUDA (?:driver |runtime )?[Ee]rror|Triton Error \[CUDA\]|CUBLAS_STATUS_|CUDA_ERROR_|NCCL error"
        r"|an illegal memory access|No CUDA GPUs are available|Cannot re-initialize CUDA",
    ),
)
_PATTERNS = [(cause, re.compile(pattern)) for cause, pattern in _CAUSES]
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
