"""What the watcher puts on record about a launch."""

import pytest

from sidecar.core.launches import Container
from sidecar.core.plans import GpuPlan, Plan
from sidecar.core.units import GIB, MIB
from sidecar.engines.metrics import EngineReport
from sidecar.swap.config import Entry
from tests.support.scripted_host import ScriptedHost

OOM = "(EngineCore pid=1) torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB."
CUDA_ERROR = "RuntimeError: CUDA error: an illegal memory access was encountered"
ECHO = "RuntimeError: Engine core initialization failed. See root cause above."


def refusal(free_mib, device=0):
    return (
        f"ValueError: Free memory on device cuda:{device} ({free_mib / 1024:.2f}/23.44 GiB) on startup is less than "
        "desired GPU memory utilization (0.9, 21.09 GiB)."
    )


def kv_line(tokens, pid=1):
    return f"(EngineCore pid={pid}) INFO 01-01 00:00:00 [kv.py:1] GPU KV cache size: {tokens:,} tokens"


@pytest.fixture
def host():
    host = ScriptedHost(2)
    host.configure("big", "small")
    return host


def ending(launch):
    launch.host.run(4)
    return launch.seen.outcome, launch.seen.cause


@pytest.mark.parametrize("names", [None, ["VLLM::Worker"] * 8], ids=["ranks named", "ranks not named"])
@pytest.mark.parametrize("stray", [330, 2000])
def test_nine_strays_are_found_in_a_start_that_is_refused_at_once(names, stray):
    host = ScriptedHost(8)
    host.configure("big")
    launch = host.launch(gpus=[3, 0, 1, 2, 4, 5, 6, 7], names=names).contexts(strays=stray)
    assert {(each.gpu, each.pid) for each in launch.seen.strays} == {
        (3, pid) for pid in (launch.api, launch.core, *launch.ranks[1:])
    }
    launch.log(refusal(24_000 - 9 * stray - 400))
    launch.exit()
    seen = launch.seen  # no reading since: the next launch may be planned already
    assert (seen.outcome, seen.cause, seen.watched_start) == ("failed_start", "refused", True)
    assert [gpu.peak for gpu in seen.gpus] == [400 * MIB] * 8
    assert [gpu.index for gpu in seen.gpus if gpu.overhead] == [3]
    assert seen.gpus[3].overhead == pytest.approx(400 * MIB, abs=8 * MIB)


def test_a_refusal_whose_workers_no_reading_caught_gives_strays_but_no_overhead(host):
    launch = host.launch().fork()
    host.held = {(0, launch.api): 330, (0, launch.core): 330}
    host.tick(0.1)
    launch.log(refusal(22_600))
    launch.exit()
    assert [stray.role for stray in launch.seen.strays] == ["api_server", "engine_core"]
    assert [(gpu.peak, gpu.overhead) for gpu in launch.seen.gpus] == [(0, None)]


@pytest.mark.parametrize("titled", [0, 5, 8])
def test_strays_of_processes_that_have_no_title_yet_are_not_taken_for_overhead(titled):
    host = ScriptedHost(8)
    host.configure("big")
    launch = host.launch()
    launch.core = host.spawn("python", launch.api)
    launch.ranks = [host.spawn("VLLM::Worker" if rank < titled else "python", launch.api) for rank in range(8)]
    launch.contexts(strays=330).log(refusal(24_000 - 400 - 9 * 330))
    launch.exit()
    assert ending(launch) == ("failed_start", "refused")
    assert [stray.role for stray in launch.seen.strays] == ["api_server", "engine_core", *["worker"] * 7]
    assert launch.seen.gpus[0].overhead == pytest.approx(400 * MIB, abs=10 * MIB)


def test_a_helper_beside_a_computing_engine_core_is_no_rank(host):
    launch = host.launch(gpus=[0]).fork()
    host.held[0, host.spawn("python", launch.api)] = 500
    assert launch.contexts().load(20_000).ready().seen.strays == []


@pytest.mark.parametrize("gpus", [[0], [0, 1]], ids=["one card", "data parallel"])
def test_a_passing_child_beside_a_small_model_is_no_rank(host, gpus):
    launch = host.launch(gpus=gpus, names=["VLLM::EngineCore_DP0", "VLLM::EngineCore_DP1"] if gpus[1:] else None)
    compiler = host.spawn("python3", launch.contexts().ranks[0])
    host.held[0, compiler] = 300
    host.tick(0.1)
    host.end(compiler)
    launch.load(3000).ready()
    assert (launch.seen.strays, launch.seen.gpus[0].peak) == ([], 3000 * MIB)


