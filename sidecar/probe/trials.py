"""The settings that `--tune` compares, and how each is judged."""

from collections.abc import Collection

from sidecar.core.probes import P2P_DISABLE, ProbeResult, Trial
from sidecar.core.units import MIB
from sidecar.probe.layout import Layout

LEAST_SAVING = 64 * MIB
MOST_SLOWDOWN = 0.05


def settings_to_try(layout: Layout, fixed: Collection[str]) -> list[dict[str, str]]:
    """One variable at a time, apart from the `fixed` ones and the values that are in force already."""
    env, tries = layout.env, []
    if layout.communicators:
        tries += [("NCCL_BUFFSIZE", str(2 * MIB)), ("NCCL_BUFFSIZE", str(MIB))]
        tries += [("NCCL_MAX_NCHANNELS", "8"), ("NCCL_MAX_NCHANNELS", "2")]
        if "NCCL_MIN_NCHANNELS" in env:  # a floor costs memory only where it was raised
            tries.append(("NCCL_MIN_NCHANNELS", "1"))
        for switch, default in ((P2P_DISABLE, "0"), ("NCCL_NVLS_ENABLE", "1"), ("NCCL_CUMEM_ENABLE", "1")):
            tries.append((switch, "1" if env.get(switch, default) == "0" else "0"))
    tries.append(("CUDA_DEVICE_MAX_CONNECTIONS", "1"))
    return [{name: value} for name, value in tries if name not in fixed and env.get(name) != value]


def judge(setting: dict[str, str], result: ProbeResult, baseline: ProbeResult) -> Trial:
    if result.error:
        return Trial(env=setting, result=result)
    before, after = memory_by_card(baseline), memory_by_card(result)
    saved = min(before.get(gpu, 0) - after.get(gpu, 0) for gpu in {rank.gpu for rank in baseline.ranks})
    slowdown = 0.0
    if baseline.latency and baseline.bandwidth and result.latency and result.bandwidth:
        slowdown = max(result.latency / baseline.latency, baseline.bandwidth / result.bandwidth) - 1
    helps = saved >= LEAST_SAVING and slowdown < MOST_SLOWDOWN
    return Trial(env=setting, result=result, saved=saved, slowdown=slowdown, helps=helps)


def memory_by_card(result: ProbeResult) -> dict[int, int]:
    cards: dict[int, int] = {}
    for rank in result.ranks:
        for gpu, size in ((rank.gpu, rank.total), *rank.elsewhere.items()):
            cards[gpu] = cards.get(gpu, 0) + size
    return cards


def setting_text(setting: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())
