"""What the tests of models that run together have in common."""

import json

from tests.support.processes import run_sidecar

TOGETHER = {"groups": {"all": {"swap": False, "members": ["a", "b"]}}}


def plan(site, *arguments):
    return json.loads(run_sidecar("plan", *arguments, "--json", env=site.env).stdout)
