"""From a failed launch's log to its cause, its figures and its cure."""

import msgspec
import pytest

from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord, Seen
from sidecar.core.units import GIB, MIB
from sidecar.engines.log_facts import FAILURE_FACTS, SIZE_FACTS
from sidecar.engines.registry import engine_for
from tests.engines.test_logs import LOGS, OUT_OF_MEMORY, READY, feed, gib, logged, read

LOADING = logged("Starting to load model m...")
LOADED = logged("Model loading took 14.99 GiB memory and 9.2 seconds")
SIZED = logged("GPU KV cache size: 54,064 tokens")
FATAL = logged("EngineCore failed to start.", "ERROR")
ECHO = "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above."
NOT_A_REPO = "Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/m'"


def error(text, who="EngineCore", pid=7):
    return logged(text, "ERROR", who).replace("pid=7", f"pid={pid}")


def failure(*lines, engine="vllm", argv=()):
    facts = read(*lines)
    known = {name: value for name in (*SIZE_FACTS, *FAILURE_FACTS) if (value := getattr(facts, name)) is not None}
    seen = msgspec.convert(known | {"cause": facts.cause, "outcome": "failed_start"}, Seen)
    record = LaunchRecord(
        model="m", time=0, boot="", began=0, leader=ProcessId(1, 1), argv=list(argv), gpus=[2, 3], seen=seen
    )
    return engine_for(engine).explain_failure(record)


@pytest.mark.parametrize(
    ("line", "asked", "device"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has a total", 1536 * MIB, 1),
        ("RuntimeError: CUDA driver error: out of memory", None, None),
        ("torch.AcceleratorError: CUDA error: out of memory", None, None),
        ("RuntimeError: Triton Error [CUDA]: out of memory", None, None),
        ("RuntimeError: GPU driver error 2: out of memory", None, None),
        ("CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:139", None, None),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", None, None),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", None, None),
        ("RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests.", None, None),
        ("RuntimeError: cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY", None, None),
        ("Failed: Cuda error custom_all_reduce.cuh:455 'out of memory'", None, None),
        ("Cuda failure 2 'out of memory'", None, None),
        ("Failed to CUDA calloc 6291456 bytes", 6 * MIB, None),
        ("Exception: Capture cuda graph failed: CUDA out of memory. Tried to allocate 20.00 MiB.", 20 * MIB, None),
        ("alloc_buffer: allocating 16210.50 MiB on device 1: cudaMalloc failed: out of memory", gib(16210.5 / 1024), 1),
        ("0.01.532.117 E alloc_tensor_range: failed to allocate CUDA0 buffer of size 1048576", MIB, 0),
        ("ggml_vulkan: Device memory allocation of size 1048576 failed.", MIB, None),
        ("ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory", None, None),
        ("llama_init_from_model: failed to initialize the context: failed to allocate compute pp buffers", None, None),
    ],
)
def test_every_wording_of_running_out_of_memory(line, asked, device):
    for lines in ([line], [LOADED, FATAL, error(line), ECHO], [READY, error(line)]):
        facts = read(*lines)
        assert (facts.cause, facts.failed_allocation, facts.failed_device) == ("out_of_memory", asked, device)


@pytest.mark.parametrize(
    "harmless",
    [
        [error(f"Error retrieving safetensors: {NOT_A_REPO}, retrying 1 of 2", "APIServer", 1)],
        [error(f"OSError: {NOT_A_REPO}", "APIServer", 1)],
        [error("RuntimeError: CUDA error: no kernel image is available", "APIServer", 1)],
        ["Module x was found but failed to import", "Traceback:", "ModuleNotFoundError: No module named 'x'"],
        [error("Failed to load plugin p"), error("RuntimeError: CUDA error: initialization error")],
        [error("ImportError: libflash.so: cannot open shared object file")],
        [error("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.00 GiB.")],
    ],
)
def test_an_error_that_the_engine_survived_is_not_the_cause(harmless):
    facts = read(*harmless, LOADING, LOADED, FATAL, error(OUT_OF_MEMORY), ECHO)
    assert (facts.cause, facts.detail, facts.failed_allocation) == ("out_of_memory", OUT_OF_MEMORY, 500 * MIB)
    facts = read(*harmless, LOADING, LOADED, FATAL, error("KeyError: 'w'"), ECHO)
    assert (facts.cause, facts.detail, facts.outside_cause) == (None, "KeyError: 'w'", None)
    assert read(*harmless, LOADING, LOADED).detail is None  # as when it is then killed


