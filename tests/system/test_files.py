"""Atomic replacement of output files."""

import errno
import os

import pytest

from mjx_catpol.errors import RunError, UserError
from mjx_catpol.system.files import replace_atomically
from mjx_catpol.system.paths import check_output_path


def test_replace_atomically_keeps_original_on_failure(tmp_path):
    path = tmp_path / "scores.json"
    path.write_text("original")
    with (
        pytest.raises(RunError, match=r"cannot write .*scores\.json: No space"),
        replace_atomically(path) as temporary_path,
    ):
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert path.read_text() == "original" and list(tmp_path.iterdir()) == [path]


def test_replace_atomically_preserves_symbolic_link(tmp_path):
    link = tmp_path / "link.json"
    link.symlink_to("target.json")
    with replace_atomically(link) as temporary_path:
        temporary_path.write_text("new")
    assert link.is_symlink() and (tmp_path / "target.json").read_text() == "new"


def test_check_output_path_rejects_special_file(tmp_path):
    os.mkfifo(tmp_path / "clip.mp4")
    with pytest.raises(UserError, match="cannot be written"):
        check_output_path(tmp_path / "clip.mp4", "--video", (".mp4",))
