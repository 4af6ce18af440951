"""The environment that the sidecar expects is compared with the one that real uv picks."""

import shutil
import sys

import pytest

from tests.support.recording_engine import GUARD, command, fractions, install, received, resolved, rewritten

MODULE = "-m vllm.entrypoints.openai.api_server --model m"


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("uv")
    install(root / "project" / ".venv", "0.11.0")
    install(root / "active", "0.12.0")
    install(root / "loose" / ".venv", "0.13.0")
    (root / "project" / "sub").mkdir()
    (root / "project" / "pyproject.toml").write_text(
        '[project]\nname = "p"\nversion = "1"\nrequires-python = ">=3.8"\n'
    )
    (root / "vars").write_text('# cards\nexport CUDA_VISIBLE_DEVICES="1"\nPYTHONPATH=${BASE}/lib # mine\n')
    return root


def uv_command(line, tree, folder="", **env):
    if not shutil.which("uv"):
        pytest.skip("needs uv")
    quiet = {"UV_OFFLINE": 1, "UV_NO_SYNC": 1, "UV_NO_CONFIG": 1, "UV_CACHE_DIR": tree / "cache", "HOME": tree}
    return command(line.format(tree=tree), tree / folder, **quiet, **env)


@pytest.mark.parametrize(
    ("line", "folder", "active", "venv"),
    [
        (f"uv run {MODULE}", "", True, "active"),
        ("uv run vllm serve m", "project/sub", False, "project/.venv"),
        (f"uv run python {MODULE}", "project", True, "project/.venv"),
        ("uv run --active vllm serve m", "project", True, "active"),
        ("uv run --no-project -- vllm serve m", "project", True, "active"),
        (f"uv -q run --project project {MODULE}", "", False, "project/.venv"),
        ("uv --directory=project run vllm serve m", "", False, "project/.venv"),
        ("env -C loose uv run vllm serve m", "", False, "loose/.venv"),
        ("uv run --python {tree}/loose/.venv/bin/python vllm serve m", "", True, "loose/.venv"),
        (f"uv run -p 3.{sys.version_info[1]} vllm serve m", "", True, "active"),
    ],
)
def test_uv_run(tree, line, folder, active, venv):
    launch = uv_command(line, tree, folder, **({"VIRTUAL_ENV": tree / "active"} if active else {}))
    argv, env = received(launch)
    assert env["VIRTUAL_ENV"] == str(tree / venv)
    assert resolved(launch).installation.interpreter.startswith(f"{tree / venv}/bin/python")
    assert (fractions(argv), env["PYTHONPATH"]) == ([0.8], GUARD.folder)


def test_an_env_file_is_read_and_its_pythonpath_kept(tree):
    launch = uv_command("uv run --env-file ../vars vllm serve m", tree, "loose", BASE="/base")
    env = received(launch)[1]
    assert (env["PYTHONPATH"], env["CUDA_VISIBLE_DEVICES"]) == (f"{GUARD.folder}:/base/lib", "1")
    assert resolved(launch).gpus == [1]


@pytest.mark.parametrize(
    ("line", "version"),
    [
        ("uvx vllm@0.10.2 serve m", "0.10.2"),
        ("uvx --from 'vllm[audio]==0.10.1' --torch-backend auto vllm serve m", "0.10.1"),
        ("uv tool run vllm==0.10.0 serve m", "0.10.0"),
        ("uv run --with vllm==0.9.2 vllm serve m", "0.9.2"),
        ("uvx vllm serve m", "0.20.2"),
        ("uvx vllm@latest serve m", None),
        ("uv run --with 'vllm>0.9' vllm serve m", None),
        ("uv run --isolated vllm serve m", None),
        ("uv run -p 3.2 vllm serve m", None),
    ],
)
def test_an_environment_built_on_the_spot_has_only_its_pinned_version(prefix, tmp_path, line, version):
    (tmp_path / "vllm").symlink_to(prefix)
    launch = command(line, tmp_path, path=[prefix / "bin"], VIRTUAL_ENV=prefix, UV_TOOL_DIR=tmp_path)
    installation = resolved(launch).installation
    assert (installation and installation.version) == version
    new = rewritten(launch)
    assert new.argv[: len(launch.argv)] == launch.argv and fractions(new.argv) == [0.8]
