import random
import tracemalloc
from pathlib import Path

import msgspec
import pytest

from sidecar.core.units import GIB, MIB
from sidecar.engines.log_facts import LogFacts
from sidecar.engines.logs import LogReader

LOGS = {path.stem: path.read_bytes() for path in (Path(__file__).parents[1] / "data/launches").glob("*.log")}
OUTCOMES = {
    "clean": (None, 2_166_288),
    "edge": ("out_of_memory", 2_396_944),
    "foreign-fitted": ("out_of_memory", 1_958_736),
    "foreign-harmless": (None, 2_166_288),
    "foreign-refused": ("refused", None),
    "freed-midway": ("memory_freed", None),
    "graphs": (None, 2_157_136),
    "kv-too-small": ("kv_too_small", None),
    "kvbytes-refused": ("refused", None),
    "late-contexts": (None, 2_049_008),
    "sleep-orphan": (None, 2_166_288),
    "stray-plugin": (None, 2_168_528),
    "stray-plugin-refused": ("refused", None),
    "stray-plugin-released": (None, 2_379_984),
    "tp2": (None, 131_072),
}
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 500.00 MiB."
READY = "(APIServer pid=1) INFO:     Application startup complete."


def gib(size):
    return round(size * GIB)


def feed(*chunks, secrets=()):
    reader = LogReader(secrets)
    for chunk in chunks:
        reader.feed(chunk)
    return reader.facts


def read(*lines, **options):
    return feed("".join(f"{line}\n" for line in lines).encode(), **options)


def logged(text, level="INFO", who="EngineCore"):
    return f"\x1b[0;36m({who} pid=7)\x1b[0;0m {level} 05-08 16:18:24 [core.py:1] {text}"


def in_pieces(data, chance):
    cuts = sorted(chance.randrange(len(data) + 1) for _ in range(40))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize("name", OUTCOMES)
def test_recorded_logs_however_they_are_split(name):
    facts = feed(LOGS[name])
    assert (facts.cause, facts.kv_tokens) == OUTCOMES[name]
    assert (facts.version, facts.context) == ("0.20.2", 131072)
    assert ("ready" in facts.phases) == bool(facts.kv_tokens)
    assert (facts.detail is None) == (facts.cause is None)
    assert feed(*in_pieces(LOGS[name].replace(b"\n", b"\r\n"), random.Random(name))) == facts


def test_recorded_figures():
    clean, refused, small = feed(LOGS["clean"]), feed(LOGS["stray-plugin-refused"]), feed(LOGS["kv-too-small"])
    assert (clean.weights, clean.kv_bytes) == (gib(4.05), gib(66.11))
    assert clean.phases == {"context", "weights", "kv_cache", "ready"}
    assert (refused.start_memory[0].free, refused.start_memory[0].total) == (gib(77.44), gib(79.18))
    assert refused.utilization == 0.9815
    assert (small.kv_bytes, small.context_bytes) == (gib(0.42), gib(4))
    assert feed(LOGS["graphs"]).start_memory[0].free == gib(78.66)
    assert feed(LOGS["edge"]).failed_allocation == 224 * MIB


def test_sleep_and_waking():
    log = LOGS["sleep-orphan"]
    assert feed(log[: log.index(b"\n", log.index(b"Sleep mode freed")) + 1]).asleep
    assert not feed(log).asleep


def test_each_rank_has_its_start_memory_and_the_least_kv_counts():
    summary = "Free memory on device ({}/23.56 GiB) on startup. Desired GPU memory utilization is (0.8, 18.85 GiB)."
    facts = read(
        logged(summary.format(20.56), who="Worker_TP0"),
        logged(summary.format(23.16), who="VllmWorker rank=1"),
        logged("Available KV cache memory: -0.50 GiB"),
        logged("Available KV cache memory: 2.50 GiB"),
    )
    assert {index: memory.free for index, memory in facts.start_memory.items()} == {0: gib(20.56), 1: gib(23.16)}
    assert (facts.kv_bytes, facts.utilization, facts.cause) == (gib(-0.5), 0.8, None)


