"""What the daemon costs while a model serves, and how it answers many clients."""

import asyncio
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import quantiles

from benchmarks.bench import Bench
from benchmarks.host import SAMPLE_INTERVAL, Host
from benchmarks.report import Row, Unmeasured, milliseconds
from benchmarks.usage import cpu_seconds, memory, memory_once, with_children
from sidecar.core.units import MIB
from sidecar.install.derived import DERIVED_NAME
from tests.support.daemon import Daemon
from tests.support.http import request
from tests.support.llama_swap import binary, running_llama_swap
from tests.support.processes import free_port, started, wait_for

MOST_CPU = 0.005
MOST_MEMORY = 60 * MIB
SCRAPE_SECONDS = 15
CLIENTS = 50
LONGEST_P99 = 0.05

_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def _serving(host: Host) -> Iterator[tuple[Daemon, str]]:
    """The daemon with a model that is ready, and that set-up in words."""
    model, llama_swap = host.models[0], binary()
    if host.host_nvml and not llama_swap:
        # The stand-in engine holds no real memory, so the daemon takes only llama-swap's word that it is ready.
        raise Unmeasured("with --host-nvml it needs llama-swap on PATH")
    host.run("render")
    with ExitStack() as stack:
        if llama_swap:
            swap = stack.enter_context(running_llama_swap(llama_swap, host.state / DERIVED_NAME, env=host.env))
        daemon = stack.enter_context(host.daemon())
        if llama_swap:
            request(f"{swap.url}/upstream/{model}/health")
        else:
            stack.enter_context(started(host.wrapped(model), env=host.env, **_QUIET))
        daemon.until(lambda: daemon.model(model)["state"] == "ready", "the model")
        serving = f"a tp {host.ranks} stand-in engine serving {'under' if llama_swap else 'without'} llama-swap"
        yield daemon, f"{host.gpus} GPUs of {host.nvml}, {len(host.models)} models, {serving}"


def measure_daemon(bench: Bench) -> Iterator[Row]:
    host, seconds = Host(bench, host_nvml=bench.host_nvml), bench.scaled(60, least=2)
    with ExitStack() as stack:
        daemon, setting = stack.enter_context(_serving(host))
        servers, lack = {daemon.url: daemon.process.pid}, ""
        try:
            servers |= _start_exporter(bench, host, stack)
        except Unmeasured as reason:
            lack = str(reason)
        daemon.metric("sidecar_samples_total")  # the first scrape loads a library; the exporter has had its own
        time.sleep(bench.scaled(6, least=2))  # a start is sampled faster
        families = [with_children(pid) for pid in servers.values()]
        before, began = [cpu_seconds(pids) for pids in families], time.monotonic()
        for passed in range(0, seconds, SCRAPE_SECONDS):
            if any(request(f"{url}/metrics")[0] != 200 for url in servers):
                raise RuntimeError("a scrape failed")
            time.sleep(min(SCRAPE_SECONDS, seconds - passed))
        spent = [cpu_seconds(pids) - earlier for pids, earlier in zip(families, before, strict=True)]
        cpu = [each / (time.monotonic() - began) for each in spent]
        rss, pss = [memory([pid]) for pid in families[0]], memory(families[0], "Pss")
        once = memory_once(families[0])
        theirs = f"{cpu[1]:.2%} of a core, and {memory(families[1]) / MIB:.0f} MiB" if not lack else ""
    method = f"Daemon and sampler over {seconds} s; {setting}; a sample every {SAMPLE_INTERVAL:g} s, "
    method += f"a scrape every {SCRAPE_SECONDS} s."
    yield Row("The daemon's CPU", f"{cpu[0]:.2%} of a core", f"under {MOST_CPU:.1%}", cpu[0] < MOST_CPU, method)
    yield Row(
        "The daemon's memory",
        f"{sum(rss) / MIB:.1f} MiB ({' + '.join(f'{each / MIB:.1f}' for each in rss)}); "
        f"{once / MIB:.1f} MiB with shared pages counted once; PSS {pss / MIB:.1f} MiB",
        f"under {MOST_MEMORY // MIB} MiB",
        sum(rss) < MOST_MEMORY,
        "RSS of daemon and sampler at the end. The result is for their sum, in which shared pages count twice.",
    )
    what, target = "`nvitop-exporter`", "more CPU than the daemon"
    if lack:
        yield Row(what, "", target, None, lack)
    else:
        yield Row(what, theirs, target, cpu[0] < cpu[1], "At the same time, on the same GPUs, at the same intervals.")


def _start_exporter(bench: Bench, host: Host, stack: ExitStack) -> dict[str, int]:
    """Its PID, by its URL."""
    port = free_port()
    options = ["--hostname", "localhost", "--bind-address", "127.0.0.1", "--port", port, "--interval", SAMPLE_INTERVAL]
    process = stack.enter_context(started([bench.exporter, *options], env=host.env, **_QUIET))
    url = f"http://127.0.0.1:{port}"
    wait_for(lambda: process.poll() is not None or "gpu_memory_used_MiB{" in request(f"{url}/metrics")[1], "nvitop")
    if process.poll() is not None:
        raise Unmeasured(f"it ended with status {process.returncode}")
    return {url: process.pid}


def measure_status(bench: Bench) -> Iterator[Row]:
    host, seconds = Host(bench), bench.scaled(16, least=2)
    with _serving(host) as (daemon, setting):
        time.sleep(bench.scaled(3))
        first, began = daemon.metric("sidecar_samples_total"), time.monotonic()
        latencies, oldest = asyncio.run(_crowd(daemon.port, began + seconds))
        due = int((time.monotonic() - began) / SAMPLE_INTERVAL)
        taken = int(daemon.metric("sidecar_samples_total") - first)
    missed = max(due - taken, round(oldest / SAMPLE_INTERVAL) - 1, 0)
    p99 = quantiles(latencies, n=100)[-1]
    yield Row(
        f"`/status` under {CLIENTS} clients",
        f"p99 {milliseconds(p99)} at {len(latencies) / seconds:,.0f}/s; {missed} of {due} samples missed",
        f"p99 under {milliseconds(LONGEST_P99)}, no sample missed",
        p99 < LONGEST_P99 and not missed,
        f"Each client asks again as soon as it has its answer, for {seconds} s; {setting}.",
    )


async def _crowd(port: int, until: float) -> tuple[list[float], float]:
    """Each answer's latency, and the greatest age of a sample in any of them."""
    latencies: list[float] = []
    ages: list[float] = []

    async def client() -> None:
        """By hand, since an HTTP library would cost more than the server does."""
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            while (began := time.monotonic()) < until:
                writer.write(b"GET /status HTTP/1.1\r\nHost: localhost\r\n\r\n")
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(_field(rb"(?s)^HTTP/1.1 200 .*Content-Length: (\d+)", head)))
                latencies.append(time.monotonic() - began)
                ages.append(float(_field(rb'"sample_age":([\d.]+)', body)))

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return latencies, max(ages)


def _field(pattern: bytes, text: bytes) -> bytes:
    if not (found := re.search(pattern, text)):
        raise RuntimeError(f"the daemon answered {text[:200]!r}")
    return found[1]
