"""One launch is planned and recorded once, however many wrappers it passes."""

import pytest

from sidecar.core.units import GIB, MIB
from tests.support.http import complete, request
from tests.support.processes import wait_for
from tests.support.wrapped import EXEC, shell_words, url_of


def assert_corrected_once(site, engine):
    argv = engine.answer()["argv"]
    (record,) = site.store.launches()
    assert (record.model, record.engine, record.plan.verdict) == ("m", "vllm", "corrected")
    assert record.leader.pid == engine.process.pid
    assert record.plan.utilization.requested == 0.9
    assert engine.fraction == record.plan.utilization.planned
    assert sum(word.startswith("--gpu-memory-utilization") for word in argv) == 1


@pytest.mark.parametrize(("outer", "inner"), [(["--model", "m"], []), ([], ["--model", "m"])])
def test_a_command_that_is_wrapped_twice(site, outer, inner):
    site.host.hold(0, 4000, graphics=True)
    engine = site.start([*EXEC, *outer, "--", *EXEC, *inner, "--", *site.vllm(0.9)])
    assert_corrected_once(site, engine)
    assert engine.said.count("sidecar: launch 1: m:") == 1


def test_the_outer_wrappers_mode_holds(site):
    site.host.hold(0, 4000, graphics=True)
    engine = site.start([*EXEC, "--mode", "observe", "--", *EXEC, "--", *site.vllm(0.9)])
    assert engine.process.wait(60) == 1
    assert "GPU memory utilization (0.9" in engine.log


@pytest.mark.parametrize("form", ["exec {}", "{}; exit", "({}) & wait"])
def test_a_wrapper_inside_a_wrapped_script(site, form):
    site.host.hold(0, 4000, graphics=True)
    command = site.vllm(0.9)
    script = site.script(form.format(shell_words([*EXEC, "--", *command])))
    assert_corrected_once(site, site.launch("m", [script], url_of(command)))


def test_a_value_that_reached_the_script_is_not_planned_again(site):
    site.host.hold(0, 4000, graphics=True)
    site.settings("{probe: false, models: {m: {engine: vllm, value_env: FRACTION}}}")
    command = site.vllm("VALUE")
    script = site.script(shell_words([*EXEC, "--", *command]).replace("VALUE", "$FRACTION") + "; exit")
    assert_corrected_once(site, site.launch("m", [script], url_of(command), FRACTION=0.9))


@pytest.mark.parametrize("form", ["{} & {} & wait", "{} & exec {}", "(sleep 0.5; exec {}) & exec {}"])
def test_two_engines_of_one_script_take_turns(site, form):
    commands = [site.vllm(0.3), site.vllm(0.4)]
    script = site.script(form.format(*(shell_words([*EXEC, "--model", "m", "--", *each]) for each in commands)))
    running = site.launch("m", [script], SIM_STEP_SECONDS=0.2)
    for command in commands:
        wait_for(lambda command=command: request(f"{url_of(command)}/health")[0] == 200, "both engines")
    assert "let go" not in running.said
    assert sorted(record.plan.utilization.planned for record in site.store.launches()) == [0.3, 0.4]
    for command, fraction in zip(commands, (0.3, 0.4), strict=True):
        running.url = url_of(command)
        alone = fraction * site.host.gpus.cards[0].total - GIB - 600 * MIB
        assert running.answer()["kv_tokens"] == pytest.approx(alone / (128 * 1024), abs=32)


def test_a_script_that_retries_does_not_wait_for_itself(site):
    command = site.vllm(0.9)
    tries = (shell_words([*EXEC, "--", *each]) for each in ([*command, "--no-such-flag"], command))
    engine = site.launch("m", [site.script(" || ".join(tries))], url_of(command))
    assert complete(engine.serves().url)[0] == 200
    assert "waiting" not in engine.said
