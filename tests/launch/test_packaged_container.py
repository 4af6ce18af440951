"""The files in container/, as far as they can be tried without building the image."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sidecar.install.derived import DERIVED_NAME
from tests.support.recording_engine import RECORDER, command, write_program

FOLDER = Path(__file__).parents[2] / "container"


@pytest.mark.parametrize("state_is_usable", [True, False])
def test_llama_swap_starts_with_or_without_a_state_folder(tmp_path, state_is_usable):
    write_program(tmp_path / "llama-swap", f"#!{sys.executable}\n{RECORDER}")
    write_program(tmp_path / "sidecar", f'#!/bin/sh\nexec "{sys.executable}" -m sidecar "$@"\n')
    source, state = tmp_path / "config.yaml", tmp_path / ("state" if state_is_usable else "config.yaml/state")
    source.write_text("models:\n  m:\n    cmd: vllm serve m --port ${PORT}\n")
    (tmp_path / "settings.yaml").write_bytes((FOLDER / "sidecar.yaml").read_bytes())
    places = {"SIDECAR_STATE_DIR": state, "SIDECAR_SWAP_CONFIG": source, "SIDECAR_CONFIG": tmp_path / "settings.yaml"}
    env = command([], path=[tmp_path], **places).env
    output = subprocess.check_output([FOLDER / "start-llama-swap", "-listen", ":1"], env=env, cwd=FOLDER.parent)
    # The daemon keeps the file of this name up to date.
    config = state / DERIVED_NAME if state_is_usable else source
    assert json.loads(output.splitlines()[-1])["argv"] == ["-config", str(config), "-watch-config", "-listen", ":1"]
    assert ("--model" in config.read_text()) == state_is_usable


def test_both_services_share_the_hosts_pids_and_the_state_that_the_settings_name(compose_program):
    output = subprocess.check_output([*compose_program.split(), "config", "--format", "json"], cwd=FOLDER)
    services = json.loads(output)["services"]
    on_host = yaml.safe_load((FOLDER / "sidecar.yaml").read_text())["host_state_dir"]
    assert services.keys() == {"llama-swap", "sidecar"}
    for service in services.values():
        (state,) = (volume["target"] for volume in service["volumes"] if volume["source"] == on_host)
        assert service["pid"] == "host" and f"SIDECAR_STATE_DIR={state} " in (FOLDER / "Containerfile").read_text()
