"""What people read, for three typical hosts, kept in `tests/data/release/HOST/text` to be read in review.

After a change of wording, rewrite the files and read their diff:

    REWRITE_EXPECTED=1 pytest tests/release/test_text.py
"""

from tests.release.hosts import WEIGHTS_MIB, assert_as_expected, without_guard_version
from tests.support.mock_servers import MockServer


def transcript(host, commands, *options):
    parts = []
    for command in commands:
        result = host.run(*command.split(), *options)
        parts.append(f"$ sidecar {command}\n{result.stdout}{result.stderr}[exit status {result.returncode}]\n")
    return without_guard_version(host.as_recorded("\n".join(parts)))


def test_plan(host):
    commands = ["plan", *(f"plan {model}" for model in WEIGHTS_MIB[host.name])]
    text = transcript(host, commands, "--snapshot", host.stored("snapshot.json"))
    assert_as_expected(text, host.stored("text/plan.txt"))


def test_plan_before_any_launch(host):
    (host.root / "state/state.db").unlink()
    commands = [f"plan {model}" for model in WEIGHTS_MIB[host.name]]
    text = transcript(host, commands, "--snapshot", host.stored("snapshot.json"))
    assert_as_expected(text, host.stored("text/first-plan.txt"))


def test_why(host):
    text = transcript(host, [f"why {model}" for model in WEIGHTS_MIB[host.name]])
    assert_as_expected(text, host.stored("text/why.txt"))


def test_status_from_the_released_daemon(host):
    with MockServer(body=host.stored("status.json").read_bytes()) as daemon:
        text = transcript(host, ["status"], "--url", daemon.url)
    assert_as_expected(text, host.stored("text/status.txt"))
