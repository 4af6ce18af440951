"""SGLang."""

from collections.abc import Mapping

from sidecar.core.launches import EngineArgs, Launch

UNBALANCED_BELOW = 0.9
ONE_DEVICE_VARIABLE = "SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS"


def default_fraction(args: EngineArgs, total: int) -> float:
    from sidecar.engines.registry import engine_for

    return engine_for("sglang").default_value(Launch(engine="sglang", launcher="native", args=args), total) or 0.0


def balance_check_is_on(env: Mapping[str, str]) -> bool:
    return env.get("SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "1").lower() not in ("0", "false", "no", "n")
