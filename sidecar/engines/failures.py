"""What one line of a log says about a failure."""

import re
from enum import IntEnum

from sidecar.core.records import Cause, OutsideCause
from sidecar.core.units import GIB, KIB, MIB
from sidecar.engines.log_facts import LogFacts
from sidecar.engines.registry import ENGINES

CANNOT_RUN = "sidecar: cannot run "  # the wrapper's last line, where the command's program is missing

# Every line that can show a failure holds one of these, which is far quicker to search for than the patterns.
FAILURE_SIGNS = (
    *("rror", "xception", "ERROR", "of memory", "ailed to ", "nable to ", "allocation of size", "current device"),
    *("lready in use", "couldn't bind", "lready allocated", "Timeout: ", "bad_alloc", "OUT_OF", "_FAILED", CANNOT_RUN),
)

# In order of precedence, with the wordings of Python, CUDA, Hugging Face and Docker. Each engine adds its own.
_SHARED: dict[Cause, str] = {
    "refused": "",
    "memory_freed": "",
    "kv_too_small": "",
    "unbalanced": "",
    "out_of_memory": r"(?i:(?:cuda|\bhip|gpu|driver|device|nccl|error)[^\n]{0,160}out[ _]?of[ _]?(?:device_)?memory)"
    r"|OutOfMemoryError|Error: [^\n]{0,40}[Oo]ut of memory|_STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
    r"|ErrorMemoryAllocation|Failed to CUDA (?:calloc|malloc)",
    "port_in_use": r"[Aa]ddress already in use|port is already allocated",
    "bad_flag": r"error: (?:unrecognized arguments|argument |ambiguous option|invalid argument"
    r"|the following arguments)",
    "bad_model": r"(?:RepositoryNotFound|GatedRepo|LocalEntryNotFound|HFValidation|RevisionNotFound|Safetensor)Error:"
    r"|Repo id must be in the form|is not a local folder and is not a valid|does not recognize this architecture"
    r"|Can't load the configuration of|does not appear to have a file named|trying to access a gated repo"
    r"|No such file or directory: [^\n]{0,400}(?:config\.json|\.safetensors)",
    "timeout": "",
    "cuda_error": r"CUDA (?:driver |runtime )?[Ee]rror|Triton Error \[CUDA\]|CUBLAS_STATUS_|CUDA_ERROR_|NCCL error"
    r"|GPU driver error|an illegal memory access|No CUDA GPUs are available|Cannot re-initialize CUDA",
}
# Every engine's lines are looked for in every log, since a script may start another engine than its name suggests.
FORMATS = [log_format for engine in ENGINES if (log_format := engine.log_format())]
_PATTERNS = [
    (cause, re.compile("|".join(filter(None, (shared, *(each.causes.get(cause) for each in FORMATS))))))
    for cause, shared in _SHARED.items()
]
_OUTSIDE_CAUSES: dict[OutsideCause, re.Pattern[str]] = {
    "disk": re.compile(r"No space left on device|Disk quota exceeded|Input/output error|Read-only file system"),
    "network": re.compile(
        r"(?:requests|urllib3|httpx|httpcore|aiohttp)\.[\w.]{0,60}(?:Connect|Timeout|SSL|Proxy|Retry|Protocol|Chunked)"
        r"|gaierror|Temporary failure in name resolution|Name or service not known|Network is unreachable"
        r"|Max retries exceeded|couldn't connect to 'http|HTTPError: (?:429|5\d\d)|CAS service error"
        r"|HTTPLIB failed|failed to download|Could not resolve host"
    ),
    "missing_module": re.compile(
        r"\b(?:ModuleNotFound|Import)Error: |cannot open shared object file|error while loading shared libraries"
    ),
    "host_memory": re.compile(
        r"DefaultCPUAllocator|node running low on memory|OutOfHostMemory"
        r"|to allocate (?:CPU|\w{1,12}_Host)\w{0,12} buffer|Cannot allocate memory|\bMemoryError\b|std::bad_alloc"
    ),
    "permission": re.compile(r"PermissionError: |: Permission denied"),
}
_HARMLESS = re.compile(
    r"(?i:retrying|falling back|fall back to|will retry|ignore import error)|of pinned memory|to mlock|CancelledError"
)
# SGLang's pool of tokens is full. The GPU's free memory has no part in that.
_OUT_OF_TOKENS = re.compile(r"(?:Prefill|Decode) out of memory|Out of memory\. Try to lower your batch")
_VAGUE = re.compile(r"NCCL error|failed to load model|Timed out waiting")  # the line with the reason often follows
_INVALID_SETTINGS = re.compile(r"validation errors? for \w{1,40}Config")
_EXCEPTION = re.compile(r"(?:^|[\]:] )[\w.]{0,120}(?:Error|Exception): ")
_ECHO = re.compile(r"EngineDeadError|initialization failed|root cause")

_SIZE = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)"
_ASKED = re.compile(rf"(?:Tried to allocate|allocating|(?:buffer|allocation) of size|CUDA calloc) {_SIZE} ?(\w*)")
_FREE = re.compile(rf"of which {_SIZE} (\w+) is free")
_DEVICE = re.compile(r"(?:\bGPU |on device |cuda:|current device: |allocate (?:CUDA|ROCm))([0-9]{1,3})\b")
_UNITS = {"GiB": GIB, "MiB": MIB, "KiB": KIB}


class Evidence(IntEnum):
    """How much a line says about a failure."""

    NONE = 0
    ECHO = 1  # it only reports that another process failed
    UNEXPLAINED = 2
    PROBABLE = 3
    CERTAIN = 4


def read_failure(message: str) -> tuple[Evidence, Cause | None]:
    if message.startswith(CANNOT_RUN):
        return Evidence.CERTAIN, "bad_flag"
    is_raised = _EXCEPTION.search(message)
    if _HARMLESS.search(message) and (not is_raised or "CancelledError" in message):  # that one ends a normal stop
        return Evidence.NONE, None
    if _OUTSIDE_CAUSES["host_memory"].search(message):
        return Evidence.CERTAIN, None
    if _OUT_OF_TOKENS.search(message):
        return Evidence.UNEXPLAINED if is_raised else Evidence.NONE, None
    for cause, pattern in _PATTERNS:
        if pattern.search(message):
            is_vague = cause != "out_of_memory" and _VAGUE.search(message)
            return Evidence.PROBABLE if is_vague else Evidence.CERTAIN, cause
    if _INVALID_SETTINGS.search(message):
        return Evidence.PROBABLE, "bad_flag"
    if is_raised or outside_cause(message):
        return Evidence.ECHO if _ECHO.search(message) else Evidence.UNEXPLAINED, None
    return Evidence.NONE, None


def outside_cause(message: str) -> OutsideCause | None:
    return next((cause for cause, pattern in _OUTSIDE_CAUSES.items() if pattern.search(message)), None)


def take_figures(facts: LogFacts, message: str) -> None:
    """From a line about a lack of memory. They may be spread over several lines, and the first of each counts."""
    if facts.failed_allocation is None and (asked := _ASKED.search(message)):
        facts.failed_allocation = _size(asked)
    if facts.failed_free is None and (free := _FREE.search(message)):
        facts.failed_free = _size(free)
    if facts.failed_device is None and (device := _DEVICE.search(message)):
        facts.failed_device = int(device[1])


def _size(found: re.Match[str]) -> int:
    return min(int(float(found[1]) * _UNITS.get(found[2], 1)), 2**50)
