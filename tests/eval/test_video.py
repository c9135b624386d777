"""Tests video encoding."""

import shlex

import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

from mjx_catpol.errors import RunError
from mjx_catpol.eval.video import write_video


@pytest.mark.parametrize("filename", ["clip.mp4", "clip.gif"])
def test_write_video_needs_no_system_ffmpeg(filename, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    gray_levels = np.arange(0, 240, 20, np.uint8)
    frames = np.broadcast_to(gray_levels[:, None, None, None], (12, 64, 64, 3))
    write_video(tmp_path / filename, frames, fps=100)  # Keeps every second frame, at 50 fps.
    decoded = np.array(imageio.mimread(tmp_path / filename))
    np.testing.assert_allclose(decoded.reshape(6, -1).min(1), gray_levels[::2], atol=4)


def make_noise_frames(frame_count):
    return np.random.default_rng(0).integers(256, size=(frame_count, 257, 3, 3), dtype=np.uint8)


@pytest.mark.parametrize("fps", [12.5, 1 / 0.03, 40, 50, 80])
def test_gif_plays_in_real_time(fps, tmp_path):
    write_video(tmp_path / "clip.gif", make_noise_frames(24), fps)
    with Image.open(tmp_path / "clip.gif") as image:
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(image)]
    assert sum(durations) == pytest.approx(24 * 1000 / fps)
    assert min(durations) >= 20  # Viewers slow down a shorter frame.


@pytest.mark.parametrize(("filename", "frame_count"), [("-a:b.mp4", 3), ("a.gif", 1)])
def test_write_video_accepts_any_filename_and_size(filename, frame_count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(filename, make_noise_frames(frame_count), fps=25)
    assert len(imageio.mimread(tmp_path / filename)) == frame_count


def test_failed_mp4_write_raises_and_keeps_existing_file(tmp_path, monkeypatch):
    launcher = tmp_path / "ffmpeg"  # Its writes beyond one block fail, as on a full disk.
    executable = shlex.quote(imageio_ffmpeg.get_ffmpeg_exe())
    launcher.write_text(f'#!/bin/sh\ntrap "" XFSZ\nulimit -f 1\nexec {executable} "$@"\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(launcher))
    path = tmp_path / "clip.mp4"
    path.write_text("original")
    with pytest.raises(RunError, match=r"cannot write .*clip\.mp4: ffmpeg failed: .*too large"):
        write_video(path, make_noise_frames(3), fps=25)
    assert path.read_text() == "original"