def test_a_vllm_that_sizes_itself_revises_its_figures():
    facts = read(
        "Available KV cache memory: 5.00 GiB",
        "Auto-fit max_model_len: reduced from 262144 to 100000 to fit",
        "GPU KV cache size: 100,000 tokens",
        "Memory after warmup: 9.00 GiB free, 1.2 GiB peak; 8000 KV cache blocks (6.00 GiB)",
        "Auto-fit max_model_len: using max_model_len=120000",
        "GPU KV cache size: 128,000 tokens, Maximum concurrency for 120,000 tokens per request: 1.07x",
    )
    assert (facts.kv_bytes, facts.kv_tokens, facts.context) == (gib(6), 128000, 120000)


def test_sglang():
    facts = read(
        "[2026-01-01 00:00:00 TP0] Load weight end. type=Llama, avail mem=8.10 GB, mem usage=15.02 GB.",
        "[2026-01-01 00:00:00 TP0] KV Cache is allocated. #tokens: 40960, K size: 2.50 GB, V size: 2.50 GB",
        "[2026-01-01 00:00:00 TP0] max_total_num_tokens=40960, max_running_requests=2048, context_len=8192",
        "[2026-01-01 00:00:00 TP0] The memory capacity is unbalanced. Some GPUs may be occupied.",
    )
    assert (facts.weights, facts.kv_bytes, facts.kv_tokens, facts.context) == (gib(15.02), gib(5), 40960, 8192)
    assert facts.cause is None


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("kv_too_small", "ValueError: No available memory for the cache blocks. Try increasing it."),
        ("kv_too_small", "ValueError: Cannot auto-fit max_model_len: not enough GPU memory"),
        ("kv_too_small", "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."),
        ("memory_freed", "AssertionError: Error in memory profiling. Initial free memory is below the current."),
        ("unbalanced", "RuntimeError: The memory capacity is unbalanced. Some GPUs may be occupied."),
        ("out_of_memory", "RuntimeError: CUDA error: out of memory"),
        ("out_of_memory", "Failed to load model - not enough GPU memory. Try lowering it."),
        (
            "out_of_memory",
            "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 9.00 MiB: cudaMalloc failed: out of memory",
        ),
        ("bad_flag", "vllm: error: unrecognized arguments: --tp 2"),
        ("bad_flag", "vllm serve: error: argument --dtype: invalid choice: 'x'"),
        ("bad_flag", "pydantic_core._pydantic_core.ValidationError: 1 validation error for CacheConfig"),
        ("bad_model", "OSError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/m/x'."),
        ("bad_model", "FileNotFoundError: [Errno 2] No such file or directory: '/m/config.json'"),
        ("bad_model", "  Value error, Invalid repository ID or local directory specified: 'x'."),
        ("port_in_use", "OSError: [Errno 98] Address already in use"),
        ("port_in_use", "main: couldn't bind HTTP server socket, hostname: 127.0.0.1, port: 80"),
        ("timeout", "TimeoutError: Timed out waiting for engine core processes to start."),
        ("cuda_error", "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"),
        ("cuda_error", "RuntimeError: NCCL error: unhandled system error"),
        (None, "KeyError: 'lm_head.weight'"),
    ],
)
def test_a_cause_outranks_its_echoes(cause, line):
    echo = "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above."
    for written in (line, logged(line, "ERROR")):
        facts = read(echo, written, echo)
        assert (facts.cause, facts.detail) == (cause, line.strip())


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([OUT_OF_MEMORY, "RuntimeError: CUDA error: unspecified launch failure"], "out_of_memory"),
        (["RuntimeError: CUDA error: an illegal memory access", OUT_OF_MEMORY], "cuda_error"),
        (["RuntimeError: NCCL error: unhandled cuda error", OUT_OF_MEMORY], "out_of_memory"),
        (
            ["1 validation error for ModelConfig", "  Value error, Invalid repository ID or local directory"],
            "bad_model",
        ),
        ([logged(OUT_OF_MEMORY, "WARNING")], None),
        ([logged('    if "CUDA out of memory" in str(error):', "ERROR")], None),
        ([OUT_OF_MEMORY, READY], None),
        ([OUT_OF_MEMORY, logged("Available routes are:", "INFO", "APIServer")], None),
        ([READY, logged("1 validation error for ToolConfig", "ERROR", "APIServer")], None),
        ([READY, OUT_OF_MEMORY], "out_of_memory"),
    ],
)
def test_which_line_counts(lines, cause):
    assert read(*lines).cause == cause


