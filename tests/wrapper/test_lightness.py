"""The usual launch loads little."""

import subprocess
import sys

from tests.support.wrapped import EXEC

HEAVY = {
    *("yaml", "subprocess", "pathlib", "dataclasses", "argparse", "rich", "aiohttp", "asyncio", "logging", "json"),
    *("shutil", "tempfile", "socket", "hashlib", "importlib.metadata", "shlex", "glob"),
}
if sys.version_info < (3, 11):
    HEAVY.remove("subprocess")  # msgspec needs `uuid`, which there imports it
# Notes each import of the wrapper and of its children, whose output goes nowhere.
NOTING = """\
import os, sys
notes = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
sys.addaudithook(lambda event, given: event == "import" and os.write(notes, f"{given[0]}\\n".encode()))
"""


def imported_by(code, arguments, env, notes):
    done = subprocess.run([sys.executable, "-c", NOTING + code, notes, *map(str, arguments)], env=env, stderr=-1)
    return set(notes.read_text().split()), done.stderr.decode()


def test_the_usual_launch_imports_nothing_heavy(make_site, tmp_path):
    site = make_site(2)
    site.settings("mode: fit")
    arguments = ["--model", "m", "--", *site.vllm(0.9, "-tp", 2, "--no-such-flag")]
    subprocess.run([*EXEC, *map(str, arguments)], env=site.host.env, capture_output=True)  # parses and probes
    # A launch that is slow only because the machine is busy would look up llama-swap's timeout.
    code = "from sidecar.preflight import wrapper; wrapper._FIRST_LIMIT = 100.0; wrapper.main(sys.argv[1:])"
    modules, said = imported_by(code, arguments, site.host.env, tmp_path / "notes")
    assert "0.9 passes" in said
    assert "sidecar.planner.plan" in modules
    assert modules & {*HEAVY, "sidecar.survey.options"} == set()
