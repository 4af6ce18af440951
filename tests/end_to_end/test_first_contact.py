"""A working host on which nothing has been set up: llama-swap runs the user's own config, and a model is loaded."""

import json
import subprocess

import pytest

from sidecar.core.units import MIB
from sidecar.sim.host import RTX_3090, SimHost
from tests.support.http import get_json
from tests.support.processes import free_port, run_sidecar, started
from tests.support.site import Site

STRAY = 330 * MIB


@pytest.fixture
def bare(sim):
    """Two cards, and no daemon at the `listen` address."""
    with pytest.MonkeyPatch.context() as patch, Site(sim(2), probe=False, listen=f"127.0.0.1:{free_port()}") as site:
        patch.setenv("SIM_STEP_SECONDS", "0")
        yield site


def run(site, *arguments):
    return run_sidecar(*arguments, env=site.env)


def plan(site, *arguments):
    return json.loads(run(site, "plan", "--json", *arguments).stdout)


def codes(plan):
    return {finding["code"]: finding["text"] for finding in plan["findings"]}


def load(site, name):
    site.write_config()
    site.run_swap(site.config_file)
    return site.ask(name)


def loaded_models(site):
    return [each["model"] for each in get_json(f"{site.swap.url}/running")["running"]]


def test_plan_status_and_report_diagnose_a_loaded_model_and_change_nothing(bare):
    bare.host.plugin("patcher")
    bare.add_model("loaded", tp=2, value=0.85, SIM_ACTIVATION_MIB=2500)
    bare.add_model("next", tp=2, value=0.85)
    answer = load(bare, "loaded")

    everything = run(bare, "plan", "--json")
    assert everything.returncode == 0
    own, other = json.loads(everything.stdout)["models"].values()
    for each in (own, other):
        assert each["utilization"]["planned"] == 0.85
        assert [gpu["holders"] for gpu in each["gpus"]] == [[], []]
        assert "of loaded, which stops first" in codes(each)["freed_first"]
    assert other["running"] is None
    running = own["running"]
    assert (running["utilization"], running["kv_tokens"]) == (0.85, answer["kv_tokens"])
    assert own["kv_tokens"] == pytest.approx(answer["kv_tokens"], rel=0.002)
    assert other["kv_tokens"] > 1.05 * answer["kv_tokens"]  # the files alone do not show its activations
    assert [sum(stray["bytes"] for stray in gpu["strays"]) for gpu in running["gpus"]] == [3 * STRAY, 0]
    assert [gpu["idle_by_strays"] for gpu in running["gpus"]] == [0, 3 * STRAY]
    assert "not_wrapped" in codes(own)

    for command in (["plan", "loaded"], ["status"], ["report", "loaded"]):
        text = " ".join(run(bare, *command).stdout.split())
        assert "stray CUDA contexts hold 990 MiB on GPU0" in text
        assert "they leave 990 MiB idle on the other cards" in text
        assert f"{answer['kv_tokens']:,}" in text
        assert all(f"pid {stray['pid']}" in text for stray in running["gpus"][0]["strays"])
    status = json.loads(run(bare, "status", "--json").stdout)
    assert {name: model["state"] for name, model in status["models"].items()} == {"loaded": "ready"}
    assert all(sum(share["bytes"] for share in gpu["shares"]) == gpu["total"] for gpu in status["gpus"])
    assert loaded_models(bare) == ["loaded"]
    assert "Nothing has been learned" in run(bare, "forget", "loaded").stdout


def test_only_what_llama_swap_would_stop_is_free_and_an_edited_entry_is_not_taught(bare):
    bare.add_model("kept", value=0.4, SIM_ACTIVATION_MIB=2500)
    bare.add_model("next", value=0.4)
    bare.config["groups"] = {"always": {"persistent": True, "exclusive": False, "members": ["kept"]}}
    load(bare, "kept")
    holders = plan(bare, "next")["gpus"][0]["holders"]
    assert {(holder["kind"], holder["model"]) for holder in holders} == {("model", "kept")}

    assert plan(bare, "kept")["non_kv"]["source"] == "learned"
    bare.models["kept"]["cmd"] += " --enable-lora"
    bare.write_config()
    edited = plan(bare, "kept")
    assert (edited["non_kv"]["source"], edited["gpus"][0]["holders"]) == ("estimated", [])
    assert "running_differs" in codes(edited)


