"""Models that are meant to run together get shares of their cards, through the real commands on a simulated host."""

import subprocess

import pytest
import yaml

from benchmarks.sharing import SPARE, outcomes, serves
from sidecar.core.units import GIB, MIB
from tests.support import container_client
from tests.support.dry_run import TOGETHER, plan
from tests.support.processes import SIDECAR, free_port, run_sidecar, started
from tests.support.site import VALUE, Site

UNKNOWN = {"router": {"use": "vram"}}


@pytest.fixture
def site(sim):
    with Site(sim(1), probe=False) as site:
        yield site


def run(site, *arguments, **env):
    return run_sidecar("plan", *arguments, env=site.env | env)


def values(site, *arguments):
    return {model: each["utilization"]["planned"] for model, each in plan(site, *arguments)["models"].items()}


def said(site, model):
    return " ".join(plan(site, model)["reasons"])


def add_gguf(site, name, weights_mib, *flags):
    port, path = free_port(), site.host.gguf(name, weights_mib, context=131072)
    command = " ".join(map(str, [site.host.llama_server, "-m", path, "--port", port, *flags]))
    site.models[name] = {"cmd": command, "proxy": f"http://127.0.0.1:{port}", "env": []}
    site.write_config()


def pair(site, first=None, second=None, config=TOGETHER, weights_mib=4000):
    site.config = config
    site.add_model("a", value=first, weights_mib=weights_mib)
    site.add_model("b", value=second, weights_mib=weights_mib)


def test_a_few_random_hosts_serve_in_every_order_and_fill_their_tightest_card(tmp_path):
    tried = list(outcomes([0, 3, 12, 15, 28], SIDECAR, tmp_path))
    assert [each.host.spare >= SPARE and not serves(each.unaided) for each in tried] == [True] * 5
    assert [run.log for each in tried for run in each.aided if not run.serves or run.use < 0.8] == []


def test_the_plan_says_for_whom_it_leaves_room_what_that_costs_and_how_to_undo_it(site):
    pair(site)
    found = plan(site, "a")
    [share], [need] = found["shares"], found["needs"]
    assert (share["beside"], share["bytes"]) == (["b"], pytest.approx(site.host.gpus.free(0) / 2, abs=MIB))
    assert 5 * GIB < need["bytes"] < 8 * GIB
    assert all(part in said(site, "a") for part in ("leave room for b", "`share: false`", "That costs"))
    site.write_settings(probe=False, models={"a": {"share": False}})
    assert values(site) == {"a": 0.92, "b": 0.92}
    site.write_settings(share=False)
    assert values(site) == {"a": 0.92, "b": 0.92}
    site.write_settings()
    site.host.hold(0, 1500, name="Xorg", graphics=True)
    assert "No value gives that memory back" not in said(site, "a")


@pytest.mark.parametrize(
    ("value", "config", "weights_mib"),
    [(0.9, {}, 4000), (0.46, TOGETHER, 4000), (0.9, TOGETHER, 12_000), (0.9, {"routing": UNKNOWN}, 4000)],
    ids=["one at a time", "a split that works", "never fit", "an unknown router"],
)
def test_nothing_changes(site, value, config, weights_mib):
    pair(site, value, value, config, weights_mib)
    assert {each["verdict"] for each in plan(site)["models"].values()} == {"unchanged"}


def test_what_could_never_fit_is_named_with_what_is_short(site):
    pair(site, weights_mib=12_000)
    assert "a + b may run together, but GPU0 is" in said(site, "a")
    overview = run(site)
    assert (overview.returncode, "does not fit" in overview.stdout) == (1, True)
    site.add_model("huge", weights_mib=40_000)
    assert '# Too large for their cards, even alone: "huge"\n' in run(site, "--matrix").stdout


def test_a_written_value_is_kept_and_max_takes_no_more_than_a_share(site):
    pair(site, 0.55, None)
    fitted = values(site)
    assert fitted["a"] == 0.55 and 0.3 < fitted["b"] < 0.36
    assert values(site, "--mode", "max") == fitted


def test_an_embedder_gets_its_need_and_the_chat_model_the_rest(site):
    pair(site)
    site.add_model("b", "--runner", "pooling", value=None, weights_mib=600)
    shared = values(site)
    assert shared["b"] < 0.17 and shared["a"] > 0.7


def test_a_companion_of_unknown_size_reserves_nothing_and_kvcached_is_left_alone(site):
    pair(site)
    site.add_model("b", value=None, ENABLE_KVCACHED="true")
    assert values(site) == {"a": 0.92, "b": 0.92}
    site.models["b"] = {"cmd": "./start.sh ${PORT}"}
    site.write_config()
    assert values(site)["a"] == 0.92
    assert "No room is left for b, whose size is not known" in said(site, "a")


