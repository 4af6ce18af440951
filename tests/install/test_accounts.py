"""llama-swap as another user than the one who sets the sidecar up."""

import os
import pwd
import sys
import tempfile
from pathlib import Path

import pytest

from sidecar.cli.main import run
from sidecar.core import paths
from sidecar.core.errors import InputError
from sidecar.host.processes import command_line
from sidecar.install.procedure import plan_install
from sidecar.install.systemd import Manager
from sidecar.survey.workspace import open_workspace
from tests.support.processes import run_sidecar, started, wait_for

OTHER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.yaml").write_text("models:\n  m:\n    cmd: vllm serve m --port ${PORT}\n")
    return tmp_path / "config.yaml"


@needs_root
def test_another_users_derived_config_is_not_replaced(config, tmp_path):
    derived = tmp_path / "derived.yaml"
    assert run_sidecar("render", "--swap-config", config, "-o", derived).returncode == 0
    os.chown(derived, OTHER, OTHER)
    before = derived.read_text()
    config.write_text(config.read_text().replace("serve m", "serve edited"))
    done = run_sidecar("render", "--swap-config", config, "-o", derived)
    assert (done.returncode, derived.read_text()) == (2, before)
    assert f"sudo -u '#{OTHER}'" in done.stderr


@needs_root
def test_another_users_llama_swap_is_named(config, tmp_path):
    argv = ["llama-swap", "-c", "sleep 600; :", "-config", str(config)]
    with started(argv, executable="/bin/sh", user=OTHER, cwd=tempfile.gettempdir()) as swap:
        wait_for(lambda: command_line(swap.pid) == argv)
        rendered = run_sidecar("render", "--swap-config", config)
        installed = run_sidecar("install", "--yes", "--swap-config", config, "--root", tmp_path)
    assert (rendered.returncode, installed.returncode) == (0, 2)
    assert all(f"runs as '#{OTHER}'" in done.stderr for done in (rendered, installed))


@needs_root
def test_a_users_own_installation_is_not_given_to_another(config, tmp_path, monkeypatch):
    (tmp_path / "venv").mkdir()
    os.chown(tmp_path / "venv", OTHER, OTHER)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.delenv("SUDO_UID", raising=False)
    with pytest.raises(InputError, match=f"(?s)runs as {pwd.getpwuid(0).pw_name}.*venv /opt/sidecar"):
        plan_install(open_workspace(None, str(config)), [Manager(str(tmp_path), False)], None, is_named=True)


@pytest.mark.parametrize("writable", [True, False])
def test_off_says_so_only_if_it_reaches_the_system_service(tmp_path, monkeypatch, capsys, writable):
    own, system = tmp_path / "own", tmp_path / "system"
    system.mkdir()
    monkeypatch.delenv("SIDECAR_STATE_DIR")
    monkeypatch.setattr(paths, "state_dir", lambda: str(own))
    monkeypatch.setattr(paths, "SYSTEM_STATE", str(system))
    monkeypatch.setattr(Manager, "service_path", lambda _: __file__)
    monkeypatch.setattr(os, "access", lambda *_: writable)
    status = run(["off"])
    assert (status, capsys.readouterr().out[:3]) == ((0, "Off") if writable else (1, ""))
    assert (Path(own, "off").exists(), Path(system, "off").exists()) == (True, writable)
