"""A host that exists only as a script, so that the watcher can be taken through days in a moment. Sizes are MiB."""

import json
import re
from itertools import count
from pathlib import Path

from sidecar.core.launches import Command
from sidecar.core.readings import GpuReading, GpuUse, Process, ProcessId, Reading
from sidecar.core.records import LaunchRecord
from sidecar.core.settings import Settings
from sidecar.core.units import MIB
from sidecar.diagnosis.alerts.monitor import AlertMonitor
from sidecar.diagnosis.cures import Since
from sidecar.state.store import Store
from sidecar.swap.config import Entry, SwapConfig
from sidecar.watch.processes import System
from sidecar.watch.watcher import Watcher

RECORDED = Path(__file__).parents[1] / "data" / "launches"
EPOCH = 1_800_000_000


class ScriptedSystem(System):
    def __init__(self):
        self.boot_id = "first"
        self.table = {}
        self.commands = {}
        self.signals = []

    def boot(self):
        return self.boot_id

    def is_alive(self, process):
        return process.pid in self.table and self.table[process.pid].id == process

    def process(self, pid):
        return self.table.get(pid)

    def command(self, pid):
        return self.commands.get(pid) or Command(argv=[], env={}, cwd="/")

    def children(self, pid):
        return [each for each in self.table.values() if each.ancestors and each.ancestors[0].pid == pid]

    def listening_ports(self, pid):
        return set()

    def open_output(self, process):
        return None

    def send(self, process, number):
        self.signals.append((process.pid, number.name))


