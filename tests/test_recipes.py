"""The recipes and the manual's sample plans, run from the pages' own text on a simulated host."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from sidecar.core.units import GIB
from tests.support.http import get_json
from tests.support.processes import free_ports, run_sidecar
from tests.support.site import VALUE, Site

ROOT = Path(__file__).parent.parent
RECIPES = dict(
    section.split("\n", 1) for section in (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")[1:]
)
SETTINGS, CONFIG = "# the sidecar's settings\n", "# llama-swap's config\n"
MIXED_HOST = """
groups:
  together: {swap: false, members: [chat, embed, coder]}
models:
  chat:
    cmd: vllm serve /models/chat -tp 2 --max-model-len 32768 --port ${PORT}
  embed:
    cmd: vllm serve /models/embed --runner pooling --port ${PORT}
  coder:
    cmd: llama-server -m /models/coder.gguf --port ${PORT}
    env: [CUDA_VISIBLE_DEVICES=1]
"""


def block(text, language, first_line=""):
    [found] = re.findall(rf"^```{language}\n({first_line}.*?)^```", text, re.MULTILINE | re.DOTALL)
    return found


def entries(**flags):
    models = {name: {"cmd": f"vllm serve /models/{name} {more} --port ${{PORT}}"} for name, more in flags.items()}
    return yaml.safe_dump({"models": models})


@pytest.fixture
def host_with(sim):
    """`host_with(config, gpus)` has the engines on its PATH, and the models that the pages name."""

    def make(config, gpus=1):
        site = stack.enter_context(Site(sim(gpus), sample_interval=0.2))
        site.env["PATH"] = f"{site.host.vllm.parent}:{site.env['PATH']}"
        site.host.model("chat", 15_300, context=131_072)
        site.host.model("code", 12_000)
        site.host.model("embed", 1200)
        site.host.gguf("coder", 8000)
        site.config = yaml.safe_load(config.replace("/models/", f"{site.folder}/models/"))
        site.config["startPort"] = free_ports(4)
        site.write_config()
        return site

    with ExitStack() as stack:
        yield make


def apply_settings(site, recipe):
    site.settings |= yaml.safe_load(block(RECIPES[recipe], "yaml", SETTINGS))
    site.write_settings()


def run_transcript(site, text):
    """Each command must print the lines below it, in order; `...` stands for others. Returns what each printed."""
    outputs = []
    for step in re.split(r"^\$ ", block(text, "console"), flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        output = run_sidecar(*shlex.split(command)[1:], env=site.env | {"LC_ALL": "C.UTF-8"}).stdout
        pattern = "".join("(.*\n)*" if line == "..." else f"{re.escape(line)}\n" for line in shown)
        assert re.fullmatch(pattern, output), f"`{command}` now prints:\n{output}"
        outputs.append(output)
    assert outputs
    return outputs


def running(site):
    return {each["model"] for each in get_json(f"{site.swap.url}/running")["running"]}


def test_the_readme_shows_what_plan_prints(host_with):
    site = host_with(MIXED_HOST, gpus=2)
    site.host.hold(0, 1500, name="Xorg", graphics=True)
    run_transcript(site, (ROOT / "README.md").read_text(encoding="utf-8"))


def test_the_page_on_plans_shows_the_sum_that_plan_prints(host_with):
    site = host_with(entries(chat="--max-model-len 8192"))
    site.host.hold(0, 1500, name="Xorg", graphics=True)
    site.write_settings(reserve={"0": "1GiB"})
    run_transcript(site, (ROOT / "docs/planning.md").read_text(encoding="utf-8"))


@pytest.mark.parametrize("order", [("chat", "embed"), ("embed", "chat")], ids=" then ".join)
def test_chat_beside_an_embedder(host_with, order):
    site = host_with(block(RECIPES["Chat beside an embedder"], "yaml", CONFIG))
    site.start()
    values = {model: site.ask(model)[VALUE] for model in order}
    assert values["chat"] > 0.7 and values["embed"] < 0.2
    assert running(site) == {"chat", "embed"}


def test_a_desktop_on_gpu0(host_with):
    site = host_with(entries(chat="--max-model-len 8192"))
    desktop = site.host.hold(0, 1500, name="Xorg", graphics=True)
    apply_settings(site, "A desktop on GPU0")
    site.start()
    assert site.ask("chat")
    assert 2 * GIB < site.host.gpus.free(0) < 3 * GIB
    desktop.grow(2048)
    assert site.ask("chat")


@pytest.mark.parametrize("by_setting", [True, False], ids=["with the setting", "at the next launch"])
def test_strays_from_a_plugin(host_with, by_setting):
    site = host_with(entries(chat="-tp 2"), gpus=2)
    site.host.plugin("patches")
    if by_setting:
        apply_settings(site, "Strays from a plugin")
    site.start()
    if not by_setting:
        site.settings["listen"] = site.daemon.url.removeprefix("http://")
        site.write_settings()
        assert site.ask("chat") and site.seen("chat", "strays")
        assert "stray" in run_sidecar("status", env=site.env).stdout
        site.unload()
        site.seen("chat", "ended")
    assert site.ask("chat")[VALUE] == 0.92
    assert site.host.gpus.free(0) == site.host.gpus.free(1)


def test_choosing_a_context(host_with):
    recipe = RECIPES["Choosing a context"]
    run_transcript(host_with(entries(chat="")), recipe)
    flags = re.search(r"sidecar plan chat -- (.*)", recipe)[1]
    site = host_with(entries(chat=flags))
    site.start()
    assert f"--max-model-len {site.ask('chat')['max_model_len']} " in flags


def test_eviction_by_memory(host_with):
    site = host_with(entries(chat="--max-model-len 8192", code="", embed="--runner pooling"))
    [printed] = run_transcript(site, RECIPES["Eviction by memory"])
    site.config |= yaml.safe_load(printed)
    site.start()
    assert site.ask("embed") and site.ask("code")
    assert running(site) == {"embed", "code"}
    assert site.ask("chat")
    assert running(site) == {"embed", "chat"}
