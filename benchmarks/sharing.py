"""Whether random hosts serve all their models, in several orders, unaided and through `sidecar exec`."""

import http.client
import json
import random
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.bench import STANDINS, Bench, clean_env
from benchmarks.report import Row
from sidecar.core.units import GIB, KIB, MIB
from sidecar.sim.gguf import write_llama
from sidecar.sim.gpus import Card
from sidecar.sim.host import H100, RTX_3090, SimHost, card
from tests.support.processes import free_ports

HOSTS = 200
SPARE = 512 * MIB  # a model, on each of its cards
LEAST_USE = 0.9

CARDS = (RTX_3090, RTX_3090, card(15.6), card(31.4), card(47.4), H100)
VLLM_VERSIONS = ("0.8.5", "0.10.2", "0.20.2", "0.35.0")
ENGINES = (*VLLM_VERSIONS, "0.20.2", "0.35.0", "sglang", "llama.cpp", "llama.cpp", "llama.cpp")
TOKEN_BYTES = 128 * KIB  # over all ranks
AUTOMATIC_LENGTH = 8192
_LIGHTEST = 300 * MIB
_MIXED_CARDS = 0.4  # of the hosts with several, whose second card is of another size


class Model(NamedTuple):
    name: str
    engine: str
    gpus: list[int]
    weights: int  # on each card, like the next two
    activations: int
    growth: int  # under load
    length: int | None  # None leaves it to llama.cpp
    value: float | None
    all_layers: bool  # llama.cpp's `-ngl 99`

    def need(self, card: Card) -> int:
        cache = (self.length or AUTOMATIC_LENGTH) * TOKEN_BYTES // len(self.gpus)
        context = card.context + card.nccl * (len(self.gpus) > 1)
        return context + self.weights + self.activations + cache + self.growth

    def margin(self, card: Card, smallest: Card) -> int:
        """What the engine insists on leaving free when it starts last, beyond its need."""
        budget = self.need(card) - card.context - self.growth
        if self.engine == "sglang":
            kept = int((budget - self.activations) * (1 / (self.value or 1) - 1)) - self.activations
        elif self.engine == "0.8.5":
            kept = int((1 - (self.value or 0.9)) * card.total)
        elif self.engine in ("0.10.2", "0.20.2"):  # it checks for the same fraction of each card
            kept = int(budget * (card.total / smallest.total - 1))
        else:
            kept = GIB * (self.engine == "0.35.0" or (self.engine == "llama.cpp" and not self.all_layers))
        return max(0, kept - self.growth)


class Host(NamedTuple):
    seed: int
    cards: list[Card]
    desktop: int  # on GPU0
    models: list[Model]
    router: str
    orders: list[tuple[Model, ...]]

    def spare_on(self, gpu: int) -> float:
        """For each model on the card, once all have their needs."""
        here, card = [model for model in self.models if gpu in model.gpus], self.cards[gpu]
        margin = max(model.margin(card, self.smallest_of(model)) for model in here)
        return (card.total - self.desktop * (gpu == 0) - sum(model.need(card) for model in here) - margin) / len(here)

    def smallest_of(self, model: Model) -> Card:
        return min((self.cards[gpu] for gpu in model.gpus), key=lambda card: card.total)

    @property
    def tightest(self) -> int:
        return min({gpu for model in self.models for gpu in model.gpus}, key=self.spare_on)

    @property
    def spare(self) -> float:
        return self.spare_on(self.tightest)