def test_scripts_that_show_neither_engine_nor_port_are_told_apart_by_where_they_listen(bare):
    for name, card in (("first", 0), ("second", 1)):
        bare.add_model(name, value=0.5 + card / 10)
        words = bare.models[name]["cmd"].replace("--port ", "--por=")
        script = bare.folder / f"{name}.sh"
        script.write_text(f"#!/bin/sh\nCUDA_VISIBLE_DEVICES={card} exec {words}\n")
        script.chmod(0o755)
        bare.models[name]["cmd"] = str(script)
    bare.config["groups"] = {"both": {"swap": False, "members": ["first", "second"]}}
    assert load(bare, "first")
    assert bare.ask("second")
    models = plan(bare)["models"]
    found = {
        name: (each["running"]["utilization"], each["running"]["gpus"][0]["index"]) for name, each in models.items()
    }
    assert found == {"first": (0.5, 0), "second": (0.6, 1)}


def test_an_engine_that_was_started_by_hand_is_named_but_not_counted_as_free(bare):
    bare.add_model("by-hand", value=0.8)
    bare.add_model("next", value=0.8)
    bare.add_model("same-port", value=0.5)
    bare.run_swap(bare.config_file)
    bare.enter(started(bare.models["by-hand"]["cmd"].split(), env=bare.env, stdout=subprocess.DEVNULL, stderr=-3))
    bare.until(lambda: bare.tell("by-hand", "/health") == 200)
    assert {holder["model"] for holder in plan(bare, "next")["gpus"][0]["holders"]} == {"by-hand"}

    bare.models["same-port"]["proxy"] = bare.models.pop("by-hand")["proxy"]
    bare.write_config()
    assert {holder["model"] for holder in plan(bare, "same-port")["gpus"][0]["holders"]} == {None}


def test_where_the_driver_gives_no_sizes_by_process_the_loaded_model_is_still_free(bare):
    bare.add_model("loaded")
    bare.add_model("next")
    load(bare, "loaded")
    bare.host.fault("no-process-memory")
    assert plan(bare, "next")["utilization"]["planned"] == 0.9


def test_a_launch_that_the_daemon_watched_unwrapped_teaches_the_plan(bare):
    bare.settings["sample_interval"] = 0.2
    bare.host.plugin("patcher")
    bare.add_model("m", tp=2, value=0.85, SIM_ACTIVATION_MIB=2500)
    bare.start(wrapped=False)
    tokens = bare.ask("m")["kv_tokens"]
    bare.until(lambda: bare.launches("m") and bare.launches("m")[-1]["plan"], "the launch's description")
    bare.seen("m", "kv_tokens")
    bare.unload()
    bare.seen("m", "ended")
    learned = plan(bare, "m")
    assert (learned["running"], learned["non_kv"]["source"]) == (None, "learned")
    assert learned["kv_tokens"] == pytest.approx(tokens, rel=0.002)
    assert "990 MiB on GPU0" in codes(learned)["guard"]


def test_a_vllm_that_sizes_itself_is_planned_from_what_it_got_beside_its_strays(tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_STEP_SECONDS", "0")
    with SimHost(tmp_path / "host", [RTX_3090] * 2, "0.35.0") as host, Site(host, probe=False, guard="off") as site:
        site.add_model("m", tp=2, value=None, SIM_STRAY_MIB=1500)
        tokens = load(site, "m")["kv_tokens"]
        planned = plan(site, "m")
        assert (planned["non_kv"]["source"], planned["kv_tokens"]) == ("learned", pytest.approx(tokens, rel=0.002))


def test_a_loaded_llama_server_is_free_for_the_next_model_and_tells_its_context(bare):
    gguf, port = bare.host.gguf("g", 15_000), free_port()
    bare.models["g"] = {"cmd": f"{bare.host.llama_server} -m {gguf} --port {port}", "proxy": f"http://127.0.0.1:{port}"}
    bare.add_model("next")
    tokens = load(bare, "g")["kv_tokens"]
    models = plan(bare)["models"]
    assert (models["g"]["running"]["context"], models["next"]["verdict"]) == (tokens, "unchanged")
