"""The lines in which llama.cpp's server gives its sizes, its progress and its failures."""

from sidecar.engines.log_facts import LogFormat, rule, take_ready

_RULES = (
    rule(" buffer size = ", "CUDA[0-9]{1,2} +(?:model|KV|compute)@", None),
    rule("server is listening on", "@", take_ready, keep=False),
)

FORMAT = LogFormat(
    _RULES,
    {
        "out_of_memory": r"cudaMalloc failed: out of memory|failed to allocate CUDA\d",
        "port_in_use": r"couldn't bind HTTP server socket",
        "bad_flag": r"error while handling argument",
        "bad_model": r"failed to open GGUF file|failed to load model",
    },
)
