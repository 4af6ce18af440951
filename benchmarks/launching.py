"""What the wrapper adds to a launch."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.bench import Bench
from benchmarks.host import Host, times_in
from benchmarks.report import Row, milliseconds
from sidecar.install.launcher import launcher_path
from sidecar.preflight.settle import POLL_SECONDS
from tests.support.processes import read_log, started, wait_for

MOST_INTERPRETER_STARTS = 10
MOST_WITH_COMPANIONS = 15
LONGEST_HANDOVER = 0.25
LINGER_SECONDS = 1.2


def measure_exec(bench: Bench) -> Iterator[Row]:
    host, runs = Host(bench, host_nvml=bench.host_nvml), bench.scaled(50)
    host.run("render")
    model = host.models[0]
    launcher = [launcher_path(str(host.state)), "--config", host.env["SIDECAR_CONFIG"], "--model", model, "--"]
    commands = {"engine": host.engine, "exec": host.wrapped(model), "launcher": launcher + host.engine}
    crowded = Host(bench, host_nvml=bench.host_nvml)
    crowded.mix({"groups": {"kept": {"persistent": True, "exclusive": False, "members": [model]}}})
    commands["shared"] = crowded.wrapped(model)
    hosts = dict.fromkeys(commands, host) | {"shared": crowded}
    for name in ("exec", "shared"):  # the first launch probes
        _time_to_start(hosts[name], commands[name])
    times: dict[str, list[float]] = {name: [] for name in ("python", *commands)}
    for _ in range(runs):
        began = time.monotonic()
        subprocess.run([bench.python, "-c", "pass"], env=host.env, check=True)
        times["python"].append(time.monotonic() - began)
        for name, command in commands.items():
            times[name].append(_time_to_start(hosts[name], command))
    host.check_planned(1 + 2 * runs)
    if not all(each.plan and each.plan.shares for each in crowded.launches()):
        raise RuntimeError("a launch with companions was given no share")
    python, engine = median(times["python"]), median(times["engine"])
    installed = "installed from a wheel into a clean venv, bytecode compiled" if bench.installs else "as installed here"
    method = (
        f"Time to the engine's first line, less that of the engine alone; medians of {runs} interleaved runs. "
        f"{host.gpus} GPUs of {host.nvml} through nvidia-ml-py, {len(host.models)} models, a settings file, "
        f"nothing to probe or wait for; {installed}."
    )
    for name, what, how in (
        ("exec", "`exec` to the engine's start", method),
        ("launcher", "The same through the launcher", "In the same runs, as a derived config starts it."),
        ("shared", "The same with companions", "In the same runs: it is persistent, so all other models are sized."),
    ):
        added = median(times[name]) - engine
        figure = f"{added / python:.1f} × ({milliseconds(added)} against {milliseconds(python)})"
        most = MOST_WITH_COMPANIONS if name == "shared" else MOST_INTERPRETER_STARTS
        yield Row(what, figure, f"at most {most} × `python -c pass`", added <= most * python, how)


def _time_to_start(host: Host, command: list[str]) -> float:
    env, began = host.env | {"STANDIN_BRIEF": "1"}, time.monotonic()
    done = subprocess.run(command, env=env, cwd=host.folder, capture_output=True, text=True, check=True)
    return times_in(done.stdout, "started")[0] - began


def measure_handover(bench: Bench) -> Iterator[Row]:
    host, runs = Host(bench), bench.scaled(12)
    delays = []
    with ExitStack() as stack:
        old, old_log = _launch(host, 0, runs, stack)
        for number in range(1, runs + 1):
            old.terminate()
            old.wait()
            old, log = _launch(host, number, runs, stack)
            delays.append(times_in(log, "started")[0] - max(times_in(old_log, "freed"), default=float("inf")))
            old_log = log
    host.check_planned(runs + 1)
    if min(delays) < 0:
        raise RuntimeError("an engine started before the old one's memory was free")
    yield Row(
        "From the old model's memory being free to the exec",
        f"{milliseconds(median(delays))}, at worst {milliseconds(max(delays))}",
        f"at most {milliseconds(LONGEST_HANDOVER)}",
        max(delays) <= LONGEST_HANDOVER,
        f"Median of {runs} swaps in which {host.ranks} workers outlive their server by {LINGER_SECONDS:g} s, "
        "from the last one's release to the new engine's first line.",
    )


def _launch(host: Host, number: int, runs: int, stack: ExitStack) -> tuple["subprocess.Popen[bytes]", Path]:
    log = host.folder / f"{number}.log"
    linger = LINGER_SECONDS + POLL_SECONDS * number / runs  # so that the release falls anywhere between two looks
    env, output = host.env | {"STANDIN_LINGER": str(linger)}, stack.enter_context(log.open("ab"))
    process = stack.enter_context(started(host.wrapped(host.models[number % 2]), env=env, stdout=output, stderr=output))
    wait_for(lambda: "startup complete" in read_log(log), "the engine")
    return process, log
