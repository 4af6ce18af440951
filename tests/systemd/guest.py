"""A Debian host under systemd-nspawn, with the built package, simulated GPUs and a network of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import read_log, wait_for
from tests.support.standins import write_standins

PROJECT = Path(__file__).parents[2]
USER = "llama"
SIDECAR = "/opt/sidecar/bin/sidecar"
IMAGE = "localhost/engine"
VLLM, MODEL = "/srv/sim/venv/bin/vllm", "/srv/sim/models/m"
GPUS = "/dev/shm/gpus"  # the simulation's files, which sandboxed units can write there
ENV = {"SIM_HOST": GPUS, "SIDECAR_NVML_MODULE": "sidecar.sim.nvml", "SIDECAR_PROBE_MODULE": "sidecar.sim.probe"}
_MARK = "/etc/sidecar-test-guest"  # a file that only a guest has
_PATH = "PATH=/opt/sidecar/bin:/usr/local/bin:/usr/sbin:/usr/bin"
_VARIABLES = [f"{name}={value}" for name, value in ENV.items()]

# /opt/tools is a second installation, for the simulation and the stand-ins, which outlive changes to the first.
_SET_UP = f"""
for venv in tools sidecar; do
    [ -d /opt/$venv ] || python3 -m venv --without-pip /opt/$venv
