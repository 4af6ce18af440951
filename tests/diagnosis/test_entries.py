"""What the commands say of a script, before and after the user has followed their advice."""

import json

from tests.support.processes import free_port, run_sidecar
from tests.support.recording_engine import write_program


def test_a_script_that_has_been_given_the_wrapper_is_no_longer_reported_as_broken(site):
    site.write_settings(guard="off", swap_url=f"http://127.0.0.1:{free_port()}", listen=f"127.0.0.1:{free_port()}")
    script, serve = site.folder / "vllm.sh", f"{site.host.vllm} serve {site.host.model('m', 4000)} --port $1"
    site.models["m"] = {"cmd": f"{script} ${{PORT}}"}
    site.write_config()

    def verdicts(prefix):
        write_program(script, f"#!/bin/sh\nexec {prefix}{serve}\n")
        answers = {name: run_sidecar(name, "--json", env=site.env).stdout for name in ("doctor", "models", "plan")}
        entries = [check["status"] for check in json.loads(answers["doctor"])["checks"] if check["name"] == "entries"]
        return entries, json.loads(answers["models"])["models"]["m"]["handling"], "before the engine" in answers["plan"]

    assert verdicts("") == (["note"], "watched only", True)
    assert verdicts("sidecar exec -- ") == (["ok"], "corrected", False)
