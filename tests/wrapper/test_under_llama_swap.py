"""The wrapper as a child of the real llama-swap."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.core.clock import uptime
from sidecar.core.invocation import reaped_by
from sidecar.host.processes import is_alive
from tests.support.http import complete, request
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import free_port, wait_for
from tests.support.wrapped import EXEC, children_of, shell_words, url_of, write_program

PREFIX = shell_words(EXEC) + " --model ${MODEL_ID} -- "


def entry(site, fraction, **rest):
    command = site.vllm(fraction)
    return {"cmd": PREFIX + shell_words(command), "proxy": url_of(command), **rest}


@pytest.fixture
def serve(site, llama_swap_binary):
    def start(models, env=None, **rest):
        site.configure(models=models, **rest)
        env = site.host.env | (env or {})
        del env["SIDECAR_SWAP_CONFIG"]
        return site.enter_context(running_llama_swap(llama_swap_binary, site.config, env=env))

    return start


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def fraction_of(answer):
    assert answer[0] == 200, answer
    return json.loads(answer[1])["gpu_memory_utilization"]


@pytest.mark.parametrize("fault", [None, "crash"])
@pytest.mark.parametrize(
    ("form", "expected"), [("direct", "swap"), ("twice", "swap"), ("env", "own"), ("script", "own"), ("exec", "own")]
)
def test_a_bare_name_is_found_where_it_would_be_without_the_wrapper(site, serve, form, expected, fault):
    if fault:
        site.host.fault(fault)
    found = site.folder / "found"
    for place in ("swap", "own"):
        write_program(site.folder / place / "engine", f"#!/bin/sh\necho {place} > {shell_words([found])}\n")
    own_path = f"PATH={site.folder}/own:{os.environ['PATH']}"
    inner = shell_words([*EXEC, "--", "engine"])
    commands = {
        "direct": PREFIX + "engine",
        "twice": PREFIX + inner,
        "env": f"env {shell_words([own_path])} {inner}",
        "script": f"{site.script(inner, 'exit')} engine",
        "exec": f"{site.script(f'exec {inner}')} engine",
    }
    model = {"cmd": commands[form], "proxy": f"http://127.0.0.1:{free_port()}", "env": [own_path]}
    complete(serve({"m": model}, {"PATH": f"{site.folder}/swap:{os.environ['PATH']}"}).url)
    assert found.read_text() == f"{expected}\n"


@pytest.mark.parametrize("option", ["--model ${MODEL_ID}", ""])
def test_models_that_start_together_keep_their_values(site, serve, pool, option):
    models = {"a": entry(site, 0.4), "b": entry(site, 0.4)}
    for model in models.values():
        model["cmd"] = model["cmd"].replace("--model ${MODEL_ID}", option)
    swap = serve(models, {"SIM_STEP_SECONDS": "0.2"}, groups={"both": {"swap": False, "members": ["a", "b"]}})
    assert [*map(fraction_of, pool.map(lambda name: complete(swap.url, name), models))] == [0.4, 0.4]
    later = max(site.store.launches(), key=lambda record: record.launched)
    assert {holder.kind for holder in later.plan.gpus[0].holders} == {"model"}


def test_engines_of_one_entry_do_not_take_each_other_for_leavers(site, serve):
    commands = [site.vllm(0.4), site.vllm(0.4)]
    script = site.script(*(f"{shell_words([*EXEC, '--model', 'm', '--', *each])} &" for each in commands), "wait")
    assert fraction_of(complete(serve({"m": {"cmd": str(script), "proxy": url_of(commands[0])}}).url)) == 0.4
    assert wait_for(lambda: request(f"{url_of(commands[1])}/health")[0] == 200)


@pytest.mark.parametrize("old_entry", ["kept", "removed"])
def test_after_a_reload_the_dying_model_is_waited_for(site, serve, pool, old_entry):
    models = {"old": entry(site, 0.9, env=["SIM_STOP_SECONDS=300"]), "new": entry(site, 0.9)}
    groups = {"both": {"swap": False, "members": ["old", "new"]}}
    site.settings("probe: false\nshare: false")  # so that each asks for the whole card
    swap = serve(models, groups=groups)
    assert fraction_of(complete(swap.url, "old")) == 0.9
    if old_entry == "removed":
        site.configure(models={"new": models["new"]})
    swap.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "old" not in request(f"{swap.url}/running")[1], "the reload")
    answer = pool.submit(complete, swap.url, "new")
    record = wait_for(lambda: site.record("new"))
    wait_for(lambda: uptime() - record.began > 2 or answer.done())
    os.killpg(site.record("old").leader.pid, signal.SIGKILL)
    assert fraction_of(answer.result()) == 0.9


@pytest.mark.parametrize("stop", [None, "true", "sleep 2"])
@pytest.mark.parametrize("fault", [None, "crash"])
def test_a_model_that_is_stopped_while_it_waits_does_not_start(site, serve, pool, stop, fault):
    old = site.launch("old", site.vllm(0.9), SIM_LINGER_SECONDS=300).serves()
    old.process.terminate()
    old.process.wait()
    mark = site.folder / "started"
    model = {"cmd": PREFIX + shell_words(["touch", mark]), "proxy": f"http://127.0.0.1:{free_port()}"}
    swap = serve({"m": model | ({"cmdStop": stop} if stop else {})})
    pool.submit(complete, swap.url)
    record = wait_for(lambda: site.record("m"))
    before = reaped_by(swap.process.pid)
    unloading = pool.submit(request, f"{swap.url}/api/models/unload/m", {})
    wait_for(lambda: children_of(swap.process.pid) != [record.leader] or reaped_by(swap.process.pid) != before)
    if fault:
        site.host.fault(fault)
    os.killpg(old.process.pid, signal.SIGKILL)
    assert unloading.result()[0] == 200
    wait_for(lambda: not is_alive(record.leader))
    assert not mark.exists()
