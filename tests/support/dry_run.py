"""`sidecar plan` on a site, and the group with which its models a and b run together."""

import json

from tests.support.processes import run_sidecar

TOGETHER = {"groups": {"all": {"swap": False, "members": ["a", "b"]}}}


def plan(site, *arguments):
    return json.loads(run_sidecar("plan", *arguments, "--json", env=site.env).stdout)
