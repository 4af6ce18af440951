"""`sidecar plan`, `models`, `snapshot` and `forget`, as real commands on a simulated host."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from sidecar.core.units import GIB
from tests.support.http import complete, get_json
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import SIDECAR, free_ports, run_sidecar


@pytest.fixture
def site(sim):
    """`site(gpus)` is a host with an empty config; `.entry(...)` adds a vLLM model to it."""

    def make(gpus=1):
        host, document = sim(gpus), {"startPort": free_ports(4), "models": {}}
        config = Path(os.environ["SIDECAR_SWAP_CONFIG"])

        def save(**more):
            document.update(more)
            config.write_text(yaml.safe_dump(document))

        def entry(name, flags="", *, weights=4000, prefix="", program=host.vllm, **keys):
            model = host.model(f"m{len(document['models'])}", weights)
            document["models"][name] = {"cmd": f"{prefix} {program} serve {model} --port ${{PORT}} {flags}", **keys}
            save()

        def run(*arguments, **env):
            return run_sidecar(*arguments, env=host.env | env)

        def plan(*arguments, **env):
            return json.loads(run("plan", *arguments, "--json", **env).stdout)

        return SimpleNamespace(host=host, config=config, save=save, entry=entry, run=run, plan=plan)

    return make


WRAPPER = f"{' '.join(SIDECAR)} exec --model ${{MODEL_ID}} --"


def test_a_plan_shows_the_holder_the_sum_the_cost_and_the_command_once(site):
    here = site(8)
    desktop = here.host.hold(0, 3072, name="Xorg", graphics=True)
    here.entry("big", "-tp 8 --gpu-memory-utilization 0.9 --api-key hunter2", weights=8 * 15626, aliases=["b"])
    result = here.run("plan", "b")
    assert result.returncode == 0
    for part in (
        f"Xorg (pid {desktop.pid}, desktop)",
        "vLLM 0.20.2",
        str(here.host.python),
        "measured",
        "21.00 GiB stays idle",
        "tokens",
    ):
        assert part in " ".join(result.stdout.split())
    (command,) = [line for line in result.stdout.splitlines() if " serve " in line]
    assert " -tp 8 --gpu-memory-utilization [0.9 -> 0.81] --api-key " in command
    assert "hunter2" not in result.stdout
    assert not any(line.endswith(" ") for line in result.stdout.splitlines())

    plan = here.plan("big")
    assert (plan["model"], plan["verdict"], plan["limiting_gpu"], plan["env"]) == ("big", "corrected", 0, {})
    assert plan["utilization"] == {"requested": 0.9, "is_default": False, "planned": 0.81, "limit": 0.853}
    assert plan["argv"][-3:] == ["0.81", "--api-key", "hunter2"]
    assert plan["gpus"][0]["total"] - plan["gpus"][0]["free"] == plan["gpus"][0]["holders"][0]["bytes"] == 3 * GIB


def test_exit_statuses_and_an_overview_of_all_models(site):
    here = site()
    here.entry("fine", "--gpu-memory-utilization 0.9")
    here.entry("too-long\x1b[2J", "--max-model-len 9000000")
    assert "nothing to gain here" in here.run("plan", "fine").stdout
    everything = here.run("plan")
    assert (everything.returncode, "will not fit" in everything.stdout, "\x1b" in everything.stdout) == (1, True, False)
    assert [plan["verdict"] for plan in here.plan()["models"].values()] == ["unchanged", "will_not_fit"]
    misspelt = here.run("plan", "fien")
    assert (misspelt.returncode, "did you mean 'fine'" in misspelt.stderr.replace('"', "'")) == (2, True)


def test_the_overview_gives_short_reasons_shows_a_known_refusal_and_says_once_what_is_common(site):
    here = site()
    here.host.hold(0, 3072, name="Xorg", graphics=True)
    here.entry("lowered", "--gpu-memory-utilization 0.9")
    here.entry("watched", "--gpu-memory-utilization 0.9", prefix=WRAPPER.replace("exec", "exec --mode observe"))
    here.entry("small", "--gpu-memory-utilization 0.5")
    here.run("off")
    text = here.run("plan", "--no-probe").stdout
    rows = {line.split()[0]: line for line in text.splitlines() if line[:1].isalpha()}
    assert ("corrected" in rows["lowered"], "will be refused" in rows["watched"]) == (True, True)
    text = " ".join(text.split())
    assert (text.count("vLLM would refuse to start"), "Xorg" in text, "Lowers" in text) == (2, False, False)
    assert [text.count(part) for part in ("The sidecar is off", "are estimates")] == [1, 1]
    assert "watched: The mode is `observe`" in text
    assert "nothing is applied" in here.run("plan", "lowered").stdout
    here.run("on")
    assert "is off" not in here.run("plan", "lowered").stdout
    here.save(models=yaml.safe_load(here.config.read_text())["models"] | {"other": {"cmd": "ssh box run ${PORT}"}})
    assert here.run("plan", "--no-probe", "--mode", "observe").stdout.count("The mode is `observe`") == 1


def test_a_start_that_is_likely_to_outlast_the_health_check_is_named(site):
    here = site(8)
    here.entry("small")
    here.entry("large", "-tp 8", weights=8 * 15626)

    def slow():
        return [name for name, plan in here.plan("--no-probe")["models"].items() if "outlast" in str(plan["reasons"])]

    assert slow() == ["large"]
    assert "`healthCheckTimeout`: large." in here.run("plan", "--no-probe").stdout
    here.save(healthCheckTimeout=400)
    assert slow() == []


def test_the_mode_comes_from_the_flag_then_the_entrys_wrapper_then_the_settings(site):
    here = site()
    here.entry("plain", "--gpu-memory-utilization 0.5")
    here.entry("watched", "--gpu-memory-utilization 0.5", prefix=WRAPPER.replace("exec", "exec --mode observe"))
    Path(os.environ["SIDECAR_CONFIG"]).write_text("mode: max\nmodels: {plian: {mode: fit}}")
    assert [here.plan(*words)["mode"] for words in (["plain"], ["watched"], ["watched", "--mode", "fit"])] == [
        "max",
        "observe",
        "fit",
    ]
    assert "did you mean 'plain'" in here.run("plan", "plain").stderr


def test_a_snapshot_plans_the_same_on_a_machine_with_no_gpu(site, tmp_path):
    here = site(2)
    here.host.hold(0, 1750, name="Xorg", graphics=True)
    here.host.hold(1, 200, hidden=True)
    here.entry("m", "-tp 2 --gpu-memory-utilization 0.9")
    saved = tmp_path / "host.json"
    assert here.run("snapshot", "-o", saved).returncode == 0
    assert [[each["kind"] for each in gpu["holders"]] for gpu in json.loads(saved.read_text())["gpus"]] == [
        ["desktop"],
        ["unattributed"],
    ]
    live = here.plan("m", "--no-probe")
    here.host.fault("no-driver")
    assert (here.run("snapshot").returncode, here.plan("m")["verdict"]) == (1, "passthrough")
    assert here.plan("m", "--snapshot", saved) == live
    saved.write_bytes(saved.read_text().encode("utf-16"))
    assert here.plan("m", "--snapshot", saved)["utilization"]["planned"] == 0.868


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{}", "missing required field `gpus`"),
        ("", "not a snapshot"),
        (json.dumps({"gpus": [{"index": 0, "uuid": "", "name": "", "total": 10**400, "free": 2}]}), "that no card has"),
        ('{"format": 99}', "newer release"),
        ('{"gpus": [{"index": 0, "uuid": "", "name": "", "total": 1, "free": 2}]}', "2 bytes free of 1"),
    ],
)
def test_a_bad_snapshot_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "host.json").write_text(content)
    result = run_sidecar("plan", "--snapshot", tmp_path / "host.json")
    assert (result.returncode, cause in result.stderr) == (2, True)


def test_a_plan_resolves_the_command_as_llama_swap_does_and_frees_what_it_would_stop(site, llama_swap_binary):
    here = site()
    for name in "ab":
        here.entry(name, "--gpu-memory-utilization 0.9", prefix=WRAPPER, program="vllm")
    assert here.plan("a")["installation"] is None or here.plan("a")["installation"]["version"] is None
    swap_env = here.host.env | {"PATH": f"{here.host.vllm.parent}:{os.environ['PATH']}"}
    with running_llama_swap(llama_swap_binary, here.config, env=swap_env) as swap:
        assert here.plan("b")["installation"]["version"] == "0.20.2"
        assert complete(swap.url, "a")[0] == 200
        plan = here.plan("b")
        assert (plan["verdict"], plan["gpus"][0]["holders"]) == ("unchanged", [])
        assert "of a, which stops first" in plan["reasons"][-1]
        assert [each["model"] for each in get_json(f"{swap.url}/running")["running"]] == ["a"]
    assert here.plan("a")["installation"]["version"] == "0.20.2"  # from its last launch
    assert "Forgot 1 launch of a" in here.run("forget", "a").stdout
    assert "Nothing has been learned" in here.run("forget", "a").stdout
    assert here.run("forget", "c").returncode == 2


def test_a_plugin_brings_the_guards_env_and_a_dry_run_installs_nothing(site):
    here = site(2)
    here.entry("m", "-tp 2", env=["PYTHONPATH=/mine", "VLLM_PLUGINS=genesis"])
    assert here.plan("m")["env"] == {}
    here.host.plugin("genesis")
    env = here.plan("m")["env"]
    folder, own = env["PYTHONPATH"].split(":")
    assert (own, env["VLLM_PLUGINS"], env["SIDECAR_GUARD"]) == ("/mine", "genesis,sidecar_guard", "pin")
    assert not os.path.exists(folder)


def crowded(site):
    here = site(2)
    for name, value, card in (("a", 0.6, 0), ("org/b", 0.6, 0), ("c", 0.3, 0), ("d", 0.9, 1)):
        flags, env = f"--gpu-memory-utilization {value}", [f"CUDA_VISIBLE_DEVICES={card}"]
        here.entry(name, flags, weights=3000 if name == "c" else 11_000, prefix=WRAPPER, env=env)
    return here


def test_a_group_that_does_not_fit_is_named_with_its_card_and_what_is_short(site):
    here = crowded(site)
    assert here.run("plan").returncode == 0
    here.save(groups={"all": {"swap": False, "members": ["a", "org/b", "d"]}})
    result = here.run("plan")
    assert result.returncode == 1
    assert re.search(r"a \+ org/b may run together, but GPU0 is [\d.]+ .iB short", result.stdout)
    assert [short["gpu"] for short in here.plan()["together"]["shortfalls"]] == [0]


def test_the_printed_matrix_loads_in_llama_swap_and_all_that_it_allows_runs(site, llama_swap_binary):
    here = crowded(site)
    here.config.write_text(here.config.read_text() + here.run("plan", "--matrix").stdout)
    assert here.run("plan").returncode == 0
    with running_llama_swap(llama_swap_binary, here.config, env=here.host.env | {"SIM_LOAD_MIB": "100"}) as swap:
        assert [complete(swap.url, name)[0] for name in ("a", "c", "d", "org/b")] == [200] * 4
        assert {each["model"] for each in get_json(f"{swap.url}/running")["running"]} == {"c", "d", "org/b"}


def test_max_leaves_room_for_what_may_run_beside_it(site):
    here = crowded(site)
    alone = here.plan("a", "--mode", "max")["utilization"]["planned"]
    here.save(groups={"pair": {"swap": False, "members": ["a", "c", "d"]}})
    assert alone - here.plan("a", "--mode", "max")["utilization"]["planned"] == pytest.approx(
        0.3 + (300 + 512) / 24123, abs=0.002
    )


def test_models_says_what_is_understood_and_what_would_improve_it(site):
    here = site()
    here.entry("native", "-tp=2 --gpu_memory_utilization 0.8", env=["HF_TOKEN=hunter2"], aliases=["n"])
    document = yaml.safe_load(here.config.read_text())
    others = {
        "script": {"cmd": "./start-vllm.sh ${PORT} ${env.NOT_SET_HERE}"},
        "twin": {"cmd": "./start-vllm.sh ${PORT} ${env.NOT_SET_HERE}"},
        "remote": {"cmd": "ssh box run ${PORT}"},
    }
    here.save(models=document["models"] | others)
    result = here.run("models", "--json")
    models = json.loads(result.stdout)["models"]
    assert "NOT_SET_HERE" in result.stderr
    assert {name: each["handling"] for name, each in models.items()} == {
        "native": "corrected",
        "script": "watched only",
        "twin": "watched only",
        "remote": "untouched",
    }
    expected = {
        "engine": "vllm",
        "launcher": "native",
        "tp": 2,
        "utilization": 0.8,
        "aliases": ["n"],
        "env": ["HF_TOKEN=hunter2"],
    }
    assert expected.items() <= models["native"].items()
    text = here.run("models").stdout
    notes = {line.split()[0]: line.split()[-1] for line in text.splitlines() if line[:1].isalpha()}
    assert notes["script"] == notes["twin"] != notes["remote"]
    assert (f"{notes['twin']} A script" in text, text.count("To improve"), "hunter2" in text) == (True, 1, False)
