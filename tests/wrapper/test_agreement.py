"""`plan` says what `exec` then does, whatever the prefix in the config holds."""

import json
import shlex

import pytest

from tests.support.processes import run_sidecar
from tests.support.wrapped import EXEC, shell_words, url_of


def planned_and_launched(site, model, prefix, env=()):
    command = site.vllm(0.5)
    entry = {"cmd": f"sidecar exec {prefix} -- {shell_words(command)}", "env": list(env), "proxy": url_of(command)}
    site.configure(models={model: entry})
    plan = json.loads(run_sidecar("plan", model, "--json", env=site.host.env, cwd=site.folder).stdout)
    words = [*EXEC, *shlex.split(entry["cmd"].replace("${MODEL_ID}", model))[2:]]
    value = site.start(words, url_of(command), **dict(each.split("=") for each in env)).fraction
    assert (plan["argv"], plan["verdict"]) == (site.record(model).plan.argv, site.record(model).plan.verdict)
    return value


@pytest.mark.parametrize("prefix", ["--model ${MODEL_ID}", "--model='${MODEL_ID}'"])
def test_an_id_with_spaces_gets_its_own_settings(site, prefix):
    site.settings("probe: false\nmodels: {my big one: {mode: max}}")
    assert planned_and_launched(site, "my big one", prefix) > 0.9


@pytest.mark.parametrize("route", ["option", "variable", "missing"])
def test_the_settings_that_the_entry_names_are_the_ones_that_count(site, route):
    if route != "missing":
        (site.folder / "own.yaml").write_text("probe: false\nmode: max")
    path = site.folder / "own.yaml"
    prefix, env = (
        ("--model m", [f"SIDECAR_CONFIG={path}"]) if route == "variable" else (f"--config {path} --model m", [])
    )
    assert (planned_and_launched(site, "m", prefix, env) > 0.9) == (route != "missing")