@pytest.mark.parametrize("mib", [3000, 20_000])
def test_the_child_that_inspects_the_model_is_no_rank(host, mib):
    launch = host.launch(gpus=[0])  # its leader stands for `uv run`
    server = host.spawn("python3", launch.api)
    inspector = host.spawn("python3", server)
    host.held = {(0, server): 330, (0, inspector): 330}
    host.tick(0.1)
    host.end(inspector)
    host.tick(0.1)
    launch.core = host.spawn("VLLM::EngineCore", server)
    launch.ranks = [launch.core]
    launch.contexts().load(mib).ready()
    assert [(stray.pid, stray.role) for stray in launch.seen.strays] == [(server, "api_server")]
    assert launch.seen.gpus[0].peak == mib * MIB


def test_a_second_engine_of_a_script_is_no_stray(host):
    launch = host.launch(launcher="script").contexts()
    second = host.spawn("VLLM::EngineCore", host.spawn("vllm", launch.api))
    for mib in (400, 8000):
        host.held[1, second] = mib
        launch.load(9000)
    assert launch.ready().seen.strays == []


@pytest.mark.parametrize("names", [None, ["VLLM::Worker"] * 2], ids=["ranks named", "ranks not named"])
def test_small_mappings_on_other_cards_are_no_strays(names):
    host = ScriptedHost(3)
    launch = host.launch(gpus=[0, 1], names=names).fork()
    host.held = {(gpu, pid): 6 for gpu in range(3) for pid in launch.ranks}
    launch.contexts().load(3000).ready()
    host.run(20)
    assert (launch.seen.strays, host.opened) == ([], [])
    assert [(gpu.index, gpu.peak) for gpu in launch.seen.gpus] == [(0, 3006 * MIB), (1, 3006 * MIB)]


def test_late_strays_that_come_one_after_another_do_not_add_up(host):
    launch = host.serve()
    for mib in (300, 500, 400):
        child = host.spawn("vllm", launch.api)
        host.held[0, child] = mib
        host.tick()
        host.end(child)
    launch.stop()
    assert [stray.bytes for stray in launch.seen.strays] == [500 * MIB]


@pytest.mark.parametrize("is_asked", [True, False], ids=["stopped", "lost its workers"])
def test_an_engine_that_may_sleep_is_not_asleep_on_its_way_out(is_asked):
    host = ScriptedHost(4)
    host.configure("big")
    launch = host.serve(argv=["vllm", "serve", "m", "--enable-sleep-mode"])
    if is_asked:
        host.show(big="stopping")
        launch.hold(5000)
    else:
        host.end(*launch.ranks[1:])
    host.tick()
    host.end(launch.api)
    host.tick()
    assert not launch.seen.asleep
    host.until("orphan", 40)


def test_what_crowded_an_engine_out_stays_on_record_while_it_hangs(host):
    card = GpuPlan(index=0, total=24_000 * MIB, free=24_000 * MIB)
    launch = host.serve(plan=Plan(model="big", verdict="unchanged", gpus=[card]))
    intruder = host.outsider(0, 3000)
    host.tick()
    launch.log(OOM)
    host.end(intruder)
    host.run(300)
    launch.stop()
    assert (launch.seen.cause, launch.seen.intruded) == ("out_of_memory", 3000 * MIB)


def test_the_engine_core_of_a_one_gpu_launch_is_no_stray(host):
    launch = host.launch(gpus=[1]).contexts(strays=330).load(9000).ready()
    assert [(stray.pid, stray.gpu) for stray in launch.seen.strays] == [(launch.api, 1)]


def test_a_worker_whose_own_context_is_still_small_has_its_stray_on_the_first_card(host):
    launch = host.launch(names=["VLLM::Worker"] * 2).fork()
    host.held = {(0, launch.ranks[1]): 330, (1, launch.ranks[1]): 14}
    host.tick(0.1)
    assert [(stray.gpu, stray.bytes) for stray in launch.seen.strays] == [(0, 330 * MIB)]


def test_one_process_across_cards_has_no_strays(host):
    launch = host.launch(engine="llama.cpp")
    host.held = {(0, launch.api): 9000, (1, launch.api): 500}
    launch.ready()
    assert launch.seen.strays == []
    assert [gpu.peak for gpu in launch.seen.gpus] == [9000 * MIB, 500 * MIB]