def test_a_bad_request_or_a_normal_stop_is_no_sign_of_failure():
    bad_request = logged("ValueError: the prompt is too long", "ERROR", "APIServer")
    assert read(READY, bad_request, "asyncio.exceptions.CancelledError: Task cancelled").detail is None
    assert read(READY, logged("KeyError: 3", "ERROR")).detail == "KeyError: 3"


def test_kv_cache_given_in_bytes():
    assert feed(LOGS["tp2"]).kv_bytes == 2 * GIB


def test_the_wrapper_and_clients_are_not_the_engine():
    quoted = f"(Worker pid=9) Model loading took 9 GiB and {OUT_OF_MEMORY}"
    starts = ["sidecar:", "\x1b[1msidecar:\x1b[0m", "service-1  | sidecar:", "Received request 1: prompt:"]
    assert read(*(f"{start} {quoted}" for start in starts)) == LogFacts()


def test_the_guard_and_a_patcher_are_kept_once_and_show_no_cause():
    guard = "sidecar guard: VllmWorker-1 gave up, and the engine goes on: RuntimeError('CUDA error: x')"
    summary = "[INFO:genesis.apply_all] Genesis Results: 28 applied, 4 skipped, 0 failed"
    facts = read(guard, summary, "[INFO:genesis.apply_all] looking at P3", f"(Worker pid=2) {summary}")
    assert (facts.lines, facts.cause) == ([guard, summary], None)


def test_what_is_kept_is_masked_and_printable():
    facts = read("vllm: error: unrecognized arguments: --api-key hunter2a hunter2b \x07", secrets=["hunter2b"])
    assert facts.cause == "bad_flag"
    assert "hunter2" not in repr(facts)
    assert facts.detail.isprintable()


def test_memory_stays_bounded():
    reader = LogReader()
    tracemalloc.start()
    try:
        for number in range(2000):
            reader.feed(f"(Worker pid={number}) Available KV cache memory: {number}.5 GiB\n".encode())
        for _ in range(200):
            reader.feed(b"x" * 100_000)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < MIB
    assert len(reader.facts.lines) == 60


@pytest.mark.parametrize("seed", range(4))
def test_damaged_logs_give_the_same_storable_facts_however_they_are_split(seed):
    chance = random.Random(seed)
    lines = [line for name in sorted(LOGS) for line in LOGS[name].splitlines() if b"GiB" in line or b"tokens" in line]
    noise = [b"9" * 5000, b"\xff", b"\x1b[", b"\r", b"\0", b".", b",", b"-", b"(a" * 900, "٣".encode(), b"Error: "]
    for _ in range(25):
        damaged = []
        for line in chance.sample(lines, 20):
            at = chance.randrange(min(len(line), 220))
            damaged.append(line[:at] + chance.choice(noise) + line[at + chance.randrange(3) :] + b"\n")
        facts = feed(b"".join(damaged))
        assert feed(*in_pieces(b"".join(damaged), chance)) == facts
        assert msgspec.json.decode(msgspec.json.encode(facts), type=LogFacts) == facts


def launches_in(name):
    """The recorded log of two launches, one after the other."""
    second = LOGS[name].rindex(b"(APIServer pid=", 0, LOGS[name].rindex(b"version 0.35.0"))
    return feed(LOGS[name][:second]), feed(LOGS[name][second:])


def test_a_vllm_that_sizes_itself_has_the_cache_of_its_last_line():
    first, second = launches_in("v035-shared")
    assert (first.kv_bytes, first.kv_tokens, first.utilization) == (gib(33.27), 1_090_048, 0.49)
    assert (second.kv_bytes, second.kv_tokens, second.sizes_itself) == (gib(33.58), 1_100_288, True)
    with_strays, without = launches_in("v035-stray")
    assert (with_strays.start_memory[0].free, without.start_memory[0].free) == (gib(77.25), gib(78.41))
    assert [facts.detail for facts in (first, second, with_strays, without)] == [None] * 4


