"""`sidecar plan` with other flags or a new command, and its options, as real commands on a simulated host."""

import json
import os
import shlex
import shutil
from contextlib import ExitStack

import pytest

from sidecar.sim.host import RTX_3090, card
from tests.support import container_client, recording_engine
from tests.support.planning import cards, inputs
from tests.support.processes import run_sidecar
from tests.support.site import Site

FIGURES = ("verdict", "kv_tokens", "kv_tokens_range", "max_context", "utilization")
IMAGE = "vllm/vllm-openai:v0.20.2"


class Host(Site):
    def entry(self, name, flags, *, weights_mib=15_000, env=(), **config):
        folder = self.host.model(name, weights_mib, **{"context": 262_144, **config})
        self.add_model(name)
        port = self.models[name]["proxy"].rpartition(":")[2]
        self.models[name] |= {"cmd": f"{self.host.vllm} serve {folder} --port {port} {flags}", "env": list(env)}
        self.write_config()
        return folder

    def run(self, *arguments):
        return run_sidecar("plan", *arguments, env=self.env)

    def ask_plan(self, *arguments):
        result = self.run("--json", *arguments)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    def apply(self, name, change):
        """Puts an option's text into the entry, as its reader would."""
        words = shlex.split(change)
        variables = [word for word in words if word[0].isupper() and "=" in word]
        self.models[name]["env"] += variables
        self.models[name]["cmd"] += " " + shlex.join(word for word in words if word not in variables)
        self.write_config()


@pytest.fixture
def host(sim, monkeypatch):
    monkeypatch.setenv("SIM_STEP_SECONDS", "0")
    with ExitStack() as stack:
        yield lambda gpus=1, **more: stack.enter_context(Host(sim(gpus, **more), probe=False, sample_interval=0.2))


def texts(plan):
    return {finding["code"]: finding["text"] for finding in plan["findings"]}


def changes(plan):
    return [option["change"] for option in plan["options"]]


def test_flags_replace_their_namesakes_and_give_the_plan_of_the_edited_entry(host):
    here = host()
    here.entry("m", "--max_model_len=4096 --enforce-eager --gpu-memory-utilization 0.9")
    before = here.config_file.read_bytes()
    flags = ["--max-model-len", "64K", "--kv-cache-dtype", "fp8", "--no-enforce-eager"]
    asked = here.ask_plan("m", "--", *flags)
    assert asked["argv"][5:] == [*flags[:2], flags[4], "--gpu-memory-utilization", "0.9", *flags[2:4]]
    assert (asked["context"], here.config_file.read_bytes()) == (65536, before)
    assert not texts(asked).keys() & {"unknown_flags", "uncounted_flags"}
    here.apply("m", shlex.join(flags))
    edited = here.ask_plan("m")
    assert [asked[key] for key in FIGURES] == [edited[key] for key in FIGURES]
    text = " ".join(here.run("m").stdout.split())
    low, high = edited["kv_tokens_range"]
    for part in (f"{low:,} to {high:,}", f"max context {edited['max_context']:,}", f"{edited['full_requests']:g} at a"):
        assert part in text


