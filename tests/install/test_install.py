"""`sidecar install` below a scratch root, with a systemctl that only records its arguments."""

import os
import pwd
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from sidecar.core.paths import APP, SYSTEM_STATE
from sidecar.install.procedure import plan_install
from sidecar.install.systemd import DROP_IN, SERVICE, Manager, Unit
from sidecar.install.units import Site, drop_in_text, service_text
from sidecar.survey.workspace import open_workspace
from tests.support.configs import write_program
from tests.support.http import get_json
from tests.support.processes import free_port, run_sidecar, started, wait_for

CONFIG = "models:\n  m:\n    cmd: vllm serve m --port ${PORT}\n"


class Host:
    def __init__(self, folder, for_user):
        self.root, self.config, self.calls = folder / "root", folder / "my 100% $config.yaml", folder / "calls"
        self.manager = Manager(str(self.root), for_user)
        self.units = Path(self.manager.folders()[0])
        self.units.mkdir(parents=True)
        (self.root / "run/systemd/system").mkdir(parents=True)
        self.config.write_text(CONFIG)
        self.calls.touch()
        self.tools = folder / "bin"
        write_program(
            self.tools / "systemctl", f"import sys; print(*sys.argv[1:], file=open({str(self.calls)!r}, 'a'))"
        )
        self.program = write_program(self.tools / "llama-swap", "import sys; print(*sys.argv[1:], sep='\\n')")
        self.env = {**os.environ, "PATH": f"{self.tools}:{os.defpath}", "SIDECAR_SWAP_CONFIG": str(self.config)}
        self.derived = Path(os.environ["SIDECAR_STATE_DIR"]) / "llama-swap.yaml"
        self.drop_in = self.units / "swap.service.d" / DROP_IN
        self.add_unit()

    def add_unit(self, name="swap", program=None, flags="-watch-config", more=""):
        user = "" if self.manager.for_user else f"User={pwd.getpwuid(os.geteuid()).pw_name}\n"
        config = self.config.name.replace("%", "%%").replace("$", "$$")
        (self.units / f"{name}.service").write_text(
            f"[Service]\n{user}WorkingDirectory={self.config.parent}\n{more}"
            f'ExecStart={program or self.program} \\\n# a comment\n  --config "{config}" {flags}\n'
        )

    def run(self, *arguments, answer=""):
        scope = "--user" if self.manager.for_user else "--system"
        return run_sidecar(*arguments, scope, "--root", self.root, env=self.env, input=answer)

    def commands(self, key):
        """The drop-in's commands, with systemd's escapes undone."""
        lines = self.drop_in.read_text().splitlines()
        texts = (line.removeprefix(f"{key}=") for line in lines if line.startswith(f"{key}=/"))
        return [[word.replace("%%", "%").replace("$$", "$") for word in shlex.split(text)] for text in texts]

    def files(self):
        return sorted(self.root.rglob("*"))


@pytest.fixture
def host(tmp_path, request):
    return Host(tmp_path, for_user=getattr(request, "param", False))


def examples():
    """The files of systemd/, for a llama-swap that runs as the user llama-swap."""
    config = "/etc/llama-swap/config.yaml"
    derived = f"{SYSTEM_STATE}/llama-swap.yaml"
    system = Site(False, ["/usr/local/bin/sidecar"], ["--swap-config", config], SYSTEM_STATE, derived, "llama-swap")
    state = f"/HOME/.local/state/{APP}"
    options = ["--swap-config", "/HOME/.config/llama-swap/config.yaml"]
    user = Site(True, ["/HOME/.local/bin/sidecar"], options, state, f"{state}/llama-swap.yaml")
    start = {"ExecStart": [f"/usr/local/bin/llama-swap -config {config} -watch-config"]}
    swap = Unit("llama-swap.service", Manager("/", for_user=False), "", start)
    return {
        f"system/{SERVICE}": service_text(system),
        f"system/{swap.name}.d/{DROP_IN}": drop_in_text(system, swap, has_folder=False),
        f"user/{SERVICE}": service_text(user).replace("/HOME", "%h"),
    }


def test_examples_are_current():
    folder = Path(__file__).parents[2] / "systemd"
    for name, text in examples().items() if os.environ.get("REWRITE_EXAMPLES") else ():
        (folder / name).write_text(text)
    found = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert found == examples(), "run this test with REWRITE_EXAMPLES=1"


@pytest.mark.parametrize("host", [False, True], indirect=True)
def test_install_and_uninstall(host):
    before, scope = host.files(), "--user " * host.manager.for_user
    done = host.run("install", answer="y\n")
    assert done.returncode == 0, done
    assert "sidecar-launch" in host.derived.read_text() and host.config.read_text() == CONFIG
    calls = ["daemon-reload", f"enable {SERVICE}", f"restart {SERVICE}", "try-restart swap.service"]
    assert host.calls.read_text().splitlines() == [scope + call for call in calls]

    host.calls.write_text("")
    assert host.run("install", "--yes").returncode == 0
    assert "swap.service" not in host.calls.read_text()  # nothing changed, so no model is stopped

    host.calls.write_text("")
    assert host.run("uninstall", "--yes").returncode == 0
    calls = [f"disable --now {SERVICE}", "daemon-reload", "try-restart swap.service"]
    assert (host.calls.read_text().splitlines(), host.files()) == ([scope + call for call in calls], before)


