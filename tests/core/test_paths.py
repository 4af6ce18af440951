import os

import pytest

from sidecar.core.paths import writable_by_others, write_if_changed


def test_a_file_is_replaced_only_when_its_content_changes(tmp_path):
    path = tmp_path / "file"
    assert write_if_changed(str(path), b"one", 0o640)
    first = path.stat().st_ino
    assert not write_if_changed(str(path), b"one", 0o600)
    assert (path.stat().st_ino, path.stat().st_mode & 0o777) == (first, 0o600)
    assert write_if_changed(str(path), b"two", 0o600)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"two", ["file"])


@pytest.mark.parametrize(
    ("mode", "above_is_unsafe", "itself_is_unsafe"), [(0o755, False, False), (0o777, True, True), (0o1777, False, True)]
)
def test_a_path_is_trusted_only_if_no_other_user_can_replace_it(tmp_path, mode, above_is_unsafe, itself_is_unsafe):
    folder = tmp_path / "folder"
    (folder / "inner").mkdir(parents=True, mode=0o755)
    folder.chmod(mode)
    (tmp_path / "link").symlink_to(folder / "inner")
    for inside in (folder / "inner", tmp_path / "link"):
        assert writable_by_others(str(inside)) == (str(folder) if above_is_unsafe else None)
    assert writable_by_others(str(folder)) == (str(folder) if itself_is_unsafe else None)