done
id {USER} || useradd -m {USER}
id guest || useradd -m guest
mkdir -p /var/lib/systemd/linger && touch /var/lib/systemd/linger/{USER}
"""
_SIMULATE = """
rm -rf /srv/sim /srv/gpus
/opt/tools/bin/python -c '
from sidecar.sim.host import RTX_3090, SimHost
host = SimHost("/srv/sim", [RTX_3090])
host.model("m", 4000)'
mkdir /srv/gpus && cd /srv/sim && cp -r cards held faults engines /srv/gpus && chmod -R a+rwX /srv/gpus
python=$(readlink -f /usr/bin/python3)
libraries=$(ldd $python /usr/lib/python3*/lib-dynload/*.so | grep -o '/[^ ]*\\.so[^ :]*' | grep -v dynload | sort -u)
tar -chf /srv/image.tar --exclude=config-3* --exclude=test $python /usr/lib/python3.* $libraries 2>/dev/null
tar -rf /srv/image.tar /srv/sim/venv /opt/tools/lib/*/site-packages/sidecar 2>/dev/null
"""
_DESKTOP = """\
[Service]
Type=notify
NotifyAccess=all
ExecStart=/opt/tools/bin/python -c 'import os, signal; from sidecar.sim.gpus import SimGpus; \
SimGpus().allocate(0, 3000 << 20, kind="graphics"); os.system("systemd-notify --ready"); signal.pause()'
"""
_GPU = {"mounts": [{"hostPath": GPUS, "containerPath": GPUS, "options": ["bind", "rw"]}]}
_CDI = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": "0", "containerEdits": _GPU}]}


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def build_wheel(source, folder):
    _pip("wheel", "--no-deps", "--wheel-dir", folder, source)
    return next(folder.glob("llama_swap_sidecar-*.whl"))


class Guest:
    def __init__(self, root, log):
        self.root, self._log = Path(root).resolve(), log
        assert self.path(_MARK).exists() and not Path(_MARK).exists(), f"{root} was not built by .ci/make-guest"
        self._nspawn = self._init = None

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def write(self, inside, text):
        """By rename, as editors do."""
        path = self.path(inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)

    def prepare(self):
        """Puts today's package and the simulation into the guest, and boots it."""
        wheels = self.path("/srv/wheels")
        for old in wheels.glob("llama_swap_sidecar-*"):
            old.unlink()
        wheel = build_wheel(PROJECT, wheels)
        _pip("download", "--only-binary=:all:", "--python-version=3.11", "--dest", wheels, wheel)
        self._chroot(_SET_UP)
        for venv in ("tools", "sidecar"):
            self._chroot(f"{self._pip(venv)} llama-swap-sidecar; {self._reinstall(venv, '/srv/wheels')}")
        self._chroot(_SIMULATE)
        self._add_llama_swap()
        for manager in ("system", "user"):
            defaults = f"[Manager]\nDefaultEnvironment={' '.join(_VARIABLES)}\nDefaultStartLimitIntervalSec=0\n"
            self.write(f"/etc/systemd/{manager}.conf.d/tests.conf", defaults)
        # The guest has no udev to give its own /dev/net/tun Debian's usual mode.
        self.write("/etc/tmpfiles.d/tests.conf", f"C {GPUS} - - - - /srv/gpus\nz /dev/net/tun 0666\n")
        self.write("/usr/local/lib/systemd/system/desktop.service", _DESKTOP)
        self.write("/etc/systemd/system/multi-user.target.d/tests.conf", "[Unit]\nWants=desktop.service\n")
        self.write("/etc/cdi/nvidia.json", json.dumps(_CDI))
        # The simulation knows processes by the host's PIDs, as NVML does.
        self.write("/etc/containers/containers.conf", '[containers]\nkeyring=false\npids_limit=0\npidns="host"\n')
        self.write("/etc/sudoers.d/podman", f"{USER} ALL=(root) NOPASSWD: /usr/bin/podman\n")
        self.boot()

    def _add_llama_swap(self):
        """The one that this run's other tests use."""
        program, folder = Path(shutil.which("llama-swap")), self.path("/usr/local/bin")
        if program.read_bytes()[:2] != b"#!":
            shutil.copy(program, folder / "llama-swap")
            return
        shutil.copytree(PROJECT / "tests/support/standins", self.path("/srv/standins"), dirs_exist_ok=True)
        write_standins(folder, "/opt/tools/bin/python", Path("/srv/standins"))

    def _chroot(self, script):
        command = ["chroot", self.root, "env", "-i", _PATH, "sh", "-ec", script]
        done = subprocess.run(command, capture_output=True, text=True, umask=0o022)
        assert done.returncode == 0, done.stdout + done.stderr

    @staticmethod
    def _pip(venv):
        pip = "$(echo /usr/share/python-wheels/pip-*.whl)/pip"
        return f"/opt/{venv}/bin/python {pip} install --quiet --no-index --find-links /srv/wheels"

    def _reinstall(self, venv, folder):
        return f"{self._pip(venv)} --force-reinstall --no-deps {folder}/llama_swap_sidecar-*.whl"

    def install_package(self, folder="/srv/wheels"):
        self._chroot(self._reinstall("sidecar", folder))

    def boot(self):
        options = "--register=no --keep-unit --private-network --console=passive --link-journal=no --resolv-conf=off"
        with self._log.open("ab") as log:
            self._nspawn = subprocess.Popen(
                ["systemd-nspawn", "--quiet", "--directory", self.root, "--boot", *options.split()],
                env=os.environ | {"SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._init = wait_for(self._find_init, "the guest's systemd")
        for user, scope in ((None, ""), (USER, "--user")):
            wait_for(lambda user=user, scope=scope: self._has_started(user, scope), "the boot", 120)

    def _find_init(self):
        assert self._nspawn.poll() is None, read_log(self._log)
        with suppress(psutil.NoSuchProcess):
            return next(
                (each for each in psutil.Process(self._nspawn.pid).children() if each.name() == "systemd"), None
            )
        return None

    def _has_started(self, user, scope):
        return self.run(f"systemctl {scope} is-system-running", user).stdout.strip() in ("running", "degraded")

    def shut_down(self):
        if not self._nspawn:
            return
        if self._init and self._init.is_running():
            with suppress(subprocess.TimeoutExpired):
                self.run("systemctl poweroff")
                self._nspawn.wait(60)
            with suppress(psutil.NoSuchProcess):
                self._init.kill()  # which ends all that is in its PID namespace
        self._nspawn.terminate()
        self._nspawn.wait()
        self._nspawn = self._init = None

    def reboot(self):
        self.shut_down()
        self.boot()

    def run(self, script, user=None):
        """A shell command, as root or in a user's session. It cannot run anywhere but in the guest."""
        assert self._init.is_running(), read_log(self._log)
        for kind in ("pid", "mnt", "net"):
            assert os.readlink(f"/proc/{self._init.pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
        enter = ["nsenter", "--all", "--target", str(self._init.pid), "env", "-i", _PATH, "HOME=/root", *_VARIABLES]
        script = f"test -e {_MARK}; cd; {script}"
        if user:
            enter += ["systemd-run", "-q", "--wait", "--pipe", "--collect", "--user", f"--machine={user}@.host"]
            enter += ["--property=KillMode=process", f"--setenv={_PATH}"]
            script = script.replace("$", "$$")
        command = [*enter, "sh", "-ec", script]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=150)

    def sh(self, script, user=None):
        """Its output. It must succeed."""
        done = self.run(script, user)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}\n{self.journal()}"
        return done.stdout

    def journal(self):
        units = "_COMM=sidecar + SYSLOG_IDENTIFIER=llama-swap"
        return self.run(f"journalctl --output=cat {units} | grep -v '] Request' | tail -n 20").stdout

    def json(self, url, body=None, key=None):
        """None unless the answer is a success."""
        options = ["--json", json.dumps(body)] * bool(body) + ["-H", f"Authorization: Bearer {key}"] * bool(key)
        done = self.run(shlex.join(["curl", "--silent", "--fail", "--insecure", *options, url]))
        return json.loads(done.stdout) if done.returncode == 0 else None

    def until(self, condition, what):
        try:
            return wait_for(condition, what)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.journal()}") from None
