import json
import os
import signal
import socket
import sys

from sidecar.daemon import configuration
from sidecar.daemon.access import Address
from sidecar.survey.workspace import open_workspace
from tests.support.http import request
from tests.support.processes import run_sidecar


def config_of(site, *names):
    entries = {name: {"cmd": f"{site.host.vllm} serve {name} --port ${{PORT}}"} for name in names}
    return {"models": entries, "startPort": site.first_port}


def until_models(daemon, *names):
    daemon.until(lambda: set(daemon.status()["models"]) == set(names), f"the models {names}")


def test_a_broken_config_leaves_the_last_good_one_in_force(site):
    derived = site.config_file.with_name("derived.yaml")
    site.write_settings(derived_config=str(derived))
    site.save(site.config_file, config_of(site, "first"))
    daemon = site.serve()
    assert "first" in derived.read_text()

    site.save(site.config_file, config_of(site, "second"))
    until_models(daemon, "second")
    written = derived.stat()
    assert "second" in derived.read_text()

    site.save(site.config_file, "models: [")
    (alert,) = daemon.until(lambda: daemon.alerts("config_invalid"), "the alert")
    assert str(site.config_file) in alert["message"]
    assert set(daemon.status()["models"]) == {"second"}
    assert daemon.get("/plan/second")["model"] == "second"

    site.save(site.config_file, config_of(site, "second"))
    daemon.until(lambda: not daemon.alerts(), "the alert to close")
    assert (derived.stat().st_ino, derived.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)


def test_broken_settings_leave_the_last_good_ones_in_force(site):
    site.write_settings(mode="observe")
    daemon = site.serve()
    site.save(site.settings_file, "mod: max\n")
    site.add_model("m")
    until_models(daemon, "m")
    (alert,) = daemon.until(lambda: daemon.alerts("config_invalid"), "the alert")
    assert "did you mean 'mode'" in alert["message"]
    assert daemon.get("/plan/m")["mode"] == "observe"
    site.write_settings(mode="max")
    daemon.until(lambda: not daemon.alerts(), "the alert to close")
    assert daemon.get("/plan/m")["mode"] == "max"


def test_it_follows_a_link_and_its_target(site, tmp_path):
    targets = [tmp_path / name / "config.yaml" for name in ("one", "two")]
    for target in targets:
        target.parent.mkdir()
        site.save(target, config_of(site, target.parent.name))
    site.config_file.unlink()
    site.config_file.symlink_to(targets[0])
    daemon = site.serve()
    site.save(targets[0], config_of(site, "edited"))
    until_models(daemon, "edited")
    (tmp_path / "link").symlink_to(targets[1])
    (tmp_path / "link").replace(site.config_file)
    until_models(daemon, "two")
    targets[1].write_text(json.dumps(config_of(site, "in-place")))
    until_models(daemon, "in-place")


def test_it_follows_a_config_folder(site, tmp_path):
    folder = tmp_path / "conf.d"
    folder.mkdir()
    site.save(folder / "a.yaml", config_of(site, "a"))
    daemon = site.serve("--swap-config", folder)
    site.save(folder / "b.yml", config_of(site, "b"))
    until_models(daemon, "a", "b")
    (folder / "a.yaml").unlink()
    until_models(daemon, "b")


def test_it_stays_up_without_a_config_and_takes_one_that_appears(site, tmp_path):
    path = tmp_path / "later" / "config.yaml"
    daemon = site.serve("--swap-config", path)
    (alert,) = daemon.alerts("config_invalid")
    assert str(path) in alert["message"]
    assert len(daemon.status()["gpus"]) == 2
    path.parent.mkdir()
    site.save(path, config_of(site, "m"))
    until_models(daemon, "m")
    assert not daemon.alerts()


# The daemon, on a host that shows it no other process and has one usual place for llama-swap's config.
ALONE = """
import os, sys
import psutil
from sidecar.survey import swap_lookup
psutil.pids = lambda: [os.getpid()]
swap_lookup.usual_config_paths = lambda: [os.environ["USUAL_PLACE"]]
from sidecar.__main__ import main
sys.exit(main())
"""


def test_with_no_config_at_all_it_watches_launches_and_takes_one_that_appears(site, tmp_path):
    usual = tmp_path / "config.yaml"
    del site.host.env["SIDECAR_SWAP_CONFIG"]
    daemon = site.serve(env={"USUAL_PLACE": str(usual)}, command=[sys.executable, "-c", ALONE])
    daemon.until(lambda: "found no llama-swap and no config" in daemon.status()["swap"], "the search to end")
    assert (daemon.status()["models"], daemon.alerts()) == ({}, [])
    assert "Found no llama-swap config" in daemon.output()
    assert request(f"{daemon.url}/plan/m")[0] == 404
    assert not (site.state / "llama-swap.yaml").exists()

    site.add_model("m")
    site.host.env["SIDECAR_SWAP_CONFIG"] = str(site.config_file)  # the wrapper does see this host's processes
    site.launch("m")
    daemon.until(lambda: daemon.model("m")["state"] == "ready", "the launch")
    site.save(usual, config_of(site, "found"))
    daemon.until(lambda: "found" in daemon.status()["models"], "the config")


def test_settings_that_appear_in_a_usual_place_are_watched_for_and_used(monkeypatch, tmp_path):
    usual = tmp_path / "config.yaml"
    monkeypatch.delenv("SIDECAR_CONFIG")
    for module in ("sidecar.core.settings", "sidecar.daemon.configuration"):
        monkeypatch.setattr(f"{module}.usual_settings_paths", lambda: [str(usual)])
    options, address = configuration.Options(), Address("127.0.0.1", 0)
    first = configuration.load(options, address, configuration.Configuration(open_workspace(None, None), None))
    assert str(usual) in first.paths
    usual.write_text("mode: max")
    assert configuration.load(options, address, first.configuration).configuration.settings.mode == "max"


def test_a_reload_cannot_take_the_token_off_an_open_address(site):
    previous = configuration.Configuration(open_workspace(None, None), "old-word")
    loaded = configuration.load(configuration.Options(), Address("0.0.0.0", 9477), previous)
    assert loaded.configuration.token == "old-word"
    assert "needs a token" in loaded.errors[configuration.SETTINGS]


def test_broken_settings_at_the_start_are_an_error(site):
    site.save(site.settings_file, "tokn: word\n")
    result = run_sidecar("serve", "--listen", "127.0.0.1:0", env=site.host.env)
    assert (result.returncode, "did you mean 'token'" in result.stderr) == (2, True), result.stderr


def test_systemd_hears_of_start_reload_and_stop_and_gets_its_watchdog(site):
    name = f"sidecar-test-{os.urandom(8).hex()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(60)

        def messages():
            while True:
                yield systemd.recv(4096).decode()

        def next_state():
            return next(message for message in messages() if message != "WATCHDOG=1")

        daemon = site.serve(env={"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "2000000"}, sampled=False)
        assert next_state() == "READY=1"
        assert [next(messages()), next(messages())] == ["WATCHDOG=1"] * 2
        daemon.process.send_signal(signal.SIGHUP)
        assert next_state().startswith("RELOADING=1\nMONOTONIC_USEC=")
        assert next_state() == "READY=1"
        daemon.process.terminate()
        assert next_state() == "STOPPING=1"
        assert daemon.process.wait(30) == 0
