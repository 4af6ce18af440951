"""How the commands' time grows with the number of models and of their combinations."""

import json
import time
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.host import Host
from benchmarks.report import Row

MOST_GROWTH = 10  # for ten times the models
LONGEST_PLAN = 1.0
COMMANDS = {"Loading": ("models", "--json"), "Planning": ("plan", "--json", "--no-probe")}


def measure_scaling(bench: Bench) -> Iterator[Row]:
    few, runs = bench.scaled(100, least=2), bench.scaled(3)
    hosts = [Host(bench, models=count) for count in (1, few, 10 * few)]
    for name, arguments in COMMANDS.items():
        sample_loop = [[_time(host, arguments) for host in hosts] for _ in range(runs)]
        one, small, large = map(min, zip(*sample_loop, strict=True))
        yield Row(
            f"{name} {few:,} and {10 * few:,} models",
            f"{small:.2f} s and {large:.2f} s; one model takes {one:.2f} s",
            f"linear: at most {MOST_GROWTH} × as long",
            large <= MOST_GROWTH * small,
            f"The whole of `sidecar {' '.join(arguments)}`, best of {runs}; tp {hosts[0].ranks} entries.",
        )


def measure_combinations(bench: Bench) -> Iterator[Row]:
    count, runs = bench.scaled(50, least=2) * 2, bench.scaled(5)
    names = [f"model-{number}" for number in range(count)]
    pairs = " & ".join(f"({first} | {second})" for first, second in zip(names[::2], names[1::2], strict=True))
    routings: dict[str, dict[str, object]] = {
        "one of them persistent": {"groups": {"kept": {"persistent": True, "members": names[:1]}}},
        f"in a matrix of 2^{count // 2} combinations": {"matrix": {"sets": {"pairs": pairs}}},
    }
    for name, routing in routings.items():
        host = Host(bench, models=count, ranks=1)
        host.mix(routing)
        seconds = min(_time(host, COMMANDS["Planning"]) for _ in range(runs + 1))
        yield Row(
            f"Planning {count} mixed models, {name}",
            f"{seconds:.2f} s",
            f"under {LONGEST_PLAN:g} s",
            seconds < LONGEST_PLAN,
            f"The whole of `sidecar plan --json --no-probe`, best of {runs + 1}; vLLM and llama.cpp on shared cards.",
        )


def _time(host: Host, arguments: tuple[str, ...]) -> float:
    began = time.monotonic()
    output = host.run(*arguments)
    seconds = time.monotonic() - began
    if len(json.loads(output)["models"]) != len(host.models):
        raise RuntimeError(f"`sidecar {arguments[0]}` left out models")
    return seconds