def test_free_at_peak_is_the_least_while_at_the_peak_and_leaves_out_a_probe(host):
    launch = host.serve()
    neighbour = host.outsider(0, 1000)
    host.outsider(0, 500, name="sidecar-probe")
    host.tick()
    host.end(neighbour)
    launch.grow(-3000)
    host.outsider(0, 5000)
    host.tick()
    launch.stop()
    assert (launch.seen.gpus[0].peak, launch.seen.gpus[0].free_at_peak) == (20_000 * MIB, 3000 * MIB)


def test_memory_that_went_before_the_ranks_came_is_no_disturbance(host):
    leaving = host.outsider(0, 9000)
    launch = host.launch()
    host.end(leaving)
    host.tick(0.1)
    assert not launch.contexts().load(9000).ready().seen.disturbed


def test_a_rank_that_is_listed_after_its_end_is_no_disturbance(host):
    launch = host.launch(gpus=[0]).contexts(strays=330)
    host.end(launch.core)
    host.held[0, launch.core] = 400
    host.tick(0.1)
    launch.log(refusal(23_270))
    host.held.clear()
    launch.exit()
    assert (ending(launch), launch.seen.disturbed) == (("failed_start", "refused"), False)


def test_a_retry_that_is_recorded_before_the_failure_is_noticed_does_not_make_it_a_stop(host):
    first = host.launch()
    host.end(first.api)
    host.states = None  # llama-swap's states and its log both lag behind the retry's record
    host.launch(marked=False)
    first.log("Traceback (most recent call last):", "ModuleNotFoundError: No module named 'needed'")
    host.run(4)
    assert (ending(first), first.seen.outside_cause) == (("failed_start", "unknown"), "missing_module")


def others_at_failure(launch):
    return [each.pid for each in launch.seen.holders["at_failure"][0] if each.pid and each.launch != launch.id]


def test_a_worker_that_is_first_listed_after_its_end_is_no_other_program(host):
    launch = host.launch().fork()
    host.held |= {(0, pid): 330 for pid in (launch.api, launch.core)}
    host.tick(0.1)
    host.end(*launch.ranks)
    host.held |= {(0, pid): 330 for pid in launch.ranks}
    host.tick(0.1)
    # The core ends between the call for free memory and the call for the processes.
    host.end(launch.core)
    host.held, host.unlisted[0] = {(0, launch.api): 330}, 330
    host.tick(0.1)
    host.unlisted[0] = 0
    launch.log(refusal(22_280))
    launch.exit()
    assert ending(launch) == ("failed_start", "refused")
    assert (launch.seen.disturbed, launch.seen.moved, others_at_failure(launch)) == (False, {}, [])


def test_a_neighbour_that_proc_hides_still_disturbs_a_start(host):
    launch = host.launch().contexts()
    host.held[0, 4242] = 2000
    host.run(0.2, step=0.1)
    assert launch.load(9000).ready().seen.moved == {0: 2000 * MIB}


def test_a_crashed_rank_that_is_still_listed_is_no_intruder(host):
    card = GpuPlan(index=0, total=24_000 * MIB, free=24_000 * MIB)
    launch = host.serve(plan=Plan(model="big", verdict="unchanged", gpus=[card]))
    launch.log(OOM)
    host.end(launch.ranks[0])
    host.held[0, launch.ranks[0]] = 20_000
    host.run(0.3, step=0.1)
    host.held.clear()
    launch.exit()
    assert ending(launch) == ("crashed", "out_of_memory")
    assert (launch.seen.intruded, others_at_failure(launch)) == (0, [])


def test_without_llama_swap_the_port_gives_readiness_kv_and_traffic():
    host = ScriptedHost()
    launch = host.launch(marked=False)
    assert host.requests.fast
    assert [poll.url for poll in host.requests.health] == [f"{launch.record.url}/health"]
    launch.contexts().load(9000).ready()
    assert not host.requests.fast
    assert [poll.url for poll in host.requests.metrics] == [f"{launch.record.url}/metrics"]
    host.watcher.engine_report(launch.id, EngineReport(utilization=0.9, kv_tokens=5000, requests=0))
    host.run(12)
    assert (launch.seen.kv_tokens, launch.seen.utilization, launch.seen.served) == (5000, 0.9, False)
    host.watcher.engine_report(launch.id, EngineReport(requests=1))
    launch.stop()
    assert (launch.seen.served, launch.seen.outcome) == (True, "stopped")