class ScriptedHost:
    def __init__(self, cards=1, total=24_000, store=None, **settings):
        self.totals = [total] * cards
        self.store = store or Store(None)
        self.settings = Settings(**settings)
        self.system = ScriptedSystem()
        self.now = 1000.0
        self.held = {}  # by GPU and PID
        self.graphics = set()
        self.unlisted = [0] * cards
        self.lost, self.error = set(), None
        self.config = self.states = None
        self.changes = []
        self.since = Since()  # what a dry run after a failure finds
        self._pids = count(100)
        self.init = self.spawn("systemd", parent=None)
        self.swap = self.spawn("llama-swap", self.init)
        self.restart()

    def restart(self):
        self.watcher = Watcher(self.store, self.settings, self.system)
        self.monitor = AlertMonitor(self.store)
        self.watcher.configure(self.settings, self.config)
        self.watcher.swap_process(self.swap)
        self.tick(0.1)

    def configure(self, *entries, health_timeout=120):
        models = {each.id: each for each in (Entry(id=one) if isinstance(one, str) else one for one in entries)}
        self.config = SwapConfig(
            models=models, health_timeout=health_timeout, api_keys=[], routing=None, warnings=[], files=[]
        )
        self.watcher.configure(self.settings, self.config)
        self.show(**dict.fromkeys(models, "stopped"))

    def show(self, **states):
        """llama-swap's states change."""
        self.states = (self.states or {}) | states
        self.watcher.swap_states(self.states)

    def spawn(self, name, parent, *, pid=None, leads=False, argv=(), env=None, container=None):
        pid, above = pid or next(self._pids), self.system.table.get(parent)
        group = above.group if above and not leads else pid
        ancestors = (above.id, *above.ancestors) if above else ()
        self.system.table[pid] = Process(ProcessId(pid, self.now), name, group, ancestors, container)
        self.system.commands[pid] = Command(argv=list(argv), env=env or {}, cwd="/")
        return pid

    def end(self, *pids):
        table = self.system.table
        for pid in pids:
            gone = table.pop(pid).id
            del self.system.commands[pid]
            self.held = {place: size for place, size in self.held.items() if place[1] != pid}
            for each in [each for each in table.values() if gone in each.ancestors]:
                ancestors = (*each.ancestors[: each.ancestors.index(gone)], table[self.init].id)
                table[each.id.pid] = Process(each.id, each.name, each.group, ancestors, each.container)

    def outsider(self, gpu, mib, name="python", graphics=False):
        pid = self.spawn(name, self.init, leads=True)
        self.held[gpu, pid] = mib
        if graphics:
            self.graphics.add(pid)
        return pid

    def reading(self):
        gpus = []
        for index, total in enumerate(self.totals):
            sizes = {pid: size for (gpu, pid), size in self.held.items() if gpu == index}
            free = total - sum(sizes.values()) - self.unlisted[index]
            uses = [GpuUse(pid, int(size * MIB), pid in self.graphics) for pid, size in sizes.items()]
            card = GpuReading(index=index, uuid=f"GPU-{index}", name="Card", total=0, free=0, error="it is lost")
            if index not in self.lost:
                card.total, card.free, card.uses, card.error = int(total * MIB), int(free * MIB), uses, None
            gpus.append(card)
        if self.error:
            return Reading(time=EPOCH + self.now, uptime=self.now, error=self.error)
        users = {pid: self.system.table[pid] for _, pid in self.held if pid in self.system.table}
        return Reading(time=EPOCH + self.now, uptime=self.now, gpus=gpus, processes=users)

    def tick(self, seconds=2.0):
        self.now += seconds
        self.monitor.update(self.watcher.observe(self.reading()))
        self.requests = self.watcher.take_requests()
        self.changes += self.monitor.take_changes()
        for record in self.monitor.failed_launches.take_requests():
            self.monitor.failed_launches.answer(record, self.since)

    def run(self, seconds, step=2.0, each=None):
        for _ in range(round(seconds / step)):
            if each:
                each()
            self.tick(step)

    def until(self, kind, seconds, step=2.0, each=None):
        """The alert of that kind, which must open within `seconds`."""
        deadline = self.now + seconds
        while not (found := [alert for alert in self.monitor.alerts() if alert.kind == kind]):
            assert self.now + step <= deadline, f"no {kind} alert within {seconds} s"
            self.run(step, step, each)
        return found[0]

    @property
    def opened(self):
        """The kind of every alert that has ever opened."""
        return [alert.kind for alert in self.changes if alert.closed is None]

    @property
    def open(self):
        return [alert.kind for alert in self.monitor.alerts()]

    def launch(self, model="big", gpus=None, **options):
        return ScriptedLaunch(self, model, list(range(len(self.totals))) if gpus is None else gpus, **options)

    def serve(self, model="big", mib=20_000, gpus=None, **options):
        return self.launch(model, gpus, **options).contexts().load(mib).ready()


