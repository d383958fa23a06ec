import os
import stat

import pytest

from divide_fast.atomic import write_atomically


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_replacing_a_file_keeps_its_mode_and_is_never_more_readable(tmp_path, monkeypatch, mode):
    path, temporary_modes = tmp_path / "model", []
    path.write_bytes(b"old")
    path.chmod(mode)
    monkeypatch.setattr(os, "fsync", lambda descriptor: temporary_modes.append(os.fstat(descriptor).st_mode & 0o777))
    write_atomically(path, b"new")
    assert (path.read_bytes(), get_mode(path), temporary_modes) == (b"new", mode, [0o600])
    assert list(tmp_path.iterdir()) == [path]


def test_a_new_file_has_the_default_mode(tmp_path):
    (tmp_path / "expected").touch()
    write_atomically(tmp_path / "model", b"new")
    assert get_mode(tmp_path / "model") == get_mode(tmp_path / "expected")


@pytest.mark.skipif(os.geteuid() != 0, reason="changing a file's owner requires root")
@pytest.mark.parametrize("can_chown", [True, False])
def test_group_permissions_stay_with_their_group(tmp_path, monkeypatch, can_chown):
    def reject_chown(*_):
        raise PermissionError

    path = tmp_path / "model"
    path.write_bytes(b"old")
    path.chmod(0o640)
    os.chown(path, 1234, 1234)
    if not can_chown:
        monkeypatch.setattr(os, "chown", reject_chown)
    write_atomically(path, b"new")
    expected = (1234, 1234, 0o640) if can_chown else (0, os.getegid(), 0o600)
    assert (path.stat().st_uid, path.stat().st_gid, get_mode(path)) == expected