def test_a_request_in_the_log_shows_that_it_served(host):
    launch = host.serve()
    launch.log(
        'INFO: 127.0.0.1:1 - "GET /v1/models HTTP/1.1" 200 OK', 'INFO: - "POST /v1/completions HTTP/1.1" 400 Bad'
    )
    assert not launch.seen.served
    launch.log('INFO: 127.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" 200 OK')
    assert launch.seen.served


def test_a_second_launch_inside_the_first_does_not_end_its_watch(host):
    outer = host.launch(gpus=[0]).contexts()
    host.swap = outer.api
    host.launch(gpus=[1])
    assert outer.load(9000).seen.gpus[0].peak == 9000 * MIB


def test_another_programs_answer_on_the_port_is_not_readiness(host):
    launch = host.launch()
    host.watcher.health_answer(launch.id, True)
    host.tick()
    assert launch.contexts().seen.ready_after is None


def test_a_route_that_would_start_a_model_is_never_polled(host):
    host.launch(url="http://127.0.0.1:1/upstream/other")
    assert host.requests.health == []


def test_a_container_is_looked_up_and_its_processes_are_the_launchs(host):
    launch = host.launch(gpus=[0], launcher="container", container=Container(client=["docker"]))
    assert [record.id for record in host.requests.containers] == [launch.id]
    server = host.spawn("python3", host.init, leads=True, container="c" * 64)
    launch.ranks = [host.spawn("VLLM::EngineCore", server, container="c" * 64)]
    host.watcher.found_containers(launch.id, ["c" * 64])
    launch.load(9000).ready()
    host.run(60, each=lambda: pytest.fail("looked up again") if host.requests.containers else None)
    assert [member.role for member in launch.seen.members] == ["api_server", "engine_core"]
    host.end(launch.api)
    assert f"docker stop {'c' * 12}" in host.until("orphan", 40).cure


def test_a_start_that_is_stopped_is_cancelled(host):
    launch = host.launch().contexts()
    launch.log("KeyboardInterrupt: terminated", ECHO)
    launch.exit()
    assert ending(launch) == ("cancelled", None)
    assert host.opened == []


def test_a_start_that_outlasts_the_health_check_timed_out(host):
    launch = host.launch().contexts()
    host.run(120)
    launch.log(ECHO)
    launch.exit()
    assert ending(launch) == ("cancelled", "timeout")


def test_a_start_with_an_unexplained_error_failed(host):
    launch = host.launch().contexts()
    launch.log("AttributeError: no such thing", ECHO)
    launch.exit()
    assert ending(launch) == ("failed_start", "unknown")
    assert launch.seen.detail == "AttributeError: no such thing"


@pytest.mark.parametrize("delay", [0.1, 10])
def test_a_failed_starts_last_lines_may_come_after_its_processes_have_gone(host, delay):
    launch = host.launch().contexts()
    launch.exit()
    host.run(delay, step=0.1)
    assert "big" in host.requests.logs
    launch.log(OOM)
    assert (launch.seen.outcome, launch.seen.failed_allocation) == ("failed_start", GIB)


@pytest.mark.parametrize(("line", "cause"), [(OOM, "out_of_memory"), (CUDA_ERROR, "cuda_error")])
def test_an_engine_that_hangs_after_an_error_and_is_then_stopped_has_crashed(host, line, cause):
    launch = host.serve()
    launch.log(line)
    host.run(300)
    launch.stop()
    assert ending(launch) == ("crashed", cause)


def test_a_cuda_error_while_being_stopped_is_no_crash(host):
    launch = host.serve()
    host.show(big="stopping")
    launch.log(CUDA_ERROR)
    launch.exit()
    assert ending(launch) == ("stopped", None)


def test_an_error_that_the_engine_survived_is_no_crash(host):
    launch = host.serve()
    launch.log(OOM)
    for requests in (5, 9):
        host.watcher.engine_report(launch.id, EngineReport(requests=requests))
    launch.stop()
    assert ending(launch) == ("stopped", None)


def test_an_engine_that_goes_without_being_stopped_has_crashed(host):
    launch = host.serve()
    launch.exit()
    assert ending(launch) == ("crashed", "unknown")


def test_a_reload_is_a_stop(host):
    launch = host.serve()
    host.show(big="stopped")
    host.watcher.swap_states(None)
    launch.exit()
    assert ending(launch) == ("stopped", None)