CURRENT = logged("Initializing a V1 LLM engine (v0.35.0) with config: model='m'")
FIRST_FIGURE = logged("Available KV cache memory: 14.55 GiB")


def test_its_first_figure_is_address_space_and_teaches_nothing():
    facts = read(CURRENT, FIRST_FIGURE, logged(OUT_OF_MEMORY, "ERROR"))
    assert (facts.kv_bytes, facts.sizes_itself) == (None, None)
    cut = logged("--max-model-len auto reduced max_model_len from 131072 to 90000 (1 GiB).", "WARNING")
    facts = read(CURRENT, FIRST_FIGURE, cut, logged("Extended KV cache to 5000 blocks (10.25 GiB)."))
    assert (facts.kv_bytes, facts.context) == (gib(10.25), 90000)


@pytest.mark.parametrize(
    "sign",
    [
        [logged("Extensible KV cache off: without an IMEX channel, KV transfers would be slow")],
        [logged("Disabling the extensible KV cache: no virtual memory management.", "WARNING")],
        [logged("ValueError: Free memory on device (1/2 GiB) on startup is less than desired GPU memory", "ERROR")],
        [FIRST_FIGURE, logged("GPU KV cache size: 9 tokens"), READY],
    ],
)
def test_the_log_shows_that_self_sizing_is_off(sign):
    facts = read(CURRENT, *sign, FIRST_FIGURE)
    assert (facts.sizes_itself, facts.kv_bytes) == (False, gib(14.55))
    assert read(CURRENT.replace("0.35.0", "0.20.2"), *sign).sizes_itself is None


def test_an_old_vllm_undercounts_a_hybrids_tokens():
    lines = ["GPU KV cache size: 118,592 tokens", "Maximum concurrency for 32,768 tokens per request: 14.07x"]
    assert read(CURRENT.replace("0.35.0", "0.19.0"), *lines).kv_tokens == pytest.approx(460_993, rel=0.001)
    assert read(CURRENT.replace("0.35.0", "0.20.2"), *lines).kv_tokens == 118_592


def test_sglang_sums_a_ranks_pools_and_takes_the_least_rank():
    pool = "[2026-01-01 00:00:00 TP{}] {}KV Cache is allocated. #tokens: 9, K size: {size} GB, V size: {size} GB"
    lines = [pool.format(0, "Full ", size="3.00"), pool.format(1, "Full ", size="3.50")]
    lines += [pool.format(0, "SWA ", size="1.00"), pool.format(1, "SWA ", size="1.00")]
    assert read(*lines).kv_bytes == 8 * GIB
    state = "Mamba Cache is allocated. max_mamba_cache_size: 262, conv_state size: 0.25GB, ssm_state size: 0.50GB"
    assert read(*lines, f"[2026-01-01 00:00:00 TP0] {state}").kv_bytes == gib(8.75)
    late = "Post-capture KV sizing: KV cache allocated. dtype: bf16, #tokens: 9, KV size: 4.00 GB, avail mem=2.00 GB"
    assert read(state, lines[0].replace("is allocated", "VA upper bound"), late).kv_bytes == gib(4.75)


def test_sglang_gives_its_value_among_its_settings_which_are_not_kept():
    facts = read(f"[2026-01-01 00:00:00] server_args=ServerArgs(api_key='k', {'x=1, ' * 900}mem_fraction_static=0.697)")
    assert (facts.utilization, facts.lines) == (0.697, [])
    assert read("[2026-01-01 00:00:00] server_args={'port': 1, 'mem_fraction_static': 0.66}").utilization == 0.66


@pytest.mark.parametrize(
    "line",
    ["main: server is listening on http://h:1", "main: model loaded", "0.00.301.412 I srv  llama_server: model loaded"],
)
def test_llama_cpp_is_ready(line):
    assert "ready" in read(line).phases
