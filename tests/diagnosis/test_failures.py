"""From a failed launch's log and readings to its cause, its card and its cure. Sizes are MiB."""

import pytest

from sidecar.core.launches import Changes
from sidecar.core.plans import GpuPlan, Plan, Utilization
from sidecar.core.readings import Holder
from sidecar.core.records import Member
from sidecar.core.units import MIB
from sidecar.diagnosis.cures import Since
from sidecar.diagnosis.ending import ending_of
from sidecar.diagnosis.imbalance import owner_of
from tests.support.scripted_host import ScriptedHost

LOADING = "Starting to load model m..."
LOADED = "Model loading took 14.99 GiB memory and 9.2 seconds"
SIZED = (LOADED, "Available KV cache memory: 6.00 GiB", "GPU KV cache size: 49,152 tokens")
TORCH = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB. GPU {} has a total capacity of "
    "23.44 GiB of which 100.00 MiB is free."
)
TOO_LONG = (
    "ValueError: To serve at least one request with the model's max seq len (65536), (8.0 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (2.0 GiB). Based on the available memory, the estimated "
    "maximum model length is 12288."
)


def plan(value=0.9, *, requested=0.9, cards=1, holders=(), **fields):
    changes = Changes(utilization=None if value == requested else value)
    gpus = [GpuPlan(index=gpu, total=24_000 * MIB, free=24_000 * MIB, holders=list(holders)) for gpu in range(cards)]
    fields = {"verdict": "unchanged" if value == requested else "corrected", "changes": changes} | fields
    return Plan(model="big", utilization=Utilization(requested=requested, planned=value), gpus=gpus, **fields)


def started(cards=1, **fields):
    host = ScriptedHost(cards)
    host.configure("big")
    return host, host.launch(**{"plan": plan(cards=cards)} | fields).contexts()


def fail(launch, *lines, **since):
    launch.log(*lines)
    launch.host.tick(0.1)
    launch.exit()
    launch.host.run(6)
    return ending_of(launch.host.store.launch(launch.id), Since(**since))


@pytest.mark.parametrize(
    ("engine", "argv", "lines", "reason", "cure"),
    [
        ("vllm", [], [LOADING, TORCH.format(0)], "while it loaded the weights", "fewer weights"),
        ("vllm", [], [*SIZED, "RuntimeError: Triton Error [CUDA]: out of memory"], "out of GPU memory", "Lower --gpu-"),
        ("vllm", [], [*SIZED, "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED"], "out of GPU", "Lower --gpu-"),
        (
            "vllm",
            [],
            ["OSError: m is not a local folder and is not a valid model identifier", LOADING, *SIZED, TORCH.format(0)],
            "out of GPU memory",
            "Lower --gpu-",
        ),
        ("vllm", ["--num-gpu-blocks-override", "900"], [*SIZED, TORCH.format(0)], "fixed size", "blocks-override"),
        ("vllm", ["--kv_cache_memory_bytes=6G"], [*SIZED, TORCH.format(0)], "fixed size", "--kv-cache-memory"),
        ("vllm", [], [LOADED, TOO_LONG], "about 12,288 tokens", "--max-model-len 12288"),
        (
            "vllm",
            [],
            [*SIZED, "ValueError: max_num_seqs (128) exceeds available Mamba cache blocks (40). Please lower it."],
            "only 40 sequences",
            "--max-num-seqs 40",
        ),
        (
            "sglang",
            [],
            ["RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."],
            "no memory was left for any KV cache",
            "--mem-fraction-static",
        ),
        (
            "llama.cpp",
            [],
            [
                "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 9000.00 MiB on device 0: cudaMalloc failed: "
                "out of memory",
                "llama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache",
            ],
            "for the KV cache",
            "-c",
        ),
    ],
)
def test_each_lack_of_memory_has_its_own_cure_and_names_the_holder(engine, argv, lines, reason, cure):
    host, launch = started(engine=engine, argv=argv)
    trainer = host.outsider(0, 3000, "trainer")
    ending = fail(launch.load(20_000), *lines)
    assert reason in ending.summary
    assert cure.lower() in ending.cure.lower()
    assert f"On GPU0, trainer (pid {trainer}, taken after the launch began) held 2.93 GiB" in ending.summary
    assert "next plan" not in ending.cure


def test_a_holder_that_came_and_went_is_named_on_the_card_that_the_log_names():
    host, launch = started(2)
    launch.load(18_000).log(*SIZED)
    host.outsider(0, 5950, "bystander")
    trainer = host.outsider(1, 5900, "trainer")
    host.tick(0.1)
    host.end(trainer)
    ending = fail(launch, TORCH.format(1), holders={0: {"bystander"}, 1: set()})
    card = ending.shortage
    assert (ending.gpu, card.short, card.own, card.free) == (1, 412 * MIB, 18_000 * MIB, 100 * MIB)
    assert [holder.name for holder in card.holders] == ["trainer"]
    assert ending.cure.startswith("Request the model again, since trainer no longer holds that memory.")


def test_a_holder_is_caught_by_the_first_reading_after_the_error():
    host, launch = started()
    launch.load(18_000).ready()
    host.run(10)
    host.outsider(0, 5900, "trainer")
    launch.log(TORCH.format(0))
    launch.exit()
    host.run(6)
    ending = ending_of(host.store.launch(launch.id), Since(holders={0: {"trainer"}}))
    assert ending.cure.startswith("Stop trainer, or move it off GPU0.")
    assert ending.shortage.own == 18_000 * MIB