def test_the_last_launchs_late_stop_is_not_this_ones(host):
    launch = host.launch()
    host.show(big="stopped")
    host.show(big="starting")
    assert launch.contexts().load(9000).ready().seen.gpus[0].peak == 9000 * MIB


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_history_of_earlier_launches_is_not_this_launchs_log(host, size):
    launch = host.launch(marked=False)
    history = f"{OOM}\nsidecar: launch 0\n{kv_line(5)}\n{OOM}\nLoading 5%sidecar: launch {launch.id}\n{kv_line(900)}\n"
    for _ in range(2):  # a reconnect repeats it all
        host.watcher.log_opened("big")
        for at in range(0, len(history), size):
            host.watcher.log_chunk("big", history[at : at + size].encode())
    launch.contexts().load(9000).ready().stop()
    assert (launch.seen.kv_tokens, launch.seen.outcome, len(launch.seen.lines)) == (900, "stopped", 1)


def test_a_log_whose_first_line_has_left_the_history_is_still_read(host):
    launch = host.serve()
    host.watcher.log_opened("big")
    launch.log(OOM)
    launch.exit()
    assert ending(launch) == ("crashed", "out_of_memory")


def test_a_dropped_first_line_does_not_give_the_log_to_the_launch_before(host):
    first = host.serve()
    first.stop()
    second = host.launch(marked=False).contexts()
    host.run(4)
    second.log(kv_line(700, second.core))
    second.load(9000).ready()
    assert (first.seen.kv_tokens, second.seen.kv_tokens) == (None, 700)


def test_secrets_of_the_leaders_environment_are_masked(host):
    launch = host.launch(env={"MY_TOKEN": "opensesame"})
    launch.log("OSError: the server said no to opensesame")
    launch.exit()
    host.tick()
    assert launch.seen.detail == "OSError: the server said no to ***"
    assert "opensesame" not in host.monitor.alerts()[0].message


def test_shares_add_up_and_show_what_the_tightest_card_costs(host):
    host.outsider(0, 1000, "Xorg", graphics=True)
    launch = host.launch().contexts(strays=300)
    launch.log("Model loading took 8.00 GiB", "Available KV cache memory: 10.00 GiB", kv_line(900))
    launch.load(19_000).ready()
    first, second = ({share.kind: share.bytes // MIB for share in gpu.shares} for gpu in host.watcher.gpus())
    own = {"weights": 8192, "kv": 10_240, "overhead": 568}
    assert first == own | {"stray": 900, "outsider": 1000, "free": 3100}
    assert second == own | {"idle": 1900, "free": 3100}
    launch.grow(2500, rank=1)
    host.tick()
    assert [[share.bytes // MIB for share in gpu.shares if share.kind == "idle"] for gpu in host.watcher.gpus()] == [
        [],
        [1900],
    ]
    models = host.watcher.models()
    assert (models["big"].state, models["big"].kv_tokens, models["small"].state) == ("ready", 900, "stopped")


def test_llama_swaps_unwrapped_child_is_adopted_with_its_own_part_of_the_log():
    host = ScriptedHost()
    command = ["vllm", "serve", "m", "--port", "5800", "--api-key", "opensesame"]
    host.configure(Entry(id="plain", argv=command, proxy="http://localhost:5800"))
    api = host.spawn("vllm", host.swap, leads=True, argv=["/v/bin/python3", "/v/bin/vllm", *command[1:]])
    host.show(plain="starting")
    assert host.watcher.take_requests().fast
    host.run(4)
    (record,) = host.store.open_launches()
    assert (record.model, record.wrapped, record.engine, record.leader.pid) == ("plain", False, "vllm", api)
    assert "opensesame" not in record.argv
    host.watcher.log_chunk("plain", f"{OOM}\n{kv_line(5)}\n{kv_line(900, api)}\n".encode())
    host.held[0, host.spawn("VLLM::EngineCore", api)] = 9000
    host.show(plain="ready")
    host.run(60)
    assert (host.watcher.models()["plain"].kv_tokens, host.opened) == (900, [])
    assert len(host.store.launches()) == 1


def test_a_model_is_known_by_its_port_with_no_llama_swap_to_ask():
    host = ScriptedHost()
    host.configure(Entry(id="scripted", argv=["./start.sh"], proxy="http://127.0.0.1:5801"))
    host.watcher.swap_states(None)
    api = host.spawn("vllm", host.init, leads=True, argv=["vllm", "serve", "m", "--port=5801"])
    host.held[0, host.spawn("VLLM::EngineCore", api)] = 9000
    host.outsider(0, 500)
    host.tick()
    assert [(record.model, record.leader.pid) for record in host.store.launches()] == [("scripted", api)]
    assert [poll.url for poll in host.requests.health] == ["http://127.0.0.1:5801/health"]
