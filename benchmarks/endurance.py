"""Whether memory, open files and the database stay bounded."""

import multiprocessing
import os
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.host import Host
from benchmarks.report import Row
from benchmarks.usage import BOUNDED, Holdings, course_text, holdings, is_bounded, with_children
from sidecar.state.store import Store
from tests.support.processes import started
from tests.support.scripted_host import ScriptedHost

# Few enough for each one's history to be full by the middle. With fewer, a launch would spend its time waiting
# for the daemon's verdict on the same model's last one.
SWAPPED_MODELS = 10
SWAPS_A_DAY = 36
SCRIPTED_INTERVAL = 60  # seconds between samples; the default of 2 would make the month take minutes
DAY = 86_400


def measure_swaps(bench: Bench) -> Iterator[Row]:
    host, swaps = Host(bench, models=SWAPPED_MODELS, ranks=2), bench.scaled(1000, least=4)
    course, began = [], time.monotonic()
    with host.daemon() as daemon:
        for number in range(1, swaps + 1):
            _serve_briefly(host, host.models[number % SWAPPED_MODELS])
            if number in (1, swaps // 2, swaps):
                daemon.until(lambda: all(each.seen.ended for each in host.launches()), "the launches to be closed")
                course.append(holdings(with_children(daemon.process.pid), host.state))
    host.check_planned(swaps)
    yield Row(
        f"{swaps:,} swaps",
        course_text(course),
        BOUNDED,
        is_bounded(*course[1:]),
        f"Daemon and sampler after the first, the middle and the last swap. Real `exec` launches of {SWAPPED_MODELS} "
        f"stand-in models, each stopped as soon as it listens, in {time.monotonic() - began:.0f} s; "
        f"{len(host.launches())} stay on record. The database includes its write-ahead log.",
    )


def _serve_briefly(host: Host, model: str) -> None:
    launch = started(host.wrapped(model), env=host.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with launch as engine, engine.stdout as output:
        if not any(b"startup complete" in line for line in output):
            raise RuntimeError("an engine did not start")
        engine.terminate()
        output.read()  # it ends when the workers have let go


def measure_month(bench: Bench) -> Iterator[Row]:
    days = bench.scaled(30, least=2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # its memory is the watcher's alone
        course, counts = fresh.submit(_live_through, days, bench.scratch()).result()
    yield Row(
        f"{days} simulated days",
        course_text(course),
        BOUNDED,
        is_bounded(*course[1:]),
        f"The watcher and its database on a scripted host of 8 GPUs, after the first, the middle and the last day. "
        f"A sample every {SCRIPTED_INTERVAL} s; one model serves throughout, beside {counts['swaps']:,} swaps "
        f"and {counts['alerts']:,} alerts.",
    )


def _live_through(days: int, state: Path) -> tuple[list[Holdings], Counter[str]]:
    host = ScriptedHost(cards=8, store=Store(str(state)))
    models = [f"model-{number}" for number in range(SWAPPED_MODELS)]
    host.configure("resident", *models)
    host.serve("resident", gpus=[4, 5, 6, 7])
    course, counts = [], Counter[str]()
    for day in range(1, days + 1):
        for number in range(SWAPS_A_DAY):
            launch = host.serve(models[number % SWAPPED_MODELS], gpus=[0, 1, 2, 3])
            host.run(DAY / SWAPS_A_DAY / 2, SCRIPTED_INTERVAL)
            intruder = host.outsider(0, 2000) if number % 6 == 0 else None
            host.run(DAY / SWAPS_A_DAY / 2, SCRIPTED_INTERVAL)
            if intruder:
                host.end(intruder)
            launch.stop()
            counts.update(swaps=1, alerts=len(host.opened))
            host.changes.clear()
            host.watcher.take_notes()
            host.store.prune(host.settings.keep_days)
        course += [holdings([os.getpid()], state)] * (1, days // 2, days).count(day)
    return course, counts
