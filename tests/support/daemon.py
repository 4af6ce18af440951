"""The real `sidecar serve`, on loopback."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.http import get_json, request
from tests.support.processes import SIDECAR, read_log, started, wait_for


class Daemon:
    def __init__(self, process, log, token):
        self.process, self.log = process, log
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.port = int(wait_for(self._announced_port, "the daemon to listen"))
        self.url = f"http://127.0.0.1:{self.port}"

    def _announced_port(self):
        assert self.process.poll() is None, self.output()
        found = re.search(r"Listening on http://\S+:(\d+)\n", self.output())
        return found and found[1]

    def output(self):
        return read_log(self.log)

    def get(self, path):
        return get_json(self.url + path, self.headers)

    def status(self):
        return self.get("/status")

    def alerts(self, kind=None):
        return [alert for alert in self.status()["alerts"] if kind in (None, alert["kind"])]

    def model(self, name):
        return self.status()["models"].get(name, {"state": None, "launch": None})

    def metric(self, name):
        """The value of a series, written as in `/metrics`."""
        lines = request(f"{self.url}/metrics", headers=self.headers)[1].splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"{name} ")), None)

    def _status_text(self):
        return request(f"{self.url}/status", headers=self.headers)[1][:20000]

    def until(self, condition, what="the condition", seconds=60):
        """As `wait_for`, but a failure shows the daemon's log and status."""
        try:
            return wait_for(condition, what, seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output()}\n{self._status_text()}") from None


@contextmanager
def running_daemon(*options, env=None, port=0, token=None, sampled=True, command=SIDECAR):
    """Yields a `Daemon`, by default once it has a sample. `env` is the whole environment, such as a simulated host's.

    The token is only sent; give it to the daemon in `env` or its settings. A traceback in its log fails the test.
    """
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "daemon.log"
        argv = [*command, "serve", "--listen", f"127.0.0.1:{port}", *options]
        with log.open("ab") as output, started(argv, env=env, stdout=output, stderr=subprocess.STDOUT) as process:
            daemon = Daemon(process, log, token)
            if sampled:
                daemon.until(lambda: daemon.status()["sample_age"] is not None, "the first sample")
            yield daemon
        assert "Traceback" not in daemon.output(), daemon.output()
