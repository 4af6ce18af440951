"""Being replaced by `Engine`."""

from sidecar.core.launches import Launch, Regime
from sidecar.engines.registry import engine_for


def effective_regime(launch: Launch) -> Regime | None:
    return engine_for(launch.engine).regime(launch)


def default_utilization(launch: Launch) -> float | None:
    return engine_for(launch.engine).default_value(launch, 0)


def communicators(launch: Launch) -> int:
    return engine_for(launch.engine).communicators(launch)


def engine_nccl_env(launch: Launch) -> dict[str, str]:
    return engine_for(launch.engine).nccl_env(launch)


def has_own_workers(launch: Launch) -> bool:
    return engine_for(launch.engine).has_own_workers(launch)


def can_pin(launch: Launch) -> str | None:
    return engine_for(launch.engine).can_pin(launch)


def can_release(launch: Launch) -> str | None:
    return engine_for(launch.engine).can_release(launch)


def useless_settings(launch: Launch) -> list[str]:
    return [finding.text for finding in engine_for(launch.engine).findings(launch, [])]
