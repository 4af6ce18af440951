"""The planner's policy. Each rule sees what the earlier ones decided. `docs/planning.md` has the same list."""

from collections.abc import Callable

from sidecar.planner.draft import Draft
from sidecar.planner.rules import environment, guard, limits, sharing, value

RULES: tuple[Callable[[Draft], None], ...] = (
    guard.add_guard,
    environment.isolate_workers,
    environment.disable_broken_p2p,
    environment.tune_nccl,
    value.bound_learned_room,
    value.forbid_risky_raise,
    value.raise_to_max,
    value.pass_start_check,
    value.keep_headroom,
    value.allow_for_desktop,
    limits.hold_context,
    limits.trade_room_for_context,
    limits.retry_lone_refusal,
    limits.await_leavers,
    sharing.spare_running_models,
    sharing.hold_to_share,
    limits.keep_last_value,
    limits.give_up,
    limits.trust_served_launch,
    guard.add_rescue,
    limits.keep_unreachable_value,
    limits.only_observe,
)
