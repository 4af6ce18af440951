import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest

from sidecar.survey import guard_files
from sidecar.survey.guard_files import guard_folder, install_guard


@pytest.fixture
def state(tmp_path):
    return str(tmp_path / "state")


def contents(folder):
    return {
        str(path.relative_to(folder)): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in (Path(folder), *Path(folder).rglob("*"))
    }


def test_the_folder_holds_one_plugin_that_anyone_may_read(state):
    planned = guard_folder(state)
    assert not os.path.exists(state)
    umask = os.umask(0o077)
    try:
        assert install_guard(state) == planned
    finally:
        os.umask(umask)
    (distribution,) = metadata.distributions(path=[planned])
    assert [(point.group, point.name) for point in distribution.entry_points] == [
        ("vllm.general_plugins", "sidecar_guard")
    ]
    assert sorted(mode & 0o777 for mode, _ in contents(planned).values()) == [0o644] * 3 + [0o755] * 2


def test_other_content_gets_another_folder(state, monkeypatch):
    before = guard_folder(state)
    monkeypatch.setitem(guard_files._contents(), "sidecar_guard.py", b"# newer")
    assert guard_folder(state) != before


def test_a_sound_folder_is_not_written_again_even_after_use(state):
    folder = install_guard(state)
    subprocess.run([sys.executable, "-c", "import sidecar_guard"], env={"PYTHONPATH": folder}, umask=0o022, check=True)
    assert os.path.isdir(f"{folder}/__pycache__")
    inode = os.stat(folder).st_ino
    assert os.stat(install_guard(state)).st_ino == inode


def link_elsewhere(folder):
    moved = shutil.move(folder / "sidecar_guard.py", folder.parent.parent)
    (folder / "sidecar_guard.py").symlink_to(moved)


def share_bytecode(folder):
    (folder / "__pycache__").mkdir()
    (folder / "__pycache__").chmod(0o777)


def replace_with_a_file(folder):
    shutil.rmtree(folder)
    folder.touch(0o644)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "sidecar_guard.py").write_text(""),
        lambda folder: (folder / "sidecar_guard.py").chmod(0o666),
        lambda folder: (folder / "torch.py").touch(),
        lambda folder: next(folder.glob("*/entry_points.txt")).unlink(),
        lambda folder: folder.chmod(0o700),
        link_elsewhere,
        share_bytecode,
        replace_with_a_file,
    ],
)
def test_damage_is_repaired(state, damage):
    folder = install_guard(state)
    sound = contents(folder)
    damage(Path(folder))
    assert contents(install_guard(state)) == sound
    assert os.listdir(os.path.dirname(folder)) == [os.path.basename(folder)]


def test_sixteen_launches_at_once_all_see_a_whole_folder(state, tmp_path):
    sound = contents(install_guard(str(tmp_path / "other")))
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda _: contents(install_guard(state)), range(16))) == [sound] * 16


@pytest.mark.parametrize("levels_up", [0, 1, 2, 3])
def test_a_folder_that_others_could_write_is_refused(state, levels_up):
    folder = Path(install_guard(state))
    shared = [folder, *folder.parents][levels_up]
    shared.chmod(0o777)
    with pytest.raises(OSError, match=f"another user could write to {shared}$"):
        install_guard(state)


def test_a_state_folder_that_cannot_be_made_is_an_os_error(tmp_path):
    (tmp_path / "file").touch(0o644)
    with pytest.raises(NotADirectoryError):
        install_guard(str(tmp_path / "file" / "state"))
