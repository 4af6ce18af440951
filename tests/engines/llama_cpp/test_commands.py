"""From a command to its files and its size. The formulas' values are the real server's, so they hold without it too."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.core.launches import Changes
from sidecar.core.readings import Snapshot
from sidecar.core.settings import ModelSettings
from sidecar.core.units import MIB
from sidecar.engines.llama_cpp.flags import SPELLINGS
from sidecar.launch.container import client
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.plan import make_plan
from sidecar.sim.gguf import write_gguf
from tests.support import container_client
from tests.support.ggufs import MODELS, keys_and_tensors, sized, small_gguf, unhindered
from tests.support.planning import gpu
from tests.support.recording_engine import cards, command, resolved, rewritten


def cache_mib(demand):
    return round(sum(card.cache for card in unhindered(demand).cards.values()) / MIB, 2)


def weights(demand):
    return sum(card.weights for card in unhindered(demand).cards.values())


@pytest.fixture
def model(tmp_path):
    return small_gguf(tmp_path / "models/m.gguf")


@pytest.mark.parametrize(
    ("architecture", "flags", "mib"),
    [
        ("llama", "", 64),
        ("llama", "--ctx_size 8192", 16),
        ("llama", "-c 1024 -c 0", 64),
        ("llama", "-c 10000 -np 3", 21),
        ("llama", "-c 8192 -ctk q8_0 -ctv q4_0", 6.5),
        ("llama", "-c 8192 -ngl 3", 8),
        ("llama", "-c 8192 --no-kv-offload", 0),
        ("qwen3moe", "-c 8192 -cmoe", 16),
        ("gemma3", "-c 32768", 54.5),
        ("gemma3", "-c 32768 -np 1", 39.5),
        ("gemma3", "-c 32768 -np 2 -ub 1024", 52),
        ("gemma3", "-c 32768 --swa-full", 192),
        ("qwen35", "-c 8192", 20.42),
        ("qwen35", "-c 8192 -np 1", 11.11),
        ("mamba2", "-np 2", 2.07),
        ("deepseek2", "-c 8192", 36),
        ("deepseek2", "-c 8192 -ctk q8_0", 19.12),
        ("bert", "--embedding", 0),
    ],
)
def test_the_cache(tmp_path, architecture, flags, mib):
    assert cache_mib(sized(f"-m {small_gguf(tmp_path / 'm.gguf', architecture)} {flags}")) == mib


def test_layers_that_differ(tmp_path):
    """A layer with 2 heads of 64 takes 512 bytes a token, so 4 MiB at this length."""

    def mib(architecture, flags="", **keys):
        return cache_mib(sized(f"-m {small_gguf(tmp_path / 'm', architecture, **keys)} -c 8192 -np 1 {flags}"))

    window = {"like": "llama", "attention__sliding_window": 512}
    assert mib("phi3", **window) == 16
    assert mib("gpt-oss", **window) == 2 * 4 + 2 * 0.5
    pattern = {"attention__sliding_window_pattern": [True, False, True, False], "attention__shared_kv_layers": 2}
    assert mib("gemma4", **window, **pattern, attention__key_length_swa=32, attention__value_length_swa=32) == 4.25
    assert mib("granitehybrid", like="mamba2", attention__head_count_kv=[0, 0, 0, 4]) == 4 + 0.78
    assert mib("llama", nextn_predict_layers=1) == 12
    assert mib("qwen35", "--spec-type draft-mtp --spec-draft-n-max 1") == 8 + 6.21


def test_flags_beat_variables_which_beat_the_config_file(tmp_path, model):
    (tmp_path / ".config/llama.cpp").mkdir(parents=True)
    text = "\ufeff[*]\r\nctx-size = 2048 ; short\r\nctk=q8_0\r\nctv = q8_0\r\n[other]\r\nc = 256\r\n"
    (tmp_path / ".config/llama.cpp/config.ini").write_text(text)
    home, variable = {"HOME": tmp_path}, {"LLAMA_ARG_CTX_SIZE": "4096"}
    sizes = [("", home), ("", home | variable), ("-c 8192", home | variable), ("", {"LLAMA_ARG_NO_KV_OFFLOAD": "1"})]
    assert [cache_mib(sized(f"-m {model} {flags}", env=env)) for flags, env in sizes] == [2.12, 4.25, 8.5, 0]


def test_shards_add_up_and_a_missing_one_is_named(tmp_path, model):
    keys, tensors = keys_and_tensors("llama")
    names, paths = list(tensors), [tmp_path / f"m-0000{at}-of-00003.gguf" for at in (1, 2, 3)]
    for at, path in enumerate(paths):
        write_gguf(path, (keys if at == 0 else {}) | {"split.count": 3}, {name: tensors[name] for name in names[at::3]})
    assert unhindered(sized(f"-m {paths[0]}")) == unhindered(sized(f"-m {model}"))
    assert "not named as the first" in sized(f"-m {paths[1]}").unknown
    paths[2].unlink()
    assert f"{paths[2]} cannot be read" in sized(f"-m {paths[0]}").unknown


@pytest.mark.parametrize(
    ("variable", "inside"),
    [("LLAMA_CACHE", ""), ("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("HOME", ".cache/huggingface/hub")],
)
def test_a_downloaded_model_and_its_projector(tmp_path, variable, inside):
    repository = tmp_path / inside / "models--u--r"
    for layers, name in enumerate(("r-BF16", "r-IQ4_XS", "r-Q4_K_M", "UD-Q4_K_XL/r-UD-Q4_K_XL"), 1):
        small_gguf(repository / f"snapshots/abc/{name}.gguf", block_count=layers)
    (repository / "snapshots/abc/mmproj-F16.gguf").write_bytes(bytes(5000))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")

    def downloaded(words):
        return sized(f"-hf {words} -c 2048", env={variable: tmp_path})

    chosen = ("u/r", "u/r:iq4_xs", "u/r:Q4_K_XL", "u/r -hff r-BF16.gguf")
    assert [cache_mib(downloaded(words)) for words in chosen] == [3, 2, 4, 1]
    assert weights(downloaded("u/r")) - weights(downloaded("u/r --no-mmproj")) == 5000
    assert all("has not been downloaded" in downloaded(words).unknown for words in ("u/r:F16", "u/r:Q4_K", "u/other"))


def test_a_projector_goes_to_the_first_card_and_a_draft_is_a_second_model(tmp_path, model):
    (tmp_path / "p.gguf").write_bytes(bytes(5000))
    plain, seeing = (unhindered(sized(f"-m {model} {more}", 2, cwd=tmp_path)) for more in ("", "--mmproj p.gguf"))
    assert [seeing.cards[gpu].weights - plain.cards[gpu].weights for gpu in (0, 1)] == [5000, 0]
    drafts = ("", "-ctk q8_0 -ctv q8_0", "-ngld 0", "-devd none")
    assert [cache_mib(sized(f"-m {model} -c 8192 -md {model} {more}")) for more in drafts] == [32, 24.5, 16, 16]


def test_what_cannot_be_sized_leaves_the_rest_as_a_lower_bound(tmp_path, model):
    odd = sized(f"-m {small_gguf(tmp_path / 'odd.gguf', 'rwkv7', like='llama')}")
    assert ("rwkv7" in odd.unknown, unhindered(odd).total) == (True, weights(sized(f"-m {model}")))
    no_draft = sized(f"-m {model} -md /none.gguf")
    assert ("/none.gguf" in no_draft.unknown, cache_mib(no_draft)) == (True, 64)
    assert not odd.can_be_held and not no_draft.can_be_held


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-c many", "--ctx-size cannot be 'many'"),
        ("-c 99999999999", "--ctx-size cannot be"),
        ("-ctk q3_k", "--cache-type-k cannot be 'q3_k'"),
        ("-ts a,b", "--tensor-split cannot be"),
        ("-ts nan,1", "--tensor-split cannot be"),
        ("-sm none -mg 2", "--main-gpu cannot be '2'"),
        ("-dev Vulkan0", "other devices"),
        ("-ot (=CPU", "--override-tensor"),
        ("--rpc box:50052", "other hosts"),
    ],
)
def test_flags_that_cannot_be_followed_are_named(model, flags, said):
    demand = sized(f"-m {model} {flags}", 2)
    assert (said in demand.unknown, unhindered(demand).total) == (True, 0)


@pytest.mark.parametrize(
    ("flags", "picks_context", "spills", "can_be_held"),
    [
        ("", True, True, True),
        ("-ngl all", True, False, True),
        ("-ngl auto -c 0", False, True, False),
        ("-ncmoe 2", True, False, True),
        ("-ts 1,1", True, False, True),
        ("-fitt 512", True, True, False),
        ("--fit off", False, False, False),
        ("-sm tensor", False, False, False),
    ],
)
def test_what_fit_may_change(model, flags, picks_context, spills, can_be_held):
    demand = sized(f"-m {model} {flags}", 2)
    assert (demand.picks_context, demand.spills, demand.can_be_held) == (picks_context, spills, can_be_held)


def test_devices_are_counted_as_cuda_shows_them(model):
    assert list(sized(f"-m {model} -dev CUDA1", 4, {"CUDA_VISIBLE_DEVICES": "3,2"}).margins) == [2]
    assert sized(f"-m {model} -dev CUDA2,CUDA0,CUDA1 -fitt 2G/300", 3).margins == {
        2: 2 * MIB,
        0: 300 * MIB,
        1: 1024 * MIB,
    }
    mixed = cards("RTX 3060", "RTX 4090")
    assert [sized(f"-m {model} {flags}", mixed).unknown is None for flags in ("", "-ts 1,2", "-sm none")] == [
        True,
        False,
        False,
    ]
    assert sized(f"-m {model} -ts 1,2", mixed, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).unknown is None


def test_a_shell_string_is_sized_unless_it_has_variables(model):
    def launch(line, **settings):
        return resolved(command(["sh", "-c", line]), 1, **settings)

    assert cache_mib(launch(f"exec llama-server -m {model} -c 8192").demand) == 16
    assert not launch(f"llama-server -m {model}").takes_env
    assert weights(launch(f"llama-server -m {model} $MORE").demand) == 0
    named = launch("./start.sh", engine="llama.cpp", model_path=str(model)).demand
    assert (weights(named), cache_mib(named)) == (weights(sized(f"-m {model}")), 0)
    assert "flags cannot be seen" in named.unknown


def test_a_container_is_sized_through_its_mounts_and_takes_the_variable(tmp_path, model, monkeypatch):
    monkeypatch.setattr(client, "_in_container", lambda: False)
    config = {"Entrypoint": ["/app/llama-server"], "Cmd": None, "Env": ["LLAMA_ARG_CTX_SIZE=2048"]}
    container_client.install(tmp_path / "bin", {"llama.cpp:server-cuda": {"Id": "sha256:1", "Config": config}})

    def run(options, arguments="-m /models/m.gguf"):
        line = f"docker run --gpus device=1 {options} llama.cpp:server-cuda {arguments}"
        return command(line, path=[tmp_path / "bin"], LLAMA_ARG_CTX_SIZE=256, DOCKER_HOST=f"unix://{tmp_path}/none")

    mount = f"-v {model.parent}:/models"
    demand = resolved(run(mount)).demand
    assert (list(demand.margins), cache_mib(demand)) == ([1], 4)
    assert cache_mib(resolved(run(f"{mount} -w /models -e LLAMA_ARG_CTX_SIZE=8192", "-m m.gguf")).demand) == 16
    assert "in no folder of this host" in resolved(run("-v named:/models")).demand.unknown
    new = rewritten(run(mount), Changes(env={"LLAMA_ARG_FIT_TARGET": "3000"}))
    assert new.argv[-5:-2] == ["-e", "LLAMA_ARG_FIT_TARGET=3000", "llama.cpp:server-cuda"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [str(small_gguf(folder / name, name)) for name in MODELS]


VALUES = [
    "0",
    "1",
    "2",
    "-1",
    "3,1",
    "0,0",
    "300",
    "70000",
    "2147483647",
    "off",
    "none",
    "row",
    "all",
    "q8_0",
    "CUDA1",
    "exps=CPU",
    ".=CUDA1",
    "draft-mtp",
    "é",
    "\x00",
]
OPTIONS = st.tuples(st.sampled_from([flag for flag in SPELLINGS if flag[0] == "-"]), st.sampled_from(VALUES))


@settings(max_examples=500)
@given(
    st.integers(0, len(MODELS) - 1),
    st.lists(OPTIONS, max_size=4),
    st.lists(st.integers(0, 24_123), min_size=1, max_size=3),
)
def test_any_flags_give_a_plan_that_adds_up(models, model, options, held_mib):
    gpus = [gpu(index, size * MIB) for index, size in enumerate(held_mib)]
    words = ["llama-server", "-m", models[model], *(word for option in options for word in option)]
    launch, own = resolved(command(words, HOME="/none"), gpus), ModelSettings(reserve={0: 22_500 * MIB})
    plan = make_plan(PlanInputs(model="m", launch=launch, snapshot=Snapshot(gpus=gpus), settings=own))
    assert plan.reasons and all(0 < need.bytes < 2**63 for need in plan.needs)
    assert all(card.free - card.overhead.bytes - card.budget == card.room for card in plan.gpus if card.parts)
    assert plan.verdict != "will_not_fit" or min(card.room for card in plan.gpus) < 0
