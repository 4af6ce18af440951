import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.core.units import GIB
from sidecar.engines.registry import engine_for

steady = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def read(line, engine="vllm", **files):
    words = line.split() if isinstance(line, str) else line
    return engine_for(engine).read_arguments(words, lambda path: files.get(path.removesuffix(".yaml")))


@pytest.mark.parametrize(
    "spelling",
    [
        "--gpu-memory-utilization 0.85",
        "--gpu-memory-utilization=.85",
        "--gpu_memory_utilization 0.85",
        "--gpu-mem 0.85",
        "--gpu_mem=85e-2",
        "--device-memory-utilization 0.85",
        "--gpu-memory-utilization 0.5 --gpu-mem 0.85",
    ],
)
def test_every_spelling_of_the_value(spelling):
    args = read(f"m {spelling}")
    assert (args.utilization, args.problem, args.memory_flags) == (0.85, None, {"model": "m"})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m", {"tp": None, "utilization": None, "port": None, "model": "m"}),
        ("m -tp=4 -pp 2 -dp 2", {"tp": 4, "pp": 2, "dp": 2, "ranks": 16, "multi_host": False}),
        ("m --tensor-parallel 4 --port=9 --host ::", {"tp": 4, "port": 9, "host": "::"}),
        ("m -dp 4 -dpl 2", {"dp": 2, "multi_host": True}),
        ("m -dp 2 -dpl 2", {"dp": 2, "multi_host": False}),
        ("m -dp 2 --data-parallel-rank 1", {"dp": 1, "multi_host": True}),
        ("m -tp 16 --nnodes 2", {"multi_host": True}),
        ("m --distributed-executor-backend ray", {"executor": "ray", "multi_host": True}),
        ("m -dp 2 -dpb ray", {"executor": "ray", "multi_host": True}),
        ("m --device-ids 2,3", {"device_ids": [2, 3]}),
        ("m --device-ids 2 3", {"device_ids": [2, 3]}),
        ("m --max-model-len 32K", {"max_model_len": 32768}),
        ("m --max-model-len 25.6k", {"max_model_len": 25600}),
        ("m --max-model-len -1", {"max_model_len": None, "auto_length": True}),
        ("m --max-model-len auto --max-model-len 8", {"max_model_len": 8, "auto_length": False}),
        ("m --kv-cache-memory 20G", {"kv_cache_bytes": 20 * GIB, "fixed_sizing": True}),
        ("m --no-enable-extensible-kv-cache", {"fixed_sizing": True}),
        ("m --enforce-eager --no-enforce-eager --enable-sleep", {"eager": False, "sleep_mode": True}),
        ("m --cpu-offload-gb 1.5", {"offloaded_bytes": 3 * GIB // 2}),
        ("m --kv-transfer-config.kv_role kv_both", {"kv_connector": True}),
        ('m -sc {"num_speculative_tokens":3}', {"speculative_tokens": 3}),
        ('m -sc.num_speculative_tokens=2 -sc {"num_speculative_tokens":3}', {"speculative_tokens": 2}),
        ("--model other", {"model": "other"}),
        ("m --model other", {"model": "m"}),
        ("--port 1 --enforce-eager m", {"model": "m"}),
        ("--model m --some-new-list a b", {"model": "m"}),
        ("-tp 2 -- m --gpu-memory-utilization 0.5", {"model": "m", "utilization": None}),
    ],
)
def test_vllm_flags(line, expected):
    args = read(line)
    assert {name: getattr(args, name) for name in expected} == expected
    assert args.problem is None


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--gpu-memory-utilization {value}" for value in ("nan", "inf", "0", "1.01", "-0.5", "90%", "high", "")),
        "--tensor-parallel-size 0",
        "--tensor-parallel-size 99999999999",
        "--max-model-len long",
        "--max-model-len infk",
        "--device-ids a",
        "--port 70000",
        "--config",
    ],
)
def test_an_invalid_value_is_a_problem_that_names_its_flag(flags):
    args = read(f"m {flags}")
    assert flags.split()[0] in args.problem
    assert args.utilization is None


CONFIG = b"""
model: from-file
tensor_parallel_size: 4
gpu-memory-utilization: 0.8
enforce-eager: true
enable-sleep-mode: false
served-model-name: [a, b]
speculative-config: {method: mtp, num_speculative_tokens: 2}
"""


def test_a_config_file_is_read_and_the_command_line_wins_wherever_it_stands():
    args = read("-tp 2 --config f.yaml", f=CONFIG)
    assert (args.model, args.tp, args.utilization, args.speculative_tokens) == ("from-file", 2, 0.8, 2)
    assert (args.eager, args.sleep_mode) == (True, False)
    assert read("m --config f.yaml", f=CONFIG).model == "m"


def test_a_config_file_behind_an_equals_sign_is_not_loaded():
    args = read("m --config=f.yaml", f=CONFIG)
    assert (args.tp, args.utilization, args.problem) == (None, None, None)


