"""A llama-swap with a self-signed certificate."""

import json
import shutil
import subprocess

import pytest

from tests.support.llama_swap import binary
from tests.support.processes import free_port, run_sidecar, started, wait_for


def certificate(folder, name):
    tool = shutil.which("openssl") or pytest.skip("needs openssl")
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=llama.example -keyout {name}.key -out {name}.pem"
    subprocess.run([tool, *request.split()], cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.pem"


def api_check(site):
    checks = json.loads(run_sidecar("doctor", "--json", env=site.host.env).stdout)["checks"]
    return next(check for check in checks if check["name"] == "swap_api")


def test_only_its_own_certificate_or_the_one_in_the_settings_is_trusted(site, tmp_path):
    site.add_model("m")
    own, other, address = certificate(tmp_path, "own"), certificate(tmp_path, "other"), f"127.0.0.1:{free_port()}"
    flags = ["-listen", address, "-tls-cert-file", own.name, "-tls-key-file", "own.key"]
    site.enter(started([binary(), "-config", site.config_file, *flags], cwd=tmp_path))
    wait_for(lambda: api_check(site)["status"] == "ok", "llama-swap")
    daemon = site.serve()
    daemon.until(lambda: daemon.status()["swap"] == "connected", "the connection")

    moved = own.rename(tmp_path / "moved.pem")  # as if llama-swap had it in a container
    for path, words in ((None, "not trusted: self"), (other, "not trusted: self"), (own, "cannot read a certificate")):
        site.write_settings(swap_certificate=path and str(path))
        found = api_check(site)
        assert found["status"] == "failed" and words in found["text"] and "swap_certificate" in found["fix"]
    site.write_settings(swap_certificate=str(moved), swap_url=f"https://{address}")
    assert api_check(site)["status"] == "ok"
