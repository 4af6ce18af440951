"""Assembles a plan, for `plan`, `exec` and HTTP alike: forecast the cards, gather inputs, plan, rewrite the command."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import structs

from sidecar.core.launches import Changes
from sidecar.core.plans import Finding, Plan
from sidecar.core.probes import ProbeResult
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_argv, mask_env, mask_text, secret_values
from sidecar.core.settings import Settings
from sidecar.core.text import storable
from sidecar.launch.shapes import rewrite
from sidecar.occupancy.holders import Occupancy, with_full_budgets
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.plan import make_plan
from sidecar.state.learning import learn
from sidecar.state.store import Store
from sidecar.survey.inputs import ResolvedCommand, gather_inputs

if TYPE_CHECKING:
    from sidecar.survey.neighbours import Neighbours


class Assembler:
    """Makes the plans of one moment. `neighbours` gives None where no other model bears on them."""

    def __init__(
        self, settings: Settings, store: Store, state_dir: str, neighbours: Callable[[], "Neighbours | None"]
    ) -> None:
        self._settings = settings
        self._store = store
        self._state_dir = state_dir
        self._neighbours = neighbours

    def plan(
        self,
        resolved: ResolvedCommand,
        occupancy: Occupancy,
        probe: ProbeResult | None,
        *,
        for_launch: bool,
        running: LaunchRecord | None = None,
    ) -> tuple[Plan, PlanInputs]:
        """`occupancy` lacks whatever will be gone by the start. Only a plan `for_launch` writes the guard's files.

        `running` is the model's running launch, with figures that are not on record.
        """
        starting = [tenant for tenant in occupancy.tenants if tenant.phase == "starting"]
        snapshot = with_full_budgets(occupancy.snapshot, starting)
        inputs = gather_inputs(resolved, snapshot, self._store, probe)
        if running and running.plan:
            newest = 1 + max((record.id for record in inputs.history), default=0)
            inputs.learned = learn(inputs.learned, structs.replace(running, id=newest))
        is_max = resolved.settings.mode == "max"
        if (resolved.settings.share or is_max) and resolved.launch.gpus != [] and (neighbours := self._neighbours()):
            inputs.sharing = neighbours.sharing(resolved, snapshot, occupancy.tenants, for_launch=for_launch)
            if is_max:
                inputs.beside = neighbours.room_beside(resolved, snapshot)
            if inputs.beside and inputs.sharing.shares:  # its share limits the value, and not the others' asks
                inputs.beside = {}
        try:
            return self._with_command(make_plan(inputs), resolved, for_launch), inputs
        except OSError as error:
            inputs.guard_obstacle = str(error)
            return self._with_command(make_plan(inputs), resolved, for_launch), inputs

    def _with_command(self, plan: Plan, resolved: ResolvedCommand, for_launch: bool) -> Plan:
        """Raises OSError if the plan has the guard, and that cannot be put in place or added to the command."""
        guard = None
        if plan.changes.loads_guard:
            from sidecar.survey.guard_files import guard_files_for

            guard = guard_files_for(resolved.launch, self._settings, self._state_dir, install=for_launch)
        plan.original_argv = plan.argv = resolved.command.argv
        if plan.changes != Changes():
            rewritten = rewrite(resolved.command, resolved.settings, resolved.launch, plan.changes, guard)
            plan.argv, plan.env = rewritten.argv, rewritten.env
        return plan


def masked_plan(plan: Plan) -> Plan:
    secrets = secret_values(plan.original_argv, plan.env)
    findings = [Finding(each.code, each.level, mask_text(each.text, secrets)) for each in plan.findings]
    return structs.replace(
        plan,
        model=storable(plan.model),
        original_argv=mask_argv(plan.original_argv),
        argv=mask_argv(plan.argv),
        env=mask_env(plan.env),
        findings=findings,
        options=[structs.replace(each, change=mask_text(each.change, secrets)) for each in plan.options],
        reasons=[finding.text for finding in findings],
    )


def storable_plan(plan: Plan) -> Plan:
    """With its secrets, for the user's own `--json`; only bytes that JSON cannot hold are escaped."""
    return structs.replace(
        masked_plan(plan),
        original_argv=[storable(word) for word in plan.original_argv],
        argv=[storable(word) for word in plan.argv],
        env={name: storable(value) for name, value in plan.env.items()},
    )