def doubling(form):
    return b"a0: &a0 {x: y}\n" + b"".join(b"a%d: &a%d " % (n + 1, n + 1) + form % (n, n) + b"\n" for n in range(40))


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b"- a",
        b"api-key: [hunter2hunter2",
        b"\xff\xfe\x00",
        b"a: !!timestamp x",
        b"a: &a [*a]",
        b"#" * 100_000,
        doubling(b"[*a%d, *a%d]"),
        doubling(b"{<<: [*a%d, *a%d]}"),
    ],
    ids=range(10),
)
def test_a_config_file_that_cannot_be_used_is_a_problem(content):
    problem = read("m --config f.yaml", f=content).problem
    assert "f.yaml" in problem
    assert "hunter2" not in problem


def test_memory_flags_do_not_depend_on_spelling_or_on_flags_that_take_no_memory():
    one = read('m -tp 2 --max-model-len 32K -O3 -cc {"b":1,"a":{"c":2}} --port 1 --served-model-name x y')
    other = read(
        "--model=m --optimization-level 3 --max_model_len=32768 --tensor-parallel-size=2 --compilation-config.a.c 2"
        " -cc.b=1 --host h --tool-call-parser hermes --enable-log-requests --gpu-mem 0.5"
    )
    assert one.memory_flags == other.memory_flags
    assert one.memory_flags["tensor-parallel-size"] == "2"
    assert read("m --a-new-flag 1").memory_flags != read("m --a-new-flag 2").memory_flags


def test_memory_flags_hold_no_secret():
    args = read(
        "m --api-key hunter2a hunter2b --hf_token=hunter2c --model-loader-extra-config.secret_key hunter2d"
        ' --kv-transfer-config {"url":"redis://me:hunter2e@host","password":"hunter2f"}'
    )
    assert "hunter2" not in repr(args)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("m --gpu-mem 0.9 --port 1", "m --gpu-mem 0.811 --port 1"),
        ("m --gpu_memory_utilization=0.9 -tp 2", "m --gpu_memory_utilization=0.811 -tp 2"),
        ("--gpu-mem 0.5 --gpu-mem 0.9 m", "--gpu-mem 0.5 --gpu-mem 0.811 m"),
        ("m --served-model-name a b", "m --served-model-name a b --gpu-memory-utilization=0.811"),
        ("--config f.yaml", "--config f.yaml --gpu-memory-utilization=0.811"),
        ("-tp 2 -- m", "-tp 2 --gpu-memory-utilization=0.811 -- m"),
    ],
)
def test_writing_the_value(before, after):
    assert engine_for("vllm").with_value(before.split(), 0.811) == after.split()


WORDS = """m 0.9 0.5 -1 -- - --gpu-memory-utilization --gpu-mem --gpu_mem=0.7 --device-memory-utilization -tp 2 -O3
    --served-model-name --enforce-eager --config f.yaml --config=f.yaml -cc.a --model --max-model-len auto {"a":1}
    --mem-fraction-static --mem-frac=0.6 --tp --device-ids --base-gpu-id --speculative-config"""
words = st.lists(st.sampled_from(WORDS.split()) | st.text(st.sampled_from("-=._ a1k{é\udc80"), max_size=8), max_size=10)


@steady
@given(st.sampled_from(["vllm", "sglang"]), words, st.integers(1, 1000))
def test_a_rewritten_command_reads_back_as_planned_and_keeps_every_other_word(engine, before, thousandths):
    value = thousandths / 1000
    after = engine_for(engine).with_value(before, value)
    old, new = read(before, engine, f=CONFIG), read(after, engine, f=CONFIG)
    assert new.utilization == value
    if len(after) == len(before):
        assert sum(a != b for a, b in zip(before, after, strict=True)) <= 1
    else:
        assert any(after[:at] + after[at + 1 :] == before for at in range(len(after)))
    if old.problem is None:
        assert msgspec.structs.replace(old, utilization=value) == new
    assert msgspec.json.encode([old.memory_flags, old.problem])


def test_sglang_flags():
    args = read(
        "--model-path m --tp 2 --dp 2 --mem-fraction-static 0.8 --context-length 4096 --base-gpu-id 1 --port 30000",
        "sglang",
    )
    assert (args.model, args.ranks, args.utilization, args.max_model_len, args.port) == ("m", 4, 0.8, 4096, 30000)
    assert args.device_ids == [1, 2, 3, 4]
    assert read("--model m --tp-size 8 --dp-size 8 --enable-dp-attention", "sglang").ranks == 8
    assert engine_for("sglang").with_value(["--model", "m"], 0.7) == ["--model", "m", "--mem-fraction-static=0.7"]


def test_llama_cpp_is_read_but_never_changed():
    line = "-m a.gguf -ngl 99 --jinja --lora-scaled l.gguf 0.5 --port 81 --host 0.0.0.0 --api-key hunter2"
    args = read(line, "llama.cpp")
    assert (args.model, args.port, args.host, args.problem) == ("a.gguf", 81, "0.0.0.0", None)
    assert "hunter2" not in repr(args)
    assert engine_for("llama.cpp").with_value(line.split(), 0.5) == line.split()
