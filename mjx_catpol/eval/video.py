"""Renders recorded episodes, and encodes MP4 and GIF files with imageio-ffmpeg's own ffmpeg."""

import fractions
import math
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import chex
import jax
import numpy as np

from mjx_catpol.envs.env import ControlEnv
from mjx_catpol.system import paths
from mjx_catpol.system.child_process import get_last_error_line
from mjx_catpol.system.files import replace_atomically

type ObserveFn = Callable[[np.ndarray], dict[str, np.ndarray]]

_TARGET_HEIGHT = 256  # Pixels. Smaller frames are upscaled, because video players would blur them.
_RENDER_BATCH_SIZE = 25
_MAX_FPS = 50.0  # The highest frame rate that GIF viewers support.


def make_observe_fn(env: ControlEnv) -> ObserveFn:
    """Returns a function from records [T, record_size] to observations [T, ...].

    The function pads its input to whole batches, so it compiles once for every T.
    """
    observe_batch = jax.jit(jax.vmap(env.observe))

    def observe_records(records: np.ndarray) -> dict[str, np.ndarray]:
        padded = np.pad(records, ((0, -len(records) % _RENDER_BATCH_SIZE), (0, 0)), "edge")
        batches = map(observe_batch, np.split(padded, len(padded) // _RENDER_BATCH_SIZE))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(records)], *batches)

    return observe_records


def write_video(path: str | os.PathLike[str], frames: np.ndarray, fps: float) -> None:
    """Encodes `frames` as a video.

    Args:
      path: A .mp4 or .gif file.
      frames: uint8 [T, height, width, 3].
      fps: Frames per second. Above 50, frames are dropped to preserve the playback speed.

    Raises:
      UserError: `path` has another suffix or is not writable.
      RunError: Encoding or writing failed. An existing file at `path` is unchanged.
    """
    chex.assert_shape(frames, (None, None, None, 3))
    path = paths.check_output_path(path, "--video", paths.VIDEO_SUFFIXES)
    stride = math.ceil(fps / _MAX_FPS - 1e-6)
    scale = max(_TARGET_HEIGHT // frames.shape[1], 1)
    frames, fps = frames[::stride].repeat(scale, 1).repeat(scale, 2), fps / stride
    encode_frames = _encode_gif if path.suffix.lower() == ".gif" else _encode_mp4
    with replace_atomically(path) as temporary_path:
        encode_frames(temporary_path, frames, fps)


def _encode_gif(path: Path, frames: np.ndarray, fps: float) -> None:
    import imageio.v3 as imageio  # Deferred, because most evaluations write no video.

    # GIF durations are whole centiseconds. Rounding the timestamps accumulates no error.
    timestamps = np.floor(np.arange(len(frames) + 1) * 100 / fps + 0.5).astype(int)
    milliseconds = (10 * np.diff(timestamps)).tolist()
    duration = milliseconds if len(frames) > 1 else milliseconds[0]
    path.write_bytes(
        imageio.imwrite("<bytes>", frames, extension=".gif", duration=duration, loop=0)
    )


def _encode_mp4(path: Path, frames: np.ndarray, fps: float) -> None:
    """Runs ffmpeg directly, because imageio's writer ignores its exit status."""
    import imageio_ffmpeg

    _, height, width, _ = frames.shape
    frame_rate = fractions.Fraction(fps).limit_denominator(1000)
    options = (
        f"-v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {frame_rate} -i - "
        # yuv420p requires an even width and height.
        "-vf scale=ceil(iw/2)*2:ceil(ih/2)*2 -vcodec libx264 -pix_fmt yuv420p -crf 25"
    )
    process = subprocess.run(
        [imageio_ffmpeg.get_ffmpeg_exe(), *options.split(), path],
        input=frames.tobytes(),
        capture_output=True,
    )
    if process.returncode or process.stderr:
        cause = get_last_error_line(process.stderr.decode(errors="replace"), process.returncode)
        raise OSError(f"ffmpeg failed: {cause}")
