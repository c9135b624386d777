"""The public interface of the renderer."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.typing import ArrayLike

from mjx_catpol.backend import Backend, detect_backend
from mjx_catpol.compiler import KernelError
from mjx_catpol.errors import UserError
from mjx_catpol.numerics.batching import make_unbatched_fn, map_in_blocks
from mjx_catpol.render.raycast.kernel_driver import build_kernels
from mjx_catpol.render.raycast.pipeline import RayCaster
from mjx_catpol.render.raycast.verification import verify_kernels
from mjx_catpol.render.raycast.viewport import Viewport
from mjx_catpol.render.raycast.xla_driver import render_in_chunks
from mjx_catpol.render.scene.elements import Edit
from mjx_catpol.render.scene.view import SceneInputs, SceneModel


class Renderer:
    """Renders a MuJoCo model from its body poses, as `mjr_render` does with default options.

    A call renders one frame. Under `jax.vmap`, all frames are culled and shaded together.

    Attributes:
      height: The image height, in pixels.
      width: The image width, in pixels.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        camera: int | str = 0,
        height: int = 64,
        width: int = 64,
        edited: Sequence[Edit] = (),
        backend: Backend | None = None,
    ) -> None:
        """Reads the model and precomputes the static parts of the image.

        Args:
          model: The model, which is copied.
          camera: The index or name of a camera.
          height: The image height, in pixels.
          width: The image width, in pixels.
          edited: The (model field, row) pairs that differ between episodes. A `body_pos` or
            `body_quat` entry only marks the body as dynamic; its pose is read from `xpos` and
            `xquat`.
          backend: Selects kernels or XLA operations. Defaults to that of JAX's default device.

        Raises:
          UserError: If an argument is invalid, or the model uses an unsupported feature.
        """
        for name, size in (("height", height), ("width", width)):
            if not isinstance(size, int | np.integer) or size < 1:
                raise UserError(f"The image {name} must be a positive integer, not {size!r}.")
        self.height, self.width = int(height), int(width)
        self._backend = backend or detect_backend()
        self._scene = SceneModel(copy.copy(model), camera, edited)
        fovy = np.radians(model.cam_fovy[self._scene.camera_id])
        self._viewport = Viewport(
            height=self.height,
            width=self.width,
            pixel_size=float(2 * np.tan(fovy / 2) / height),
            is_multisampled=model.vis.quality.offsamples > 0,
        )
        with np.errstate(all="ignore"):  # Rays that miss are also evaluated, then masked.
            self._ray_caster = RayCaster(self._scene, self._viewport)

    def __call__(
        self, xpos: ArrayLike, xquat: ArrayLike, edits: Mapping[Edit, ArrayLike] | None = None
    ) -> jax.Array:
        """Renders one frame, in float32 and without a gradient.

        Args:
          xpos: [nbody, 3] body positions in world space.
          xquat: [nbody, 4] body orientations in world space, as (w, x, y, z).
          edits: A value [3] for each geom, site and light entry of `edited`.

        Returns:
          uint8 [height, width, 3] RGB, top row first.

        Raises:
          UserError: If an argument has the wrong shape, or an edit is missing.
        """
        body_count, edits = self._scene.model.nbody, edits or {}
        edit_values = {
            key: _validate_input(f"the edit {key}", edits.get(key), (3,))
            for key in self._scene.edited_values
        }
        inputs = SceneInputs(
            xpos=_validate_input("xpos", xpos, (body_count, 3)),
            xquat=_validate_input("xquat", xquat, (body_count, 4)),
            edits=edit_values,
        )
        return self._render_frame(inputs)

    @functools.cached_property
    def _render_frame(self) -> Callable[[SceneInputs], jax.Array]:
        """The backend's kernels if they pass their check, and XLA operations otherwise."""
        # On a CPU, kernels are slower than XLA's operations, which use SIMD instructions.
        if (target := self._backend.kernel_target) and not self._backend.is_cpu:
            render_frame = jax.jit(build_kernels(self._ray_caster, target))
            try:
                verify_kernels(render_frame, self._ray_caster, target)
            except KernelError as error:
                message = "the render kernels are replaced by plain XLA, which is much slower"
                warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=1)
            else:
                return render_frame
        return jax.jit(make_unbatched_fn(self._render_batch))

    def _render_batch(self, inputs: SceneInputs) -> jax.Array:
        """Renders blocks of frames sequentially, which bounds temporary memory."""
        max_frame_count = self._backend.render_block_size // self._viewport.tile_count
        images = map_in_blocks(self._render_block, inputs, max_frame_count)
        return images[:, -self.height :, : self.width]

    def _render_block(self, inputs: SceneInputs) -> jax.Array:
        return render_in_chunks(self._ray_caster, inputs, self._backend.render_chunk_size)


def _validate_input(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    """Checks the shape of `value`, and returns it as float32 without a gradient."""
    actual_shape = None if value is None else np.shape(value)
    if actual_shape != shape:
        raise UserError(f"The renderer expected {name} of shape {shape}, but got {actual_shape}.")
    return jax.lax.stop_gradient(jnp.asarray(value, jnp.float32))
