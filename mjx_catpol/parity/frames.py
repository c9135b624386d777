"""Compares the port's frames with those that dm_control renders with OpenGL."""

from pathlib import Path

import jax
import numpy as np

from mjx_catpol.parity.limits import Limits
from mjx_catpol.parity.metrics import Metric
from mjx_catpol.parity.port import Port
from mjx_catpol.parity.reference import Transitions

# A pixel is moving if a channel differs by more than this from its median over the frames.
_MOVING_THRESHOLD = 16
_MIN_SQUARED_ERROR = 1e-10  # Caps the PSNR at 100 dB, because JSON has no infinity.
_IMAGE_COLUMN_COUNT, _IMAGE_SCALE, _DIFFERENCE_GAIN = 8, 3, 4


def compare_frames(
    port: Port, transitions: Transitions, limits: Limits, image_path: Path | None
) -> list[Metric]:
    """Returns the PSNR, in dB, over all pixels and over the moving pixels.

    Args:
      port: The port under test.
      transitions: Reference data that includes frames.
      limits: The task's limits.
      image_path: Where to write an image of both sets of frames and their difference, if at all.
    """
    states = jax.tree.map(lambda leaf: leaf[list(transitions.frames)], transitions.states)
    actual = np.asarray(port.render_scenes(jax.vmap(port.env.get_scene)(states)), float)
    expected = np.array(list(transitions.frames.values()), float)
    is_moving = (np.abs(expected - np.median(expected, axis=0)) > _MOVING_THRESHOLD).any(-1)
    if image_path:
        _write_comparison_image(image_path, actual, expected)
    error = actual - expected
    return [
        Metric("frames", _compute_psnr(error), limits.frames, higher_is_better=True),
        Metric("moving", _compute_psnr(error[is_moving]), limits.moving, higher_is_better=True),
    ]


def _compute_psnr(error: np.ndarray) -> float:
    return float(-10 * np.log10(np.maximum(np.mean((error / 255) ** 2), _MIN_SQUARED_ERROR)))


def _write_comparison_image(path: Path, actual: np.ndarray, expected: np.ndarray) -> None:
    """Writes three rows of frames: dm_control's, the port's, and their amplified difference."""
    import imageio.v3 as imageio

    indices = np.linspace(0, len(actual) - 1, _IMAGE_COLUMN_COUNT).astype(int)
    difference = _DIFFERENCE_GAIN * np.abs(actual - expected)
    rows = [np.hstack(list(frames[indices])) for frames in (expected, actual, difference)]
    image = np.vstack(rows).clip(0, 255).astype(np.uint8)
    imageio.imwrite(path, image.repeat(_IMAGE_SCALE, 0).repeat(_IMAGE_SCALE, 1))
