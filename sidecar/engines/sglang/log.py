"""The lines in which SGLang gives its sizes, its progress and its failures. Its GB are GiB."""

from sidecar.engines.log_facts import (
    LogFormat,
    rule,
    take_context,
    take_kv_bytes,
    take_kv_tokens,
    take_load_start,
    take_weights,
)

_RULES = (
    rule("Load weight begin", "@", take_load_start),
    rule("Load weight end", r"@\..{0,300}mem usage=(<x>) GB", take_weights),
    rule("KV Cache is allocated", r"@\..{0,80}K size: (<x>) GB, V size: (<x>) GB", take_kv_bytes),
    rule("KV Cache is allocated", r"@\..{0,80}KV size: (<x>) GB", take_kv_bytes),
    rule("max_total_num_tokens=", "@([0-9]{1,12})", take_kv_tokens),
    rule("max_total_num_tokens=", "@[0-9].{0,300} context_len=([0-9]{1,12})", take_context),
    rule("The memory capacity is unbalanced", "@", None),
)

FORMAT = LogFormat(
    _RULES,
    {
        "kv_too_small": r"Not enough memory\. Please try to increase --mem-fraction-static",
        "unbalanced": r"Error: The memory capacity is unbalanced",
    },
)
