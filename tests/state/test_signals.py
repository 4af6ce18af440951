import os

from sidecar.state.signals import is_enabled, open_wakeup_fifo, set_enabled, wake_daemon


def test_off_and_on_can_each_be_said_twice(tmp_path):
    folder = str(tmp_path / "new")
    for enabled in (True, False, False, True, True):
        set_enabled(folder, enabled)
        assert is_enabled(folder) == enabled


def test_the_bell_tells_whether_anyone_listens_and_never_blocks(tmp_path):
    assert not wake_daemon(str(tmp_path))
    bell = open_wakeup_fifo(str(tmp_path))
    assert all(wake_daemon(str(tmp_path)) for _ in range(70_000))  # more than the pipe holds
    assert os.read(bell, 1)
    os.close(bell)
    assert not wake_daemon(str(tmp_path))


def test_a_plain_file_in_the_bells_place_is_no_listener(tmp_path):
    (tmp_path / "bell").touch()
    assert not wake_daemon(str(tmp_path))
    bell = open_wakeup_fifo(str(tmp_path))
    assert wake_daemon(str(tmp_path))
    os.close(bell)
