"""The lines in which SGLang gives its sizes, its progress and its failures, and the cure for each. Its GB are GiB."""

import re

from sidecar.engines.log_facts import (
    Found,
    LogFacts,
    LogFormat,
    Speaker,
    gib,
    reaches,
    reads,
    rule,
    take_kv_tokens,
    take_weights,
)

_POOL_SIZE = re.compile(r"size: ([0-9]{1,6}\.[0-9]{1,20}) ?GB")
_MOST_RANKS = 1024


def _pool(facts: LogFacts, found: Found, speaker: Speaker) -> None:
    """A rank logs each of its pools. Their sum is its cache, and the least rank's counts."""
    pools = facts.kv_by_process
    if speaker.key in pools or len(pools) < _MOST_RANKS:
        pools[speaker.key] = pools.get(speaker.key, 0) + sum(map(gib, _POOL_SIZE.findall(found[0])))
    facts.kv_bytes = min(pools.values())
    facts.phases.add("kv_cache")


_RULES = (
    rule(
        "server_args=",
        r"@.*?\bmem_fraction_static['\"]?[=:] ?(0\.[0-9]{1,20})",
        reads("utilization", float),
        keep=False,
    ),
    rule("Load weight begin", "@", reaches("context"), goes_on=True),
    rule("Load weight end", r"@\..{0,300}mem usage=(<x>) GB", take_weights, goes_on=True),
    rule(
        "Cache is allocated", r"(?:KV|Mamba) @\..{0,200}size: <x> ?GB(?:.{0,80}size: <x> ?GB){0,4}", _pool, goes_on=True
    ),
    rule("Post-capture KV sizing:", "@.{0,120}KV size: <x> GB", _pool, goes_on=True),
    rule("max_total_num_tokens=", "@([0-9]{1,12})", take_kv_tokens, goes_on=True),
    rule("max_total_num_tokens=", "@[0-9].{0,300} context_len=([0-9]{1,12})", reads("context")),
    rule("KV pool holds", "@", None),
    rule("Raise --mem-fraction-static above", r"@ (<x>)", reads("least_value", float), keep=False),
    rule("The memory capacity is unbalanced", "@", None),
)
_MORE_HEADROOM = "Lower --mem-fraction-static, or lower --chunked-prefill-size and --max-running-requests."

FORMAT = LogFormat(
    _RULES,
    causes={
        "kv_too_small": r"Not enough memory\. Please try to increase --mem-fraction-static"
        r"|Loaded weights leave no GPU memory for the KV cache|Not enough GPU memory for hybrid"
        r"|state cache is too small to serve any requests|leaves no room for the full KV pool",
        "unbalanced": r"Error: The memory capacity is unbalanced",
    },
    cures={
        "weights": "Free memory on its GPUs, or load fewer weights on each: use a smaller quantisation, more GPUs "
        "(--tp-size) or --cpu-offload-gb. No value helps.",
        "sizing": "Lower --mem-fraction-static, or free memory on its GPUs.",
        "warm_up": "Lower --mem-fraction-static, or --max-running-requests, which limits its CUDA graphs.",
        "serving": _MORE_HEADROOM,
        "any_stage": _MORE_HEADROOM,
        "unbalanced": "Free the fuller card, use other GPUs, or set SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK=0.",
        "no_cache": "Raise --mem-fraction-static, free memory on its GPUs, or load fewer weights.",
        "state_cache": "Lower --max-running-requests, or raise --mem-fraction-static.",
    },
)