def test_a_flag_that_is_not_understood_or_not_counted_is_named(host):
    here = host()
    here.entry("m", "--max-model-len 4096 --of-a-fork")
    found = texts(
        here.ask_plan("m", "--", "--max-modle-len", "9", "--block-size", "16", "--seed", "1", "--worker-cls=x")
    )
    assert (
        found["unknown_flags"] == "Not understood, and so not counted: --max-modle-len (did you mean --max-model-len?)."
    )
    assert "--worker-cls" in found["uncounted_flags"]
    assert "--seed" not in found["uncounted_flags"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["m", "--", "--max-model-len", "long"], "--max-model-len is 'long', not a whole number"),
        (["m", "--", "65536"], "'65536' belongs to no flag"),
        (["m", "--", "--max-model-len"], "--max-model-len needs a value"),
        (["m", "--", "--enforce-eager", "A=1"], "the variable A must come before the flags"),
        (["m", "--max-model-len", "65536"], "go after `--`"),
        (["--", "--max-model-len", "65536"], "name the model before it"),
        (["--", "vllm serve 'open"], "cannot be split"),
        (["--", "vllm", "serve", "m", "-tp", "0"], "--tensor-parallel-size is '0'"),
        (["--", "A=1"], "no command follows"),
        (["script", "--", "--max-model-len", "9"], "does not show its engine's flags"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused_with_its_cause(host, words, cause):
    here = host()
    here.models["script"] = {"cmd": "./start-vllm.sh ${PORT}"}
    here.entry("m", "")
    result = here.run(*words)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_a_value_that_is_not_understood_and_a_tp_that_does_not_divide_are_named(host):
    here = host(3)
    here.entry("m", "--max-model-len 4096")
    found = texts(here.ask_plan("m", "--", "--kv-cache-dtype", "fp9", "--dtype=half", "-tp", "3"))
    assert found["doubtful_flag"] == "--kv-cache-dtype fp9 is not understood, so the figures are a guess."
    assert "do not divide among 3 ranks" in found["uneven_tp"]
    assert "uneven_tp" not in texts(here.ask_plan("m", "--", "-tp", "2"))


def test_an_options_text_can_be_asked_about_with_its_variables(host):
    here = host(2)
    here.host.hold(0, 3000)
    here.entry("m", "--max-model-len 8192")
    option = next(each for each in here.ask_plan("m")["options"] if each["env"])
    asked = here.ask_plan("m", "--", "OF_NO_EFFECT=1", *shlex.split(option["change"]))
    assert (asked["kv_tokens"], [gpu["index"] for gpu in asked["gpus"]]) == (option["kv_tokens"], [1])
    assert texts(asked)["uncounted_variables"] == "No figure here changes with OF_NO_EFFECT."


def test_a_command_is_planned_without_any_config_and_as_its_entry_would_be(host):
    here = host(2)
    here.host.hold(1, 3000)
    here.entry("m", "--max-model-len 8192", env=["CUDA_VISIBLE_DEVICES=1"])
    entry, command = here.ask_plan("m"), here.models["m"]["cmd"]
    assert here.ask_plan("--", "m")["model"] == "m"
    assert here.ask_plan("--", *command.split())["model"] == "m (new)"
    here.config_file.unlink()
    for words in (["CUDA_VISIBLE_DEVICES=1", *command.split()], [f"env CUDA_VISIBLE_DEVICES=1 {command}"]):
        asked = here.ask_plan("--", *words)
        assert [asked[key] for key in FIGURES] == [entry[key] for key in FIGURES]
    assert entry["verdict"] == "corrected"


def test_each_option_gives_what_it_says_and_the_best_comes_first(host):
    here = host(2)
    holder = here.host.hold(0, 3000, name="trainer")
    here.entry("m", "--gpu-memory-utilization 0.88 --max-model-len 70000 --max-num-batched-tokens 16384")
    written, plan = dict(here.models["m"]), here.ask_plan("m")
    assert plan["verdict"] == "will_not_fit"
    assert set(changes(plan)) == {
        *("--tensor-parallel-size 2", "--kv-cache-dtype fp8", "--max-num-batched-tokens 2048", "--enforce-eager"),
        *("--max-num-seqs 16", "CUDA_VISIBLE_DEVICES=1", f"free GPU0 of trainer (pid {holder.pid})"),
    }
    merits = [(option["max_context"], option["kv_tokens"] or 0) for option in plan["options"]]
    assert merits == sorted(merits, reverse=True)
    assert merits[-1][0] > plan["max_context"]
    for option in sorted(plan["options"], key=lambda option: option["change"].startswith("free")):
        here.models["m"] = written | {"env": []}
        if option["change"].startswith("free"):
            holder.end()
        here.apply("m", "" if option["change"].startswith("free") else option["change"])
        edited = here.ask_plan("m")
        assert (edited["max_context"], edited["kv_tokens"]) == (option["max_context"], option["kv_tokens"]), option


def test_unused_memory_brings_a_higher_value_that_starts_and_a_full_card_brings_no_option(host):
    here = host()
    here.entry("m", "--gpu-memory-utilization 0.5", weights_mib=4000, context=8192)
    (option,) = here.ask_plan("m")["options"]
    assert "nothing to gain" not in here.run("m").stdout
    here.apply("m", option["change"])
    assert here.ask_plan("m")["options"] == []
    assert here.ask("m")["kv_tokens"] == pytest.approx(option["kv_tokens"], rel=0.03)


def test_a_higher_value_is_offered_even_where_none_holds_the_whole_context(host):
    here = host()
    here.entry("m", "--gpu-memory-utilization 0.75")
    raised = next(option for option in here.ask_plan("m")["options"] if "utilization" in option["change"])
    assert (raised["fits"], raised["max_context"] > 50_000) == (False, True)


def test_options_leave_a_companion_its_room(host):
    here = host(2)
    here.entry("m", "--gpu-memory-utilization 0.3", weights_mib=4000, context=8192)
    for name, gpu in (("beside", 0), ("across", 1)):
        here.entry(
            name, "--gpu-memory-utilization 0.4", weights_mib=7000, context=8192, env=[f"CUDA_VISIBLE_DEVICES={gpu}"]
        )
    alone = here.ask_plan("m")["options"][0]
    here.config["groups"] = {"all": {"swap": False, "members": ["m", "beside", "across"]}}
    here.write_config()
    (option,) = here.ask_plan("m")["options"]
    assert option["kv_tokens"] < 0.7 * alone["kv_tokens"]
    here.apply("m", option["change"])
    assert here.ask("m")
    assert here.ask("beside")


def test_unequal_cards_bring_the_best_partition_of_the_layers(host):
    here = host([RTX_3090, card(12)])
    here.entry("m", "-pp 2 --max-model-len 131072", env=["CUDA_DEVICE_ORDER=PCI_BUS_ID"])
    best = next(option for option in here.ask_plan("m")["options"] if "PARTITION" in option["change"])
    first, second = map(int, best["env"]["VLLM_PP_LAYER_PARTITION"].split(","))
    assert (best["change"], first + second) == (f"VLLM_PP_LAYER_PARTITION={first},{second}", 32)
    contexts = []
    for layers in (first - 1, first, first + 1):
        here.apply("m", f"VLLM_PP_LAYER_PARTITION={layers},{32 - layers}")
        plan = here.ask_plan("m")
        contexts.append((plan["max_context"], plan["kv_tokens"]))
    assert max(contexts) == contexts[1] == (best["max_context"], best["kv_tokens"])


def test_a_partition_that_vllm_refuses_is_named(host):
    here = host(2)
    here.entry("m", "-pp 2 --max-model-len 4096")
    wrong, right = (texts(here.ask_plan("m", "--", f"VLLM_PP_LAYER_PARTITION=22,{last}")) for last in (11, 10))
    assert ("2 numbers that sum to 32" in wrong["bad_partition"], "bad_partition" in right) == (True, False)


def test_the_holder_of_its_preloaded_weights_is_not_one_to_free(host):
    here = host(vllm_version="0.33.0")
    here.host.hold(0, 8300, name="python3")
    here.entry("m", "--max-model-len 262144", weights_mib=8000)
    plan = here.ask_plan("m", "--", "--load-format", "ipc_cache")
    assert ("preloaded" in texts(plan), "uncounted_flags" in texts(plan)) == (True, False)
    assert not any(change.startswith("free") for change in changes(plan))


def test_no_tp_is_offered_that_the_heads_do_not_allow(host):
    here = host(4)
    here.entry("m", "", num_attention_heads=18, num_key_value_heads=6, head_dim=128)
    assert [change for change in changes(here.ask_plan("m")) if "parallel" in change] == ["--tensor-parallel-size 2"]


def in_a_container(here):
    """Makes `docker` a stand-in that knows the image, and names the files of a model `m` in the settings."""
    config = {"Entrypoint": ["vllm", "serve"], "Cmd": None, "Env": []}
    container_client.install(here.folder / "bin", {IMAGE: {"Id": "sha256:1", "Config": config}}, runtime="runc")
    here.env["PATH"] = f"{here.folder / 'bin'}:{os.environ['PATH']}"
    here.settings["models"] = {"m": {"model_path": str(here.entry("m", ""))}}
    here.write_settings()


def test_a_containers_flags_and_cards_are_changed_in_its_own_words(host):
    here = host(2)
    in_a_container(here)
    here.host.hold(0, 3000)
    here.models["m"]["cmd"] = f"docker run --rm --gpus device=0 -p ${{PORT}}:8000 {IMAGE} /m --max-model-len 4096"
    here.write_config()
    plan = here.ask_plan("m", "--no-probe", "--", "--max-model-len", "45000")
    assert plan["original_argv"][-4:] == [IMAGE, "/m", "--max-model-len", "45000"]
    assert {"--gpus '\"device=1\"'", "--kv-cache-dtype fp8"} <= set(changes(plan))


def test_a_compose_service_is_planned_as_if_its_file_had_the_flags(host):
    compose = shutil.which("docker-compose") or pytest.skip("needs docker-compose")
    here = host()
    in_a_container(here)
    here.settings["models"]["m"]["gpus"] = [0]
    here.write_settings()
    here.env["DOCKER_HOST"] = f"unix://{here.folder}/no.sock"
    file = here.folder / "compose.yaml"
    file.write_text(f"services:\n  llm:\n    image: {IMAGE}\n    gpus: all\n    command: /m --max-model-len 4096\n")
    here.models["m"]["cmd"] = f"{compose} -f {file} up llm"
    here.write_config()
    plain, asked = (here.ask_plan("m", "--no-probe", *more) for more in ([], ["--", "--kv-cache-dtype", "fp8"]))
    assert asked["kv_tokens"] == pytest.approx(2 * plain["kv_tokens"], rel=0.01)
    assert asked["original_argv"] == plain["original_argv"]
    assert "Compose service ended in --kv-cache-dtype fp8" in texts(asked)["flags_elsewhere"]


def test_what_was_learned_still_counts_under_another_length_or_cache_type(host):
    here = host()
    here.entry("m", "--max-model-len 8192", env=["SIM_ACTIVATION_MIB=2500"])
    first = here.ask_plan("m")
    here.start(swap=False)
    tokens = here.ask("m")["kv_tokens"]
    here.seen("m", "kv_tokens")
    assert first["kv_tokens"] > 1.2 * tokens
    assert "--kv-cache-dtype fp8" in changes(here.plan("m"))  # over HTTP
    here.unload()
    here.seen("m", "ended")
    learned = here.ask_plan("m")
    longer = here.ask_plan("m", "--", "--max-model-len", "32768", "--kv-cache-dtype", "fp8")
    assert longer["kv_tokens"] == pytest.approx(2 * tokens, rel=0.01)
    assert longer["kv_tokens_range"][0] > 0.8 * 2 * tokens
    longest = here.ask_plan("m", "--", "--max-model-len", str(learned["max_context"]))
    assert (longest["non_kv"], "context_doubtful" in texts(longest)) == (learned["non_kv"], False)
    assert here.ask_plan("m", "--", "--enable-lora")["non_kv"]["source"] == "estimated"
    assert here.ask_plan("m") == learned


def test_llama_cpp_takes_flags_in_any_spelling_and_has_options_of_its_own(host):
    here = host(2)
    command = f"{here.host.llama_server} -m {here.host.gguf('g', 15_000)} --ctx-size 4096 --jinja"
    here.models["g"] = {"cmd": f"{command} --port ${{PORT}}", "env": ["CUDA_VISIBLE_DEVICES=0"]}
    here.write_config()
    assert here.ask_plan("g")["options"] == []
    asked = here.ask_plan("g", "--", "-c", "100000", "--temp", "0.6", "--ctx-sise", "9", "-ngl", "-1")
    assert (asked["argv"][3:6], asked["context"] >= 100_000) == (["-c", "100000", "--jinja"], True)
    assert texts(asked)["unknown_flags"].endswith(": --ctx-sise (did you mean --ctx-size?).")
    enough = {option["change"] for option in asked["options"] if option["fits"]}
    assert enough == {"CUDA_VISIBLE_DEVICES=0,1", "--cache-type-k q8_0 --cache-type-v q8_0"}
    new = here.ask_plan("--", "CUDA_VISIBLE_DEVICES=0", *command.split(), "-c", "100000")
    assert [new[key] for key in FIGURES] == [asked[key] for key in FIGURES]


@pytest.mark.parametrize(("flags", "said"), [("-c 32k", "reads `-c 32k` as 32"), ("--port=1", "`--port=VALUE`")])
def test_a_spelling_that_llama_cpp_does_not_share_with_other_engines_is_named(host, flags, said):
    here = host()
    command = f"{here.host.llama_server} -m {here.host.gguf('g', 1000)} {flags}"
    assert said in texts(here.ask_plan("--", command))["doubtful_flag"]


def test_a_length_beyond_the_models_own_is_named(host):
    here = host()
    here.entry("m", "", context=8192)
    assert "beyond_own_length" not in texts(here.ask_plan("m", "--", "--max-model-len", "8192"))
    beyond = here.ask_plan("m", "--", "--max-model-len", "9000")
    assert ("than the 8,192" in texts(beyond)["beyond_own_length"], beyond["max_context"]) == (True, 8192)


def test_more_ranks_than_cards_is_the_only_thing_said(host):
    here = host(2)
    here.host.hold(0, 3000)
    here.entry("m", "--max-model-len 8192")
    plan = here.ask_plan("m", "--", "-tp", "4")
    assert (plan["verdict"], plan["options"], plan["max_context"]) == ("passthrough", [], None)
    assert plan["reasons"] == ["Passed through unchanged: it has 4 ranks, and 2 of this host's GPUs are open to it."]


def test_sglang_is_told_when_its_cache_is_too_small_and_the_least_value_that_helps(host, tmp_path):
    here = host()
    folder = here.entry("m", "")
    python = recording_engine.install(tmp_path / "sglang") / "bin/python"
    here.models["m"]["cmd"] = f"{python} -m sglang.launch_server --model-path {folder} --context-length 32768"
    here.write_config()
    assert "may_not_fit" in texts(here.ask_plan("m", "--", "--mem-fraction-static", "0.63"))
    short = here.ask_plan("m", "--", "--mem-fraction-static", "0.7")
    assert f"about {short['kv_tokens']:,} tokens" in texts(short)["context_shortened"]
    flag, value = next(each["flags"] for each in short["options"] if each["fits"] and each["flags"])
    enough, less = (here.ask_plan("m", "--", flag, f"{float(value) - step:.2f}") for step in (0, 0.01))
    assert (flag, less["kv_tokens_range"][0] < 32768 <= enough["kv_tokens_range"][0]) == ("--mem-fraction-static", True)


def test_a_script_takes_flags_once_the_guard_has_reported_its_engine(host):
    here = host()
    here.host.hold(0, 1000)
    here.entry("m", "--max-model-len 8192 --gpu-memory-utilization 0.85", env=["SIM_ACTIVATION_MIB=2000"])
    script = here.folder / "start-vllm.sh"
    script.write_text(f"#!/bin/sh\nexec {here.models['m']['cmd']}\n")
    script.chmod(0o755)
    here.models["m"]["cmd"] = str(script)
    here.start(swap=False)
    for _ in ("reported", "planned"):
        tokens = here.ask("m")["kv_tokens"]
        here.seen("m", "kv_tokens")
        here.unload()
        here.seen("m", "ended")
    asked = here.ask_plan("m", "--", "--kv-cache-dtype", "fp8")
    assert asked["kv_tokens"] == pytest.approx(2 * tokens, rel=0.02)
    assert "in its script ended in --kv-cache-dtype fp8" in texts(asked)["flags_elsewhere"]
    assert here.ask_plan("m", "--", "--gpu-memory-utilization", "0.8")["utilization"]["planned"] == 0.8


def test_where_companions_do_not_fit_only_options_that_make_room_for_them_are_listed(host):
    here = host()
    here.entry("m", "--max-model-len 120000 --gpu-memory-utilization 0.85", weights_mib=4000)
    here.entry("beside", "--max-model-len 8192", weights_mib=7000)
    assert any("utilization" in change for change in changes(here.ask_plan("m")))
    here.config["groups"] = {"all": {"swap": False, "members": ["m", "beside"]}}
    here.write_config()
    crowded = here.ask_plan("m")
    assert changes(crowded) == ["--kv-cache-dtype fp8"]
    assert "lets them run together" in texts(crowded)["options_share"]


def test_only_a_model_that_has_encoders_is_offered_to_leave_them_out(host):
    here = host()
    here.entry("m", "--max-model-len 120000", vision_config={"depth": 27})
    assert "--language-model-only" in changes(here.ask_plan("m"))
    # Any new flag sets aside what was learned, so one that does nothing could seem to help.
    text_only = inputs(cards(1))
    assert ["--language-model-only"] not in text_only.engine.savings(text_only.launch, text_only.gpus)