@pytest.mark.parametrize("host", [False, True], indirect=True)
def test_systemd_has_nothing_to_say(host, tmp_path):
    tool = shutil.which("systemd-analyze") or pytest.skip("needs systemd-analyze")
    host.add_unit(more="ProtectSystem=strict\n")
    assert host.run("install", "--yes").returncode == 0
    assert f"ReadWritePaths=-{host.derived.parent}" in host.drop_in.read_text()
    scope = ["--user"] * host.manager.for_user
    command = [tool, *scope, "verify", host.units / SERVICE, host.units / "swap.service"]
    done = subprocess.run(command, capture_output=True, text=True, env={"XDG_RUNTIME_DIR": str(tmp_path)})
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.parametrize(("options", "answer", "status"), [(["--dry-run"], "", 0), ([], "n\n", 1), ([], "", 2)])
def test_shows_first_and_changes_nothing_unless_told(host, options, answer, status):
    before = host.files()
    done = host.run("install", *options, answer=answer)
    assert (done.returncode, host.files(), host.calls.read_text(), host.derived.exists()) == (status, before, "", False)
    assert "Type=notify" in done.stdout and "stops the loaded models" in done.stdout


def test_llama_swap_starts_on_its_own_config_if_rendering_fails(host):
    host.run("install", "--yes")
    [start] = host.commands("ExecStart")
    own = ["--config", host.config.name, "-watch-config"]
    host.config.write_text(CONFIG.replace("serve m", "serve edited"))
    assert subprocess.check_output(start, text=True).splitlines()[1:] == [*own, "-config", str(host.derived)]
    assert "edited" in host.derived.read_text()
    start[2] = start[2].replace("timeout 30 ", "timeout 30 /deleted")
    assert subprocess.check_output(start, text=True).splitlines() == own


def test_a_later_setting_cannot_leave_llama_swap_on_a_stale_config(host, tmp_path):
    host.run("install", "--yes")
    Path(os.environ["SIDECAR_CONFIG"]).write_text(f"derived_config: {tmp_path}/moved.yaml\n")
    host.config.write_text(CONFIG.replace("serve m", "serve edited"))
    loaded = subprocess.check_output(host.commands("ExecStart")[0], text=True).splitlines()[-1]
    assert "edited" in Path(loaded).read_text()


def test_a_bare_program_is_the_one_that_systemd_finds(host):
    write_program(host.root / "usr/local/bin/llama-swap", "")
    host.add_unit(program="llama-swap", more="Environment=PATH=/opt/vllm/bin:/usr/bin\n")
    assert host.run("install", "--yes").returncode == 0
    assert host.commands("ExecStart")[0][4:6] == ["/usr/local/bin/llama-swap", "--config"]


def test_a_unit_with_a_root_of_its_own_gets_no_drop_in(host):
    host.add_unit(more="RootImage=/srv/swap.raw\n")
    assert (host.run("install", "--yes").returncode, host.drop_in.exists()) == (0, False)


def test_real_llama_swap_follows_edits_through_a_reload(host, llama_swap_binary):
    address = f"127.0.0.1:{free_port()}"
    host.add_unit(program=llama_swap_binary, flags=f"-listen {address}")
    host.run("install", "--yes")

    def models():
        try:
            return [model["id"] for model in get_json(f"http://{address}/v1/models")["data"]]
        except AssertionError:
            return None

    with started(host.commands("ExecStart")[0], cwd=host.config.parent) as swap:
        env = {**os.environ, "MAINPID": str(swap.pid)}
        wait_for(lambda: models() == ["m"])
        host.config.write_text("models: [")
        assert subprocess.run(host.commands("ExecReload")[0], env=env).returncode == 1
        host.config.write_text(CONFIG.replace("  m:", "  edited:"))
        for command in host.commands("ExecReload"):
            subprocess.run(command, env=env, check=True)
        wait_for(lambda: models() == ["edited"])


def test_reads_overrides_variables_and_folders(host, tmp_path):
    (tmp_path / "conf.d").mkdir()
    (host.root / "etc/swap.env").write_text('FLAGS="-config-dir conf.d"\n')
    host.add_unit(flags="$FLAGS")
    host.drop_in.parent.mkdir()
    (host.drop_in.parent / "override.conf").write_text("[Service]\nEnvironmentFile=-/etc/swap.env\n")
    host.env["SIDECAR_SWAP_CONFIG"] = f"{host.config}:{tmp_path}/conf.d"
    assert host.run("install", "--yes").returncode == 0
    assert f"# Source folder: {tmp_path}/conf.d" in host.derived.read_text()
    assert "-config-dir=;" in host.drop_in.read_text()


def test_what_is_unclear_or_broken_stops_it_before_any_change(host, tmp_path):
    host.add_unit("second")
    assert "several units" in host.run("install", "--yes").stderr
    assert "not /other.yaml" in host.run("install", "-y", "--unit", "swap", "--swap-config", "/other.yaml").stderr
    host.config.write_text("models: [")
    assert "not valid YAML" in host.run("install", "--yes", "--unit", "swap").stderr
    assert not (host.units / SERVICE).exists() and host.calls.read_text() == ""


def test_without_a_unit_it_renders_and_names_the_command(host):
    host.add_unit(program="/usr/bin/docker run llama-swap")
    done = host.run("install", "--yes")
    assert f"llama-swap -config {host.derived} -watch-config" in done.stdout
    assert host.derived.exists() and (host.units / SERVICE).exists() and not host.drop_in.exists()


def test_without_systemd_it_only_renders(host):
    no_systemd = SimpleNamespace(root="/", for_user=False, is_running=lambda: False)
    procedure = plan_install(open_workspace(None, str(host.config)), [no_systemd], None, is_named=True)
    [step] = procedure.steps
    step.run()
    assert host.derived.exists() and f"  llama-swap -config {host.derived} -watch-config" in procedure.closing
