"""Which process is which model, on a scripted process table: the shapes that real processes cannot show here."""

import pytest

from sidecar.core.launches import Command
from sidecar.core.readings import Process, ProcessId, Reading
from sidecar.core.settings import Settings
from sidecar.occupancy.holders import owner_of
from sidecar.survey.unwrapped import Finder, Matcher
from sidecar.swap.config import config_from_texts
from tests.support.scripted_host import ScriptedSystem

SWAP = 10
CONFIG = """
models:
  run: {cmd: "docker run --rm --gpus all -p ${PORT}:8000 vllm/vllm-openai /models/a --max-model-len 4096"}
  script: {cmd: "./up.sh ${PORT}"}
  service: {cmd: "systemctl start --wait llm", proxy: "http://127.0.0.1:7000"}
"""
ENTRIES = config_from_texts({"config.yaml": CONFIG}, {}).models


class Table(ScriptedSystem):
    def add(self, pid, start, argv, parent=None, container=None):
        above = (self.table[parent].id, *self.table[parent].ancestors) if parent else ()
        self.table[pid] = Process(ProcessId(pid, start), argv[0], pid, above, container)
        self.commands[pid] = Command(argv=argv, env={}, cwd="/")

    def start(self, model, pid, start):
        self.add(pid, start, ENTRIES[model].argv, SWAP)

    def models_of(self, users, active):
        reading, records = Reading(time=0, uptime=9000, processes={pid: self.table[pid] for pid in users}), []
        finder = Finder(Matcher(self, ENTRIES, Settings(), SWAP), self, reading, records, active)
        finder.add_launches()
        finder.add_hidden_containers(120)
        return [(owner := owner_of(self.table[pid], records)) and owner.model for pid in users]


@pytest.fixture
def table():
    table = Table()
    table.add(SWAP, 1, ["llama-swap"])
    return table


def test_a_containers_engine_is_known_by_its_arguments(table):
    table.start("run", 20, 100)
    table.add(30, 101, ["vllm", "serve", "/models/a", "--max-model-len", "4096"], container="a")
    table.add(31, 110, ["VLLM::EngineCore"], 30, container="a")
    table.add(40, 101, ["vllm", "serve", "/models/other"], container="b")
    assert table.models_of([31, 40], ["run"]) == ["run", None]


@pytest.mark.parametrize(
    ("start", "argv", "model"),
    [
        (101, ["vllm", "serve", "/models/b"], "script"),
        (99, ["vllm", "serve", "/models/b"], None),
        (500, ["vllm", "serve", "/models/b"], None),
        (101, ["python", "train.py"], None),
    ],
)
def test_a_scripts_container_is_an_engine_that_began_with_it(table, start, argv, model):
    table.start("script", 20, 100)
    table.add(30, start, argv, container="a")
    assert table.models_of([30], ["script"]) == [model]


@pytest.mark.parametrize(("active", "model"), [(["service"], "service"), ([], None)])
def test_a_services_engine_is_known_by_its_port_only_while_llama_swap_runs_the_model(table, active, model):
    if active:
        table.start("service", 20, 100)
    table.add(30, 101, ["llama-server", "-m", "x.gguf", "--port", "7000"])
    assert table.models_of([30], active) == [model]