def test_one_rank_going_on_does_not_clear_another():
    figures = "CUDA out of memory. Tried to allocate {} MiB. GPU {} has a total capacity of 23 GiB of which {} is free."
    facts = read(
        error(figures.format(300, 1, "100.00 MiB"), "Worker_TP1", 9),
        logged("Model loading took 7 GiB memory", who="Worker_TP0"),
        error(figures.format(20, 0, "2.00 MiB"), "Worker_TP0"),
    )
    assert (facts.cause, facts.failed_device) == ("out_of_memory", 1)
    assert (facts.failed_allocation, facts.failed_free) == (300 * MIB, 100 * MIB)


def test_llama_cpp_goes_on_after_some_failed_allocations():
    tried = [
        "0.00.012.345 W ggml_cuda_init: CUDA error: the first call is repeated",
        "warning: failed to mlock 1024-byte buffer (after previously locking 0 bytes): Cannot allocate memory",
        "ggml_cuda_host_malloc: failed to allocate 512.00 MiB of pinned memory: out of memory",
        "alloc_buffer: allocating 900.00 MiB on device 0: cudaMalloc failed: out of memory",
        "graph_reserve: failed to allocate compute buffers",
        "sched_reserve: compute buffer allocation failed, retrying without pipeline parallelism",
    ]
    assert read(*tried[:3]).detail is read(*tried).detail is None
    assert read(*tried, "main: couldn't bind HTTP server socket").cause == "port_in_use"


@pytest.mark.parametrize(
    ("cause", "lines"),
    [
        ("network", ["socket.gaierror: [Errno -3] Temporary failure in name resolution"]),
        ("network", ["requests.exceptions.ReadTimeout: HTTPSConnectionPool(host='h', port=443): Read timed out."]),
        ("network", ["huggingface_hub.errors.HfHubHTTPError: 503 Server Error: Service Unavailable"]),
        ("network", ["common_download_file: failed to download m.gguf", "srv load_model: failed to load model, 'm'"]),
        ("disk", ["OSError: [Errno 28] No space left on device"]),
        ("missing_module", ["ModuleNotFoundError: No module named 'flashinfer'"]),
        ("missing_module", ["llama-server: error while loading shared libraries: libcudart.so.12: cannot open"]),
        ("permission", ["PermissionError: [Errno 13] Permission denied: '/root/.cache'"]),
        ("host_memory", ["RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."]),
        ("host_memory", ["failed to allocate CPU buffer of size 9", "failed to allocate buffer for kv cache"]),
        (None, ["ModuleNotFoundError: No module named 'optional'", "ValueError: no such tokenizer"]),
        (None, ["[2026-01-01 00:00:00] Ignore import error when loading m: a.so: cannot open shared object file"]),
        (None, ["RuntimeError: Prefill out of memory. Try to lower your batch size."]),
    ],
)
def test_failures_that_name_a_cause_outside_the_gpus(cause, lines):
    facts = read(*lines, ECHO)
    assert (facts.cause, facts.outside_cause) == (None, cause)
    assert failure(*lines) is None


@pytest.mark.parametrize(
    ("before", "stage", "cure", "value_may_help"),
    [
        ([LOADING], "loaded the weights", "fewer weights", False),
        ([LOADED], "after it had loaded", "--max-num-batched-tokens", False),
        ([LOADED, SIZED], "warmed up", "--enforce-eager", True),
        ([LOADED, SIZED, READY], "served", "Lower --gpu-memory-utilization", True),
    ],
)
def test_the_cure_for_running_out_depends_on_the_stage(before, stage, cure, value_may_help):
    found = failure(
        *before, error(f"{OUT_OF_MEMORY} GPU 1 has a total capacity of 23 GiB of which 100.00 MiB is free.")
    )
    assert stage in found.reason
    assert cure in found.cure
    assert (found.short, found.gpu, found.value_may_help) == (400 * MIB, 3, value_may_help)


def test_the_recorded_second_engine_ran_out_as_it_loaded():
    log = LOGS["v035-pair"]
    facts = feed(log[log.index(b"(EngineCore pid=3010)") :])
    assert (facts.cause, facts.failed_in, facts.outside_cause) == ("out_of_memory", "weights", None)
    assert (facts.failed_allocation, facts.failed_free, facts.failed_device) == (224 * MIB, int(72.62 * MIB), 0)