class ScriptedLaunch:
    """A wrapped vLLM: an API server, an engine core, and a worker for each card if there are several."""

    def __init__(self, host, model, gpus, *, names=None, env=None, pid=None, marked=True, **fields):
        self.host, self.model, self.gpus = host, model, gpus
        self.names = names or [f"VLLM::Worker_TP{rank}" for rank in range(len(gpus))] * (len(gpus) > 1)
        if host.states is not None:
            host.show(**{model: "starting"})
        self.api = host.spawn("vllm", host.swap, leads=True, env=env, pid=pid)
        self.core, self.ranks = None, []
        self.record = LaunchRecord(
            model=model,
            time=EPOCH + host.now,
            boot=host.system.boot(),
            began=host.now,
            launched=host.now,
            leader=host.system.table[self.api].id,
            group=self.api,
            gpus=gpus,
            **{"engine": "vllm", "launcher": "native", "url": f"http://127.0.0.1:{self.api}"} | fields,
        )
        self.id = host.store.add_launch(self.record)
        host.watcher.reload()
        host.tick(0.1)
        if marked:
            self.log(f"sidecar: launch {self.id} of {model}")

    @property
    def seen(self):
        """As the store has it, which is all that the planner gets."""
        return self.host.store.launch(self.id).seen

    def log(self, *lines):
        self.host.watcher.log_chunk(self.model, "".join(f"{line}\n" for line in lines).encode())

    def fork(self):
        if not self.core:
            self.core = self.host.spawn("VLLM::EngineCore", self.api)
            self.ranks = [self.host.spawn(name, self.core) for name in self.names] or [self.core]
        return self

    def hold(self, mib):
        for gpu, pid in zip(self.gpus, self.ranks, strict=True):
            self.host.held[gpu, pid] = mib

    def grow(self, mib, rank=None):
        for place in zip(self.gpus, self.ranks, strict=True):
            if rank is None or place[1] == self.ranks[rank]:
                self.host.held[place] += mib

    def contexts(self, mib=400, strays=0):
        self.fork()
        if strays:
            self.host.held |= {(self.gpus[0], pid): strays for pid in (self.api, self.core, *self.ranks)}
        self.hold(mib)
        self.host.tick(0.1)
        return self

    def load(self, mib):
        self.hold(mib)
        self.host.tick(5)
        return self

    def ready(self):
        self.host.watcher.health_answer(self.id, True)
        if self.host.states is not None:
            self.host.show(**{self.model: "ready"})
        self.host.tick(0.1)
        return self

    def exit(self):
        self.host.end(*(pid for pid in {self.api, self.core, *self.ranks} if pid in self.host.system.table))
        if self.host.states is not None:
            self.host.show(**{self.model: "stopped"})

    def stop(self):
        if self.host.states is not None:
            self.host.show(**{self.model: "stopping"})
        self.exit()
        self.host.run(4)


def replay(name):
    """Takes a watcher through a launch that was recorded on a real GPU. Returns the host and the launch."""
    case = json.loads((RECORDED / f"{name}.json").read_text())
    text = (RECORDED / f"{name}.log").read_text()
    marks, total = case["marks"], (case["total_bytes"] - case["reserved_bytes"]) / MIB
    host = ScriptedHost(total=total)
    host.configure("m")
    speakers = {int(pid): who for who, pid in re.findall(r"\((\w+) pid=(\d+)\)", text)}
    api = next(pid for pid, who in speakers.items() if who == "APIServer")
    for pid in {int(pid) for sample in case["samples"] for pid in sample["procs"]} - speakers.keys():
        host.spawn("python3", host.init, pid=pid, leads=True)

    def show(sample):
        host.held = {(0, int(pid)): size for pid, size in sample["procs"].items() if int(pid) in host.system.table}
        host.unlisted = [max(0, total - sample["free"] - sum(sample["procs"].values()))]

    show(case["samples"][0])
    host.tick()
    launch = host.launch("m", pid=api, argv=case["args"])
    launch.core = host.spawn(
        "VLLM::EngineCore", api, pid=next(pid for pid in speakers if speakers[pid] == "EngineCore")
    )
    launch.ranks = [
        host.spawn(f"VLLM::{who}", launch.core, pid=pid) for pid, who in speakers.items() if "Worker" in who
    ]
    start, found, rest = text.partition("Application startup complete.\n")
    end = (marks.get("exited") or marks["released"])["t"]
    events = [(sample["t"], lambda sample=sample: show(sample)) for sample in case["samples"]]
    if "ready" in marks:
        events.append((marks["ready"]["t"], lambda: (launch.log(start + found), host.show(m="ready"))))
    events.append((end - 0.01, lambda: launch.log(rest if "ready" in marks else text)))
    if name == "sleep-orphan":
        events.append((marks["awake"]["t"] + 0.5, lambda: (host.end(api), host.show(m="stopped"))))
        events = [event for event in events if event[0] < end]
    else:
        events.append((end, launch.exit))
    events.sort(key=lambda event: event[0])
    while events:
        while events and events[0][0] <= host.now - launch.record.began:
            events.pop(0)[1]()
        host.tick(0.125)
    host.run(20)
    return host, launch