@pytest.mark.parametrize("words", ["", "--gpu-memory-utilization 0.35"])
def test_a_guess_at_what_a_described_script_asks_for_takes_nothing_from_a_written_value(site, words):
    pair(site, 0.5)
    site.models["b"] = {"cmd": f"./start.sh ${{PORT}} {words}"}
    site.write_config()
    path = site.host.model("long", 4000, context=65536)
    site.write_settings(models={"b": {"engine": "vllm", "model_path": str(path), "gpus": [0]}})
    assert values(site)["a"] == 0.5
    assert ("0.9 is assumed" in said(site, "b")) == (not words)


def test_an_entry_without_the_wrapper_that_the_others_have_counts_as_written(site):
    pair(site, None, 0.6)
    site.add_model("b", value=0.9)
    site.models["a"]["cmd"] = f"{' '.join(SIDECAR)} exec --model a -- {site.models['a']['cmd']}"
    site.write_config()
    assert values(site)["a"] == 0.92


def test_a_companion_that_runs_without_the_wrapper_is_counted_once(site):
    site.config = TOGETHER
    site.add_model("a", value=None)
    add_gguf(site, "b", 5000, "-c", 8192)
    alone = values(site)["a"]
    site.enter(started(site.models["b"]["cmd"].split(), env=site.env, stderr=subprocess.DEVNULL))
    site.until(lambda: site.tell("b", "/health") == 200)
    assert site.ask("a")[VALUE] == pytest.approx(alone, abs=0.002)


def test_a_launch_notices_that_the_config_has_given_it_a_companion(site):
    pair(site, config={})
    assert site.ask("a")[VALUE] == 0.92
    site.unload()
    site.write_config(**TOGETHER)
    assert site.ask("a")[VALUE] < 0.5


def test_models_that_merely_may_overlap_share_once_they_have_been_launched_together(site):
    pair(site, config={"groups": {"side": {"exclusive": False, "members": ["b"]}}})
    assert [short["companions"] for short in plan(site)["together"]["shortfalls"]] == [False]
    assert site.ask("a")[VALUE] == 0.92
    first = site.engine
    assert site.ask("b") is None
    assert "a holds more than its share. Unload it" in said(site, "b")
    first.terminate()
    first.wait()
    assert site.ask("a")[VALUE] == site.ask("b")[VALUE] < 0.5


def test_a_companion_that_took_more_than_its_share_still_leaves_the_rest_to_be_divided(site):
    site.config = {"groups": {"all": {"swap": False, "members": ["a", "b", "c"]}}}
    for name in "abc":
        site.add_model(name, value=None, weights_mib=1000)
    third = values(site)["b"]
    site.models["a"]["cmd"] += " --gpu-memory-utilization 0.5"  # as it was started before the config changed
    site.write_settings(probe=False, share=False)
    assert site.ask("a")[VALUE] == 0.5
    site.write_settings()
    assert site.ask("b")[VALUE] == site.ask("c")[VALUE] < third - 0.05


def test_a_self_sizing_engine_leaves_a_running_companion_its_growth(sim):
    with Site(sim(1, vllm_version="0.35.0"), probe=False) as site:
        pair(site, 0.5, 0.5)
        site.env["SIM_LOAD_MIB"] = "900"
        for name in "ab":
            site.start_alone(name)
        site.start_alone = lambda name: site.models[name]["proxy"]
        assert site.ask("a")[VALUE] == 0.5 > site.ask("b")[VALUE]


def test_under_llama_swap_what_is_learned_keeps_both_serving_in_the_other_order(site, llama_swap_binary):
    pair(site)
    site.start()
    first = {name: site.ask(name)[VALUE] for name in "ab"}
    for name in "ab":
        site.seen(name, "served")
    [card] = site.daemon.get("/together")["cards"]
    assert [(share["model"], share["bytes"] > 11 * GIB) for share in card["models"]] == [("a", True), ("b", True)]
    site.unload()
    for name in "ab":
        site.seen(name, "ended")
    assert {name: site.ask(name)[VALUE] for name in "ba"} == pytest.approx(first, abs=0.015)
    assert [need["source"] for need in site.launches("a")[-1]["plan"]["needs"]] == ["learned"]
    assert site.opened() == []


def test_a_tight_split_that_works_stays_as_written_once_its_sizes_are_learned(site, llama_swap_binary):
    pair(site, 0.455, 0.455)
    site.start()
    for name in "ab":
        assert site.ask(name)[VALUE] == 0.455
        site.seen(name, "served")
    site.unload()
    for name in "ab":
        site.seen(name, "ended")
    assert values(site) == {"a": 0.455, "b": 0.455}


def test_llama_cpp_without_a_context_is_held_by_its_fit_target_with_a_warning(site):
    site.config = TOGETHER
    add_gguf(site, "a", 5000)
    site.add_model("b", value=None)
    found = plan(site, "a")
    assert int(found["env"]["LLAMA_ARG_FIT_TARGET"]) > 8000
    assert {"shared", "context_shortened"} <= {finding["code"] for finding in found["findings"]}
    add_gguf(site, "a", 5000, "-c", 65536)
    assert (plan(site, "a")["env"], plan(site, "a")["context"]) == ({}, 65536)


