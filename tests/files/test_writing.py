import errno
import os

import pytest

from anchorcore.files import InputError, write_text


def test_preserves_symlink_and_permissions(write_files, tmp_path):
    path, link = write_files({"a.txt": "old"}), tmp_path / "link"
    path.chmod(0o640)
    link.symlink_to(path)
    write_text(link, "é\n")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == ("é\n".encode(), 0o640)
    assert link.is_symlink()


def test_rejects_alias_of_input(write_files, tmp_path):
    path = write_files({"a.txt": "old"})
    (tmp_path / "soft").symlink_to(path)
    (tmp_path / "hard").hardlink_to(path)
    for name in ("a.txt", "soft", "hard"):
        with pytest.raises(InputError, match="one of the inputs"):
            write_text(tmp_path / name, "new", inputs=[tmp_path / "gone", path])
    assert path.read_text() == "old"


def test_failure_leaves_file_unchanged(write_files, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left")

    path = write_files({"a.txt": "old"})
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        write_text(path, "new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("name", "message"), [(".", "not a regular file"), ("a/b", "no directory")]
)
def test_rejects_invalid_output_path(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        write_text(tmp_path / name, "")