def draw_host(seed: int) -> Host:
    """Two models at least share GPU0, and their needs come to between a third of a card and more than all of it."""
    draw = random.Random(seed)
    kind, cards, count = draw.choice(CARDS), draw.choice((1, 1, 1, 2, 2, 3, 4, 6, 8)), draw.randint(2, 4)
    models = []
    for number in range(count):
        engine = draw.choice(ENGINES)
        is_llama = engine == "llama.cpp"
        ranks = 1 if is_llama else draw.choice([each for each in (1, 2, 4, 8) if each <= cards])
        first = 0 if number < 2 else draw.randrange(cards // ranks) * ranks
        value = draw.choice((0.8, 0.85) if engine == "sglang" else (None, None, 0.9, 0.85))
        models.append(
            Model(
                name=f"model-{number}",
                engine=engine,
                gpus=list(range(first, first + ranks)),
                weights=0,
                activations=(200 if is_llama else 600) * MIB,
                growth=0 if is_llama else draw.randint(200, 850) * MIB,
                length=draw.choice((None, None, 4096, 16384) if is_llama else (4096, 8192, 8192, 16384)),
                value=None if is_llama else value,
                all_layers=draw.random() < 0.6,
            )
        )
    parts, filled = [draw.uniform(0.1, 1) for _ in models], draw.uniform(0.33, 1.05) * kind.total
    crowd = max(sum(parts[at] for at, model in enumerate(models) if gpu in model.gpus) for gpu in range(cards))
    models = [
        model._replace(weights=max(_LIGHTEST, int(filled * part / crowd - model.need(kind))) // MIB * MIB)
        for model, part in zip(models, parts, strict=True)
    ]
    desktop = draw.choice((0, 0, 0, 400, 900, 1800)) * MIB
    orders = [tuple(models), tuple(reversed(models))]
    if count > 2:
        orders.append(tuple(models[1:] + models[:1]))
    router, kinds = draw.choice(("group", "matrix", "persistent")), [kind] * cards
    if cards > 1 and draw.random() < _MIXED_CARDS:
        kinds[1] = draw.choice([each for each in CARDS if each != kind])
    return Host(seed, kinds, desktop, models, router, orders)


class Run(NamedTuple):
    started: int  # of the models in the order, up to the first that did not, or that its own load ended
    serves: bool
    use: float  # of the tightest card, after the load
    log: str


class Outcome(NamedTuple):
    host: Host
    unaided: list[Run]  # one for each trial
    aided: list[Run]

    @property
    def is_worse(self) -> bool:
        pairs = zip(self.unaided, self.aided, strict=True)
        return any(aided.started < unaided.started or aided.serves < unaided.serves for unaided, aided in pairs)


def serves(runs: Sequence[Run]) -> bool:
    return all(run.serves for run in runs)


class Engines:
    """An installation for each engine, all with the one stand-in as their program."""

    def __init__(self, folder: Path) -> None:
        self.programs: dict[str, list[str]] = {}
        for engine in dict.fromkeys(ENGINES):
            sim = SimHost(folder / engine, [RTX_3090], engine if engine in VLLM_VERSIONS else "0.20.2")
            program = sim.vllm.with_name({"sglang": "sglang", "llama.cpp": "llama-server"}.get(engine, "vllm"))
            program.write_text(f"#!{sim.python}\n{(STANDINS / 'sharing_engine.py').read_text()}")
            program.chmod(0o755)
            if engine == "sglang":
                (info := sim.site / "sglang-1.0.1.dist-info").mkdir()
                (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sglang\nVersion: 1.0.1\n")
            self.programs[engine] = [str(program), *["serve"] * (engine != "llama.cpp")]

    def entry(self, model: Model, sim: SimHost, port: int) -> tuple[list[str], dict[str, str]]:
        """The model's command and environment. It also writes the model's files."""
        ranks, flags = len(model.gpus), dict[str, object]()
        if model.engine == "llama.cpp":
            path = write_llama(sim.folder / f"{model.name}.gguf", model.weights, 32, 131072)
            flags = {"-m": path, "-c": model.length, "-ngl": 99 if model.all_layers else None}
        else:
            path = sim.model(model.name, ranks * model.weights / MIB, context=32768)
            names = ("--model", "--tensor-parallel-size", "--max-model-len", "--gpu-memory-utilization")
            if model.engine == "sglang":
                names = ("--model-path", "--tp-size", "--context-length", "--mem-fraction-static")
            flags = dict(zip(names, (path, ranks, model.length, model.value), strict=True))
        words = [str(word) for pair in (flags | {"--port": port}).items() if pair[1] is not None for word in pair]
        sizes = (model.engine, model.weights, TOKEN_BYTES // ranks, model.activations, model.growth)
        env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, model.gpus)), "STANDIN_MODEL": " ".join(map(str, sizes))}
        return self.programs[model.engine] + words, env


def _routing(host: Host) -> dict[str, object]:
    names = [model.name for model in host.models]
    if host.router == "matrix":
        return {"matrix": {"sets": {"all": " & ".join(names)}}}
    if host.router == "group":
        return {"groups": {"all": {"swap": False, "members": names}}}
    return {"groups": {"kept": {"swap": False, "exclusive": False, "persistent": True, "members": names[1:]}}}


def try_host(host: Host, engines: Engines, sidecar: list[str], folder: Path) -> Outcome:
    """Each order is a first launch: there is no daemon, probe or record."""
    first_port = free_ports(len(host.models))
    ports = {model.name: port for port, model in enumerate(host.models, first_port)}
    with SimHost(folder, host.cards) as sim:
        if host.desktop:
            sim.hold(0, host.desktop / MIB, name="Xorg", graphics=True)
        entries = {model.name: engines.entry(model, sim, ports[model.name]) for model in host.models}
        models = {
            name: {
                "cmd": shlex.join(argv),
                "env": [f"{key}={value}" for key, value in env.items()],
                "proxy": f"http://127.0.0.1:{ports[name]}",
            }
            for name, (argv, env) in entries.items()
        }
        (folder / "llama-swap.yaml").write_text(json.dumps({"models": models, **_routing(host)}))
        (folder / "settings.yaml").write_text("swap_config: llama-swap.yaml\nprobe: false\n")
        base = clean_env() | sim.seams | {"SIDECAR_CONFIG": str(folder / "settings.yaml")}
        base["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # without it, a launch on unequal cards is passed through

        def run(number: int, order: Sequence[Model], loads_at_once: bool, *, aided: bool) -> Run:
            state, log = {"SIDECAR_STATE_DIR": str(folder / f"state-{number}")}, ""
            with ExitStack() as stack:
                for started, model in enumerate(order):
                    argv, env = entries[model.name]
                    prefix = [*sidecar, "exec", "--model", model.name, "--"] * aided
                    log += (said := _start(prefix + argv, base | state | env, stack))
                    if not said.endswith("ready\n") or (loads_at_once and not _load(ports[model.name])):
                        return Run(started, False, 0, log)
                answers = [_load(port) for port in ports.values()]
                return Run(
                    len(answers), all(answers), 1 - sim.gpus.free(host.tightest) / host.cards[host.tightest].total, log
                )

        # Preloaded models all start before any load. One that a request starts has grown before the next one starts.
        trials = list(enumerate(product(host.orders, (False, True))))
        return Outcome(host, *([run(at, *trial, aided=aided) for at, trial in trials] for aided in (False, True)))


def _start(command: list[str], env: dict[str, str], stack: ExitStack) -> str:
    """Its output, until it is ready or has ended."""
    process = subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    said = ""
    for line in process.stdout or ():
        said += line
        if line == "ready\n":
            break
    return said


def _load(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST", "/v1/completions")
        return connection.getresponse().status == 200
    return False


def outcomes(seeds: Sequence[int], sidecar: list[str], folder: Path) -> Iterator[Outcome]:
    engines = Engines(folder / "engines")
    for seed in seeds:
        yield try_host(draw_host(seed), engines, sidecar, folder / "host")
        shutil.rmtree(folder / "host")


def measure_sharing(bench: Bench) -> Iterator[Row]:
    tried = list(outcomes(range(bench.scaled(HOSTS, least=2)), bench.sidecar, bench.scratch()))
    fitting = [each for each in tried if each.host.spare >= SPARE]
    missed = [each.host for each in fitting if not serves(each.aided)]
    misses = ", ".join(f"{host.seed} ({host.spare / MIB:.0f} MiB)" for host in missed)
    yield Row(
        f"Hosts that fit with {SPARE // MIB} MiB a model to spare, and serve in every order",
        f"{len(fitting) - len(missed)} of {len(fitting)}; unaided, {sum(serves(each.unaided) for each in fitting)}",
        "all",
        not missed,
        f"{len(tried)} seeded hosts of 1 to 8 simulated cards, some unequal or with a desktop, and 2 to 4 models on "
        "stand-ins for "
        f"vLLM {', '.join(VLLM_VERSIONS)}, SGLang and llama.cpp. Each is started in 2 or 3 orders through "
        "`sidecar exec`, as a first launch with no probe. Each order runs twice: the models are loaded at the end, "
        "or each before the next starts. A host's need includes the largest margin "
        f"that one of its engines keeps.{f' Seeds that missed, with their spare memory: {misses}.' * bool(missed)}",
    )
    use = median([run.use for each in fitting for run in each.aided if run.serves] or [0])
    method = "The median over those starts, after the load."
    yield Row("Their tightest card in use", f"{use:.1%}", f"at least {LEAST_USE:.0%}", use >= LEAST_USE, method)
    worse = [each.host.seed for each in tried if each.is_worse]
    served = (sum(serves(each.aided) for each in tried), sum(serves(each.unaided) for each in tried))
    yield Row(
        "Hosts on which an order gets less far than unaided",
        f"{len(worse)} of {len(tried)}",
        "none",
        not worse,
        f"All hosts, those that do not fit included; {served[0]} serve with the sidecar and {served[1]} without."
        + f" Seeds: {', '.join(map(str, worse))}." * bool(worse),
    )
