"""Compares the kernels' frames with NumPy's, to detect a faulty compiler, driver or launch."""

import concurrent.futures
from collections.abc import Callable

import jax
import numpy as np

from mjx_catpol.compiler import KernelError, Target
from mjx_catpol.render.raycast import color
from mjx_catpol.render.raycast.pipeline import RayCaster
from mjx_catpol.render.scene.view import SceneInputs

_FRAME_COUNT = 4
_MAX_TILE_COUNT = 128  # Of each kind of tile. It bounds NumPy's time for any image size.
_MAX_CHANNEL_ERROR = 2
# Rounding moves a few samples across the edge of a solid or a shadow.
_MAX_MISMATCH_FRACTION = 0.005

type FrameFn = Callable[[SceneInputs], jax.Array]


def get_devices_to_verify(target: Target) -> list[jax.Device]:
    """Returns one local device of each kind that runs `target`; none if it is only lowered."""
    platform = "gpu" if target == "cuda" else "cpu"
    devices = {d.device_kind: d for d in jax.local_devices() if d.platform == platform}
    return list(devices.values())


def verify_kernels(render_frame: FrameFn, ray_caster: RayCaster, target: Target) -> None:
    """Checks a result of `build_kernels` on a few poses. It may be called while tracing.

    Raises:
      KernelError: The kernels cannot be compiled or launched, or their frames are wrong.
    """
    for device in get_devices_to_verify(target):
        _verify_on_device(render_frame, ray_caster, device)


def _verify_on_device(render_frame: FrameFn, ray_caster: RayCaster, device: jax.Device) -> None:
    inputs = ray_caster.scene.sample_inputs(_FRAME_COUNT)

    def run_kernels() -> np.ndarray:
        return np.asarray(jax.jit(jax.vmap(render_frame))(jax.device_put(inputs, device)))

    # Another thread is outside the caller's traces and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as executor, np.errstate(all="ignore"):
        future = executor.submit(run_kernels)
        expected = _shade_sample_tiles(ray_caster, inputs)
        try:
            actual = future.result()
        except jax.errors.JaxRuntimeError as error:
            raise KernelError(f"the launch on {device.device_kind} failed: {error}") from error
    is_sampled = expected >= 0
    errors = np.abs(actual[is_sampled].astype(int) - color.unpack_bytes(expected[is_sampled]))
    mismatch_fraction = np.mean(errors.max(-1) > _MAX_CHANNEL_ERROR)
    if mismatch_fraction > _MAX_MISMATCH_FRACTION:
        raise KernelError(
            f"{mismatch_fraction:.1%} of the checked pixels are wrong on {device.device_kind},"
            f" above the limit of {_MAX_MISMATCH_FRACTION:.1%}"
        )


def _shade_sample_tiles(ray_caster: RayCaster, inputs: SceneInputs) -> np.ndarray:
    """Returns packed colors [B, height, width], which are -1 outside a sample of the tiles."""
    viewport = ray_caster.viewport
    frames = ray_caster.list_solids(ray_caster.transform_solids(inputs))
    masks = ray_caster.cull_tiles(frames, viewport.tile_indices)
    # Samples at every cost, because the tiles with several solids or a shadow are rare.
    kinds = [np.flatnonzero(masks.cost.clip(max=4) == cost) for cost in range(5)]
    flat_index = np.concatenate([kind[:: len(kind) // _MAX_TILE_COUNT + 1] for kind in kinds])
    pixels, _ = ray_caster.shade_tiles(frames, masks, flat_index.astype(np.int32))
    colors = np.full((len(inputs.xpos), len(pixels), viewport.tile_count), -1, np.int32)
    frame_index, tile_index = np.divmod(flat_index, viewport.tile_count)
    colors[frame_index, :, tile_index] = pixels.T
    return viewport.arrange_pixels(colors)
