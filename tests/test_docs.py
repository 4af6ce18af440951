"""The manual's commands, examples and links."""

import os
import re
import shlex
from functools import cache
from pathlib import Path

import pytest

from sidecar.cli.main import COMMANDS
from sidecar.core.settings_file import load_settings
from sidecar.swap.config import config_from_texts
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import free_port, run_sidecar

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["sidecar"]]


@cache
def help_of(command):
    return run_sidecar(command, "--help").stdout


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_its_commands_run(page, sim, tmp_path, llama_swap_binary):
    host, config = sim(2), tmp_path / "config.yaml"
    model = host.model("m", weights_mib=4000)
    config.write_text(f"models:\n  MODEL:\n    cmd: {host.vllm} serve {model} -tp 2 --port ${{PORT}}\n")
    env = host.env | {"SIDECAR_SWAP_CONFIG": str(config)}
    # Both addresses are the test's own, so that nothing else on this machine can answer.
    with running_llama_swap(llama_swap_binary, config, env=env) as swap:
        Path(os.environ["SIDECAR_CONFIG"]).write_text(f"listen: 127.0.0.1:{free_port()}\nswap_url: {swap.url}\n")
        for words in commands(page):
            if words[0] == "install":  # never into this machine's systemd
                (tmp_path / "root").mkdir(exist_ok=True)
                words = [*words, "--yes", "--root", tmp_path / "root"]
            result = run_sidecar(*words, env=env, cwd=tmp_path)
            assert result.returncode == 0 and "Traceback" not in result.stderr, (words, result.stdout, result.stderr)


@each_page
def test_the_commands_and_options_that_it_mentions_exist(page):
    for command, rest in re.findall(r"`sidecar ([a-z]+)([^`]*)`", page.read_text(encoding="utf-8")):
        assert command in COMMANDS
        for option in re.findall(r"(?<![\w-])--?[a-z][a-z-]*", rest.partition(" -- ")[0]):
            assert re.search(rf"{option}\b", help_of(command)), (command, option)


@pytest.mark.parametrize(
    "block",
    [block for page in PAGES for block in blocks(page, "yaml") if "command:" not in block],
    ids=lambda block: block[:20],
)
def test_a_yaml_example_loads(block):
    if "cmd:" in block:
        entries = config_from_texts({"example.yaml": block}, {}).models.values()
        program = ("sidecar", "exec") if "${sidecar}" in block else ("vllm", "serve")
        assert {tuple(entry.argv[:2]) for entry in entries} == {program}
    else:
        Path(os.environ["SIDECAR_CONFIG"]).write_text(block)
        settings = load_settings(os.environ["SIDECAR_CONFIG"])
        assert settings.models or settings.reserve


@each_page
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8") for page in PAGES[1:])