def test_engines_in_containers_are_held_too(site):
    entrypoints = {"vllm/vllm-openai:v0.20.2": ["vllm", "serve"], "llama.cpp:server-cuda": ["/app/llama-server"]}
    images = {
        name: {"Id": f"sha256:{len(name)}", "Config": {"Entrypoint": words, "Cmd": None, "Env": []}}
        for name, words in entrypoints.items()
    }
    container_client.install(site.folder / "clients", images, runtime="runc")
    site.env["PATH"] = f"{site.folder / 'clients'}:{site.env['PATH']}"
    site.host.model("chat", 6000)
    site.host.gguf("small", 2000, context=131072)
    docker = f"docker run --rm --gpus all -v {site.folder / 'models'}:/models -p ${{PORT}}:8000"
    site.models = {
        "a": {"cmd": f"{docker} vllm/vllm-openai:v0.20.2 --model /models/chat"},
        "b": {"cmd": f"{docker} llama.cpp:server-cuda -m /models/small.gguf --port 8000"},
    }
    site.write_config(**TOGETHER)
    plans = plan(site)["models"]
    assert 0.45 < float(plans["a"]["argv"][-1].rpartition("=")[2]) < 0.6
    assert any(word.startswith("LLAMA_ARG_FIT_TARGET=") for word in plans["b"]["argv"])


def test_the_host_is_drawn_with_or_without_colour_and_unicode(site):
    site.host.hold(0, 1500, name="Xorg", graphics=True)
    pair(site, 0.55, None)
    *_, bar, names = run(site, LC_ALL="C", COLUMNS="100").stdout.splitlines()
    [card] = plan(site)["together"]["cards"]
    sizes = {share["model"]: share["bytes"] for share in card["models"]}
    assert (
        names.split()
        == "x others 1.46 GiB # a {a:.2f} GiB = b {b:.2f} GiB".format(
            **{model: size / GIB for model, size in sizes.items()}
        ).split()
    )
    assert (bar.split()[1].count("#"), bar.split()[1].count("=")) == pytest.approx(
        (60 * sizes["a"] / card["total"], 60 * sizes["b"] / card["total"]), abs=1
    )


def test_the_printed_capacities_load_hold_each_model_and_are_checked(site):
    site.add_model("a", value=None, weights_mib=9000)
    site.add_model("big", value=None, weights_mib=17_000)
    add_gguf(site, "b", 3000, "-c", 2048)
    site.write_config(groups={"kept": {"persistent": True, "members": ["b"]}})
    block = yaml.safe_load(run(site, "--capacity").stdout)
    pool = block["routing"]["router"]["settings"]["capacity"]["pools"]["gpu0"]
    sizes = {model: keys["capacities"]["gpu0"] for model, keys in block["models"].items()}
    assert pool - 2 <= sizes["a"] + sizes["b"] <= pool < sizes["big"] + sizes["b"]
    assert [model for model, keys in block["models"].items() if "evict_cost" in keys] == ["b"]

    site.models = {model: entry | block["models"][model] for model, entry in site.models.items()}
    site.write_config(routing=block["routing"])
    assert (run(site).returncode, plan(site)["together"]["problems"]) == (0, [])
    assert site.ask("a") and site.ask("b")

    site.models["a"]["capacities"]["gpu0"] = 15_000
    site.models["big"]["capacities"]["gpu0"] = 12_000
    del site.models["b"]["capacities"]
    site.write_config(routing=block["routing"])
    held = plan(site, "a")
    assert held["gpus"][0]["budget"] < 15_000 * MIB and "capacity that it declares" in held["reasons"][0]
    for output in (run(site).stdout, run_sidecar("doctor", env=site.env).stdout):
        text = " ".join(output.split())
        assert "big declares 11.72 GiB of gpu0, but needs" in text and "b declares nothing of gpu0" in text


def test_the_printed_matrix_keeps_persistent_models_counts_a_ggufs_cache_and_finds_what_fits_by_sharing(site):
    site.add_model("chat", value=None, weights_mib=9000)
    add_gguf(site, "embed", 600, "-c", 2048)
    add_gguf(site, "long", 4000, "-c", 100_000)
    site.write_config(groups={"kept": {"persistent": True, "members": ["embed"]}})
    assert set(yaml.safe_load(run(site, "--matrix").stdout)["matrix"]["sets"].values()) == {
        "embed & chat",
        "embed & long",
    }


def test_a_desktop_on_one_card_shows_as_idle_memory_on_the_other(sim):
    with Site(sim(2), probe=False) as site:
        site.host.hold(0, 3072)
        site.add_model("wide", tp=2, value=0.95)
        cards = plan(site)["together"]["cards"]
    first, second = (card["space"] - card["models"][0]["bytes"] for card in cards)
    assert (first, second) == (pytest.approx(0, abs=MIB), pytest.approx(3 * GIB, rel=0.01))
