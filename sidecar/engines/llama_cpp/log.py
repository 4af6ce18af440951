"""The lines in which llama.cpp's server gives its sizes, its progress and its failures, and the cure for each.

Current builds print sizes only at a raised verbosity, so nothing depends on them.
"""

from sidecar.engines.log_facts import LogFormat, reaches, rule, sets

_DEVICE = "(?:CUDA|Vulkan|ROCm|SYCL|MUSA)[0-9]{1,2}"

_RULES = (
    rule(" buffer size = ", f"{_DEVICE} +(?:model|KV|RS|compute)@", None),
    rule("layers to GPU", "offloaded <n>/<n> @", None),
    rule("failed to fit params", "@", None),
    rule("tensor overrides to CPU are used", "@", None),
    rule("retrying without pipeline parallelism", "@", None, goes_on=True),
    rule("error loading model", f"@: unable to allocate {_DEVICE}", sets("failed_in", "weights"), keep=False),
    rule("failed to allocate buffer for", "@ (?:kv|rs) cache", sets("failed_in", "kv_cache"), keep=False),
    rule("failed to allocate compute", "@", sets("failed_in", "warm_up"), keep=False),
    rule("model loaded", r"\b(?:srv +\w+|main): @\s*$", reaches("ready"), keep=False),
    rule("server is listening on", "@", reaches("ready"), keep=False),
)

FORMAT = LogFormat(
    _RULES,
    causes={
        "out_of_memory": rf"(?:failed|unable) to allocate {_DEVICE}|ErrorOutOfDeviceMemory"
        r"|Device memory allocation of size \d+ failed"
        r"|failed to allocate (?:buffer for (?:kv|rs) cache|compute (?:pp |tg )?buffers)",
        "port_in_use": r"couldn't bind HTTP server socket",
        "bad_flag": r"error while handling argument",
        "bad_model": r"failed to open GGUF file|unknown model architecture|failed to load model",
    },
    cures={
        "weights": "Free memory on its GPUs, or put fewer weights there: lower -ngl, keep experts on the CPU "
        "(--n-cpu-moe), or use a smaller quantisation. Without -ngl, current builds fit the layers themselves.",
        "kv_cache": "Free memory on its GPUs, lower -c, or quantise the cache (-ctk q8_0 -ctv q8_0).",
        "warm_up": "Free memory on its GPUs, or lower -ub or -c, which size its compute buffers.",
        "serving": "Free memory on its GPUs, or lower -ub, -c or -ngl.",
        "any_stage": "Free memory on its GPUs, or lower -c or -ngl.",
    },
)
