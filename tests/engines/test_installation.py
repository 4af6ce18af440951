import os
import subprocess
import sys
import venv

import pytest

from sidecar.engines.interpreters import import_path, interpreter_of
from sidecar.engines.registry import engine_for

SITE = "lib/python3.12/site-packages"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def install(site, name, version, plugin=None):
    write(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    if plugin:
        points = f"[console_scripts]\ntool = x:y\n\n[vllm.general_plugins]\n{plugin} = {name}:register\n"
        write(site / f"{name}-{version}.dist-info/entry_points.txt", points)


def make_python(prefix):
    (prefix / SITE).mkdir(parents=True)
    (prefix / "bin").mkdir()
    (prefix / "bin/python3").symlink_to(write(prefix / "bin/python3.12", "\x7fELF").name)
    return prefix / "bin/python3"


def make_venv(prefix, base, system=False):
    write(prefix / "pyvenv.cfg", f"home = {base.parent}\ninclude-system-site-packages = {system}\nversion = 3.12.1\n")
    (prefix / SITE).mkdir(parents=True)
    (prefix / "bin").mkdir()
    (prefix / "bin/python").symlink_to(base)
    return prefix / "bin/python"


def find(python, cwd="/", **env):
    return engine_for("vllm").find_installation(
        str(python), {name: str(value) for name, value in env.items()}, str(cwd)
    )


@pytest.fixture
def base(tmp_path):
    return make_python(tmp_path / "base")


@pytest.fixture
def python(tmp_path, base):
    return make_venv(tmp_path / "my env", base)


@pytest.fixture
def site(python):
    return python.parent.parent / SITE


@pytest.mark.parametrize(
    "start",
    [
        "#!/usr/bin/env python",
        "#!/usr/bin/env -S PYTHONUNBUFFERED=1 python -u",
        "#!/bin/sh\n'''exec' \"PYTHON\" \"$0\" \"$@\"\n' '''",
        "#!/bin/sh\n'''exec' 'PYTHON' \"$0\" \"$@\"\n' '''",
        "#!/bin/sh\n'''exec' \"$(dirname -- \"$(realpath -- \"$0\")\")\"/'python' \"$0\" \"$@\"\n' '''",
    ],
)
def test_a_script_leads_to_its_interpreter(python, start):
    script = write(python.with_name("vllm"), start.replace('PYTHON"', f'{python}"').replace("PYTHON'", f"{python}'"))
    assert interpreter_of(str(script), {"PATH": f"/nowhere:{python.parent}"}) == str(python)


@pytest.mark.parametrize("text", ["", "\x7fELF", "#!", "#!/bin/bash\necho hello", '#!/bin/sh\nexec SELF "$@"'])
def test_other_programs_have_no_interpreter(tmp_path, text):
    script = write(tmp_path / "vllm", text.replace("SELF", str(tmp_path / "vllm")))
    assert interpreter_of(str(script), {}) is None


def test_a_pyenv_shim_leads_to_the_chosen_version(tmp_path):
    root = tmp_path / "pyenv"
    shim = write(root / "shims/python3", f'#!/usr/bin/env bash\nexport PYENV_ROOT="{root}"\nexec pyenv exec "$@"\n')
    for release, version in (("3.12.1", "0.10.0"), ("3.12.10", "0.20.2")):
        make_python(root / "versions" / release)
        install(root / "versions" / release / SITE, "vllm", version)
    write(root / "version", "3.12.1\n")
    write(tmp_path / "project/.python-version", "3.12\n")
    assert find(shim).version == "0.10.0"
    assert find(shim, PYENV_VERSION="3.12.10").version == "0.20.2"
    assert find(shim, cwd=tmp_path / "project/deeper").version == "0.20.2"


@pytest.mark.parametrize("through", ["script", "link"])
def test_vllm_on_pythonpath_with_torch_in_an_environment_behind_python3(tmp_path, python, site, through):
    install(site, "vllm", "0.10.0")
    install(site, "torch", "2.11.0+cu130")
    install(site, "nvidia_nccl_cu13", "2.28.9")
    library = write(site / "nvidia/nccl/lib/libnccl.so.2")
    install(tmp_path / "first", "vllm", "0.20.2")
    front = write(tmp_path / "front/python3", f'#!/bin/sh\nexec "{python}" "$@"\n')
    if through == "link":
        front.unlink()
        front.symlink_to(python)
    env = {"PATH": str(front.parent), "PYTHONPATH": "first"}
    interpreter = interpreter_of(str(write(tmp_path / "vllm", "#!/usr/bin/env python3\n")), env)
    found = find(interpreter, tmp_path, **env)
    assert (found.version, found.regime, found.torch) == ("0.20.2", "C2", "2.11.0+cu130")
    assert (found.nccl, found.nccl_library) == ("2.28.9", str(library))
    assert find(interpreter, VLLM_NCCL_SO_PATH="/own/libnccl.so").nccl_library == "/own/libnccl.so"


def test_an_environment_sees_the_system_and_the_user_only_if_it_says_so(tmp_path, base, python):
    install(tmp_path / "base" / SITE, "vllm", "0.11.0")
    install(tmp_path / "home/.local" / SITE, "vllm", "0.27.0")
    open_python = make_venv(tmp_path / "open", base, system=True)
    assert find(python, HOME=tmp_path / "home").version is None
    assert find(open_python).version == find(base).version == "0.11.0"
    assert find(open_python, HOME=tmp_path / "home").version == "0.27.0"
    assert find(base, HOME=tmp_path / "home", PYTHONNOUSERSITE=1).version == "0.11.0"


@pytest.mark.parametrize("folder", ["local/lib/python3.12/dist-packages", "lib/python3/dist-packages"])
def test_debian_folders(tmp_path, base, folder):
    install(tmp_path / "base" / folder, "vllm", "0.9.0")
    assert find(base).regime == "A"


def test_the_import_path_is_that_of_a_real_interpreter(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    real_site, python = next(tmp_path.glob("env/lib/*/site-packages")), str(tmp_path / "env/bin/python")
    write(tmp_path / "source/file")
    write(real_site / "source.pth", f"# a comment\nimport os\n{tmp_path}/source\n")
    env = {"PYTHONPATH": f"{tmp_path}/first"}
    said = subprocess.check_output([python, "-c", "import sys; print(*sys.path, sep='\\n')"], env=env, text=True)
    assert import_path(python, env, "/") == [path for path in said.splitlines() if path.startswith(str(tmp_path))]


INIT, SNAPSHOT = "init_worker_distributed_environment(config)\n", "self.init_snapshot = MemorySnapshot()\n"


@pytest.mark.parametrize(
    ("regime", "worker", "cache", "utils"),
    [
        ("A", INIT, "", ""),
        ("B", f"{SNAPSHOT}self.requested_memory = 1\n{INIT}", "", ""),
        ("C1", INIT + SNAPSHOT, "gpu_memory_utilization: float = Field(default=0.9, gt=0)", ""),
        ("C2", INIT + SNAPSHOT, "gpu_memory_utilization: float = Field(default=0.92, gt=0)", ""),
        ("C2", INIT + SNAPSHOT, "", ""),
        ("C3", INIT + SNAPSHOT, "", "total_consumed"),
        ("D", INIT + SNAPSHOT, "enable_extensible_kv_cache", "total_consumed"),
        ("C3", "code that shows nothing", "", ""),
    ],
)
def test_the_code_outranks_the_version(python, site, regime, worker, cache, utils):
    install(site, "vllm", "0.30.1.dev5")
    files = {"__init__": "", "v1/worker/gpu_worker": worker, "config/cache": cache, "utils/mem_utils": utils}
    for name, text in files.items():
        write(site / f"vllm/{name}.py", text)
    assert find(python).regime == regime


@pytest.mark.parametrize("style", ["hook", "path"])
def test_an_editable_checkout_with_an_early_snapshot_patch(tmp_path, python, site, style):
    checkout = tmp_path / "my checkout"
    write(checkout / "vllm/__init__.py")
    write(checkout / "vllm/v1/worker/gpu_worker.py", f"if VLLM_INIT_SNAPSHOT_BEFORE_NCCL: {SNAPSHOT}{INIT}{SNAPSHOT}")
    if style == "hook":
        install(site, "vllm", "0.1.dev9")
        write(site / "vllm-0.1.dev9.dist-info/direct_url.json", f'{{"url": "{checkout.as_uri()}"}}')
    else:
        write(site / "easy-install.pth", f"{checkout}\n")
        write(checkout / "vllm.egg-info/PKG-INFO", "Version: 0.1.dev9\n")
    found = find(python)
    assert (found.version, found.regime, found.reads_early_snapshot) == ("0.1.dev9", "C2", True)


def test_only_third_party_plugins_that_will_load_are_listed(python, site):
    install(site, "vllm", "0.20.2", plugin="lora_filesystem_resolver")
    install(site, "sidecar_guard", "1", plugin="sidecar_guard")
    install(site, "patcher", "7.63", plugin="genesis_v7")
    install(site, "other", "2", plugin="other")
    assert find(python).plugins == {"genesis_v7": "7.63", "other": "2"}
    assert find(python, VLLM_PLUGINS="other,sidecar_guard").plugins == {"other": "2"}
    assert find(python, VLLM_PLUGINS="").plugins == {}


def test_a_pipe_in_place_of_a_file_does_not_block(python, site):
    install(site, "vllm", "0.20.2")
    os.mkfifo(site / "pipe.pth")
    assert find(python).version == "0.20.2"


def test_the_script_for_images_finds_the_same_and_imports_none_of_it(python, site):
    install(site, "vllm", "0.20.2")
    install(site, "patcher", "1", plugin="patcher")
    write(site / "vllm/__init__.py", "raise SystemExit(1)")
    write(site / "nvidia/nccl/lib/libnccl.so.2")
    command = [sys.executable, "-S", "-c", engine_for("vllm").inspection_script()]
    output = subprocess.check_output(command, env={"PYTHONPATH": str(site)})
    inside = engine_for("vllm").read_inspection(b"a banner" + output + b"goodbye\n", {})
    assert inside.interpreter == sys.executable
    inside.interpreter = str(python)
    assert inside == find(python)
    assert engine_for("vllm").read_inspection(subprocess.check_output(command, env={}), {}) is None


@pytest.mark.parametrize("answer", [b"", b"[]", b'{"version": 1}', b'{"regime": "Z"}', b'{"version": "\xff"}'])
def test_rubbish_from_an_image_is_no_installation(answer):
    assert engine_for("vllm").read_inspection(b"sidecar-installation " + answer, {}) is None