def test_only_the_cache_flag_cures_a_fixed_cache():
    reserved = logged("reserved 7.0 GiB memory for KV Cache as specified by kv_cache_memory_bytes config")
    for lines, argv, flag in (
        ([reserved], ["start.sh"], "--kv-cache-memory-bytes"),
        ([], ["vllm", "--num_gpu_blocks_override=9"], "--num-gpu-blocks-override"),
    ):
        found = failure(LOADED, *lines, SIZED, READY, error(OUT_OF_MEMORY), argv=argv)
        assert found.cure.startswith(f"Lower {flag}")
        assert not found.value_may_help
    assert "fewer weights" in failure(LOADING, error(OUT_OF_MEMORY), argv=["--kv-cache-memory-bytes=9"]).cure


def test_the_length_that_fits_is_the_one_that_vllm_estimates():
    too_long = (
        "ValueError: To serve at least one request with the model's max seq len (131072), (5.00 GiB KV cache is "
        "needed, which is larger than the available KV cache memory (2.00 GiB). "
    )
    found = failure(error(f"{too_long}Based on the available memory, the estimated maximum model length is 33600."))
    assert (found.cure, found.short) == ("Set --max-model-len 33600, or give it more memory.", 3 * GIB)
    assert failure(error(too_long)).cure.startswith("Lower --max-model-len")


def test_a_shorter_context_is_no_cure_for_mamba_blocks_or_for_no_cache():
    blocks = "ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (64). Each decode sequence requires"
    found = failure(logged("Available KV cache memory: 1.00 GiB"), error(blocks))
    assert (found.cure, found.short) == ("Set --max-num-seqs 64, or give it more memory.", 3 * GIB)
    found = failure(
        logged("Available KV cache memory: -0.50 GiB"), error("ValueError: No available memory for the cache blocks.")
    )
    assert (found.reason, found.short) == ("no memory was left for any KV cache", GIB // 2)
    assert "--max-model-len" not in found.cure


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("Loaded weights leave no GPU memory for the KV cache. Raise --mem-fraction-static above 0.83 (min)", "0.83."),
        ("Not enough GPU memory for hybrid (mamba/linear-attention) state cache.", "--max-running-requests"),
        ("Hybrid (mamba/linear-attention) state cache is too small to serve any requests.", "--max-running-requests"),
        ("SWA pool cap (9 tokens) leaves no room for the full KV pool", "--max-running-requests"),
    ],
)
def test_sglang_with_too_little_cache(line, cure):
    lines = ["[2026-01-01 00:00:00 TP1] Scheduler hit an exception: Traceback:", f"RuntimeError: {line}"]
    assert read(*lines).cause == "kv_too_small"
    assert cure in failure(*lines, engine="sglang").cure
    assert read("[2026-01-01 00:00:00 TP0] KV pool holds 9 tokens, fewer than --context-length 99").detail is None


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("llama_model_load: error loading model: unable to allocate Vulkan0 buffer", "lower -ngl"),
        ("llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache", "lower -c"),
        ("graph_reserve: failed to allocate compute buffers", "lower -ub"),
    ],
)
def test_llama_cpp_is_cured_by_its_own_flags(line, cure):
    first = "alloc_buffer: allocating 900.00 MiB on device 0: cudaMalloc failed: out of memory"
    found = failure(first, line, "llama_model_load_from_file_impl: failed to load model", engine="llama.cpp")
    assert cure in found.cure
    assert (found.gpu, found.value_may_help) == (2, False)


def test_both_errors_of_a_start_from_preloaded_weights():
    refused = (
        "ValueError: Free memory on device cuda:0 (10.0/23.56 GiB) on startup is less than the engine's budget after "
        "excluding external process's weights (0.92, 13.5 GiB). Decrease GPU memory utilization"
    )
    assert (read(error(refused)).cause, read(error(refused)).utilization) == ("refused", 0.92)
    assert (failure(error(refused)).short, failure(error(refused)).gpu) == (gib(3.5), 2)
    too_low = "ValueError: Externally held weights on device cuda:0 (8.1/23.56 GiB) exceed the desired GPU memory"
    assert failure(error(too_low)).cure.startswith("Raise --gpu-memory-utilization")


@pytest.mark.parametrize("line", ["CUDA Error: out of memory at cumem_allocator.cpp:139", "GPU driver error 2: x"])
def test_a_wake_that_lacks_memory_needs_a_restart(line):
    lines = [READY, logged("Sleep mode freed 20 GiB"), error("Invocation of wake_up method failed")]
    found = failure(*lines, error(f"RuntimeError: {line}"))
    assert found.reason.endswith("as it woke")
    assert found.cure.startswith("Stop the engine")
