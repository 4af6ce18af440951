"""A plan that is safe to store, print or serve."""

from msgspec import structs

from sidecar.core.plans import Finding, Plan
from sidecar.core.secrets import mask_argv, mask_env, mask_text, secret_values
from sidecar.core.text import storable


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