def test_those_that_came_long_before_or_after_the_error_are_not_blamed():
    host, launch = started()
    early = host.outsider(0, 2000, "early")
    launch.load(18_000).ready()
    host.end(early)
    launch.load(23_900)
    host.run(10)
    launch.log(TORCH.format(0))
    host.run(10)  # it hangs
    launch.hold(1000)
    host.outsider(0, 9000, "late")
    host.run(10)
    assert "no other program held memory" in fail(launch).summary


def test_a_desktop_or_too_small_a_holder_is_named_but_is_not_the_cure():
    host, launch = started()
    host.outsider(0, 1500, "Xorg", graphics=True)
    host.outsider(0, 300, "notebook")
    ending = fail(launch.load(22_100), *SIZED, TORCH.format(0))
    assert "Xorg" in ending.summary
    assert "notebook" in ending.summary
    assert ending.cure.startswith("Lower --gpu-memory-utilization")


def test_without_a_reading_the_holders_are_those_of_the_launch():
    host, launch = started(plan=plan(holders=[Holder(pid=7, name="comfyui", bytes=9000 * MIB)]))
    fail(launch, LOADING, TORCH.format(0))
    record = host.store.launch(launch.id)
    record.seen.holders.clear()
    assert "As it began, " in (summary := ending_of(record, Since()).summary)
    assert "comfyui (pid 7) held 8.79 GiB" in summary


@pytest.mark.parametrize(
    "line",
    ["vllm: error: unrecognized arguments: --x", "OSError: [Errno 28] No space left on device"],
)
def test_a_failure_in_which_no_card_has_a_part_names_none(line):
    host, launch = started()
    ending = fail(launch, line)
    assert (ending.outcome, ending.gpu, host.monitor.alerts()[0].gpu) == ("failed_start", None, None)
    assert "GPU0" not in ending.text


@pytest.mark.parametrize(
    ("lines", "following", "is_promised"),
    [
        ([*SIZED, TORCH.format(0)], plan(0.85), True),
        ([*SIZED, TORCH.format(0)], plan(0.9), False),
        ([*SIZED, TORCH.format(0)], plan(0.95), False),
        ([*SIZED, TORCH.format(0)], plan(0.85, verdict="will_not_fit"), False),
        ([*SIZED, TORCH.format(0)], plan(verdict="corrected", changes=Changes(guard="full"), returned=MIB), True),
        ([*SIZED, TORCH.format(0)], plan(verdict="corrected", changes=Changes(guard="full")), False),
        ([LOADING, TORCH.format(0)], plan(0.85), False),
        ([LOADED, TOO_LONG], plan(0.85, context=65536, max_context=65536), False),
        ([LOADED, TOO_LONG], plan(0.95, context=65536, max_context=30000), False),
        ([LOADED, TOO_LONG], plan(0.95, context=65536, max_context=65536), True),
    ],
)
def test_the_next_plan_is_promised_only_where_it_differs_in_the_way_that_helps(lines, following, is_promised):
    host, launch = started()
    host.since = Since(plan=following)
    cure = fail(launch.load(23_900), *lines, plan=following).cure
    assert ("the next plan allows for this" in cure) == is_promised
    assert [alert.cure for alert in host.changes if alert.kind == "launch_failed"] == [cure]


def test_a_lower_value_is_not_advised_where_none_fits():
    _, launch = started(plan=plan(verdict="will_not_fit"))
    refusal = (
        "ValueError: Free memory on device (9.0/23.44 GiB) on startup is less than desired GPU memory utilization "
        "(0.9, 21.09 GiB)."
    )
    assert "no value fits" in fail(launch, refusal).cure


@pytest.mark.parametrize(
    ("recorded", "wrapped", "now", "has_changed"),
    [
        ("vllm serve m --port 5800", True, "vllm serve m --port 5800 --enforce-eager", True),
        ("vllm serve m --port 5800", True, "vllm serve m --port 5801", False),
        ("vllm serve m --port 5800", True, "env A=1 vllm serve m --port 5800", False),
        ("/venv/bin/python /venv/bin/vllm serve m --port 5800", False, "vllm serve m --port 5800", False),
    ],
)
def test_only_an_edit_counts_as_a_changed_command(recorded, wrapped, now, has_changed):
    _, launch = started(argv=recorded.split(), wrapped=wrapped, url="http://127.0.0.1:5800")
    ending = fail(launch, *SIZED, TORCH.format(0), plan=plan(launcher="native", original_argv=now.split()))
    assert ending.cure.startswith("Its command has changed") == has_changed


def test_the_alert_opens_even_if_no_dry_run_answers():
    host, launch = started()
    host.monitor.failed_launches.answer = lambda record, since: None
    fail(launch.load(23_900), *SIZED, TORCH.format(0))
    assert host.open == ["launch_failed"]


def test_a_models_own_api_server_is_never_an_outsider():
    host, launch = started()
    record = host.store.launch(launch.id)
    record.seen.members = [Member(host.system.table[launch.core].id, "vllm", "api_server")]
    before_it_had_a_number = Holder(pid=launch.core, name="vllm", bytes=MIB, launch=-1)
    sleeping = Holder(pid=9, name="vllm", bytes=MIB, kind="sleeper", model="big", launch=0)
    assert [owner_of(each, 0, record) for each in (before_it_had_a_number, sleeping)] == ["rank", "outsider"]
    record.wakes = True
    assert owner_of(sleeping, 0, record) == "rank"
