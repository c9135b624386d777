"""The reference implementation of the tasks: dm_control, on the CPU."""

import functools
import logging
import os
import subprocess
import sys
from types import ModuleType
from typing import Any

import numpy as np

from mjx_catpol.envs import names
from mjx_catpol.errors import UserError
from mjx_catpol.system.dm_control import require_dm_control

_OPENGL_PROBE = (
    "from dm_control import mujoco; mujoco.Physics.from_xml_string('<mujoco/>').render(8, 8)"
)
_DEFAULT_CAMERAS = {"quadruped": 2}  # As in Dreamer. Other domains use camera 0.


def require_opengl(hint: str = "") -> None:
    """Checks that dm_control can render.

    Args:
      hint: Text to append, in parentheses, to the error about OpenGL.

    Raises:
      UserError: If dm_control or OpenGL is missing. The message has the install command.
    """
    if not has_opengl():
        raise UserError(
            f"dm_control renders with OpenGL, and MUJOCO_GL={_get_opengl_backend()} failed to"
            " initialize. On Debian or Ubuntu: apt-get install libegl1 libopengl0 libgl1-mesa-dri"
            + (hint and f" ({hint})")
        )
    import_suite()


def has_opengl() -> bool:
    """Returns whether dm_control can render.

    Raises:
      UserError: If dm_control is not installed.
    """
    require_dm_control()
    return _probe_opengl()


def import_suite() -> ModuleType:
    """Returns `dm_control.suite`, with rendering disabled if OpenGL is missing.

    Raises:
      UserError: If dm_control is not installed.
    """
    os.environ["MUJOCO_GL"] = _get_opengl_backend() if has_opengl() else "off"
    logging.getLogger("absl").setLevel(logging.ERROR)
    from dm_control import suite

    return suite


@functools.cache
def _probe_opengl() -> bool:
    # In a child process: dm_control fixes its backend at import, and a broken one can abort.
    environment = os.environ | {"MUJOCO_GL": _get_opengl_backend()}
    command = [sys.executable, "-c", _OPENGL_PROBE]
    return subprocess.run(command, env=environment, capture_output=True).returncode == 0


def _get_opengl_backend() -> str:
    """Returns `MUJOCO_GL` if it is set, or else the platform's backend that needs no display."""
    return os.environ.get("MUJOCO_GL") or ("egl" if sys.platform == "linux" else "glfw")


class DmControlEnv:
    """A dm_control task with the actions, observations and action repeat of `mjx_catpol.load`.

    Attributes:
      env: dm_control's `Environment`.
      physics: Its `Physics`.
      action_size: The number of actuators.
    """

    def __init__(
        self,
        name: str,
        seed: int,
        obs: str = "pixels",
        action_repeat: int = 2,
        image_size: int = 64,
        camera: int | str | None = None,
    ) -> None:
        """Loads a task. `seed` seeds its initial states; other arguments are as for `load`.

        Raises:
          UserError: If `name` is not in `TASKS`, dm_control is not installed, or `obs` includes
            pixels and OpenGL is missing.
        """
        domain, task_name = names.SUITE[names.resolve_suite_task(name)]
        if obs != "state":
            require_opengl()
        self.env = import_suite().load(domain, task_name, task_kwargs={"random": seed})
        self.physics = self.env.physics
        action_spec = self.env.action_spec()
        self.action_size = action_spec.shape[0]
        self._ctrl_center = (action_spec.maximum + action_spec.minimum) / 2
        self._ctrl_half_range = (action_spec.maximum - action_spec.minimum) / 2
        self._obs, self._action_repeat, self._image_size = obs, action_repeat, image_size
        self._camera = _DEFAULT_CAMERAS.get(domain, 0) if camera is None else camera

    def reset(self) -> dict[str, np.ndarray]:
        """Starts an episode, and returns the observations that `obs` names."""
        return self._get_observations(self.env.reset())

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool]:
        """Applies `action` [action_size] for `action_repeat` control steps.

        Returns:
          The observations, the sum of the rewards, and whether the episode has ended.
        """
        reward = 0.0
        for _ in range(self._action_repeat):
            time_step = self.env.step(self.compute_ctrl(action))
            reward += time_step.reward
            if time_step.last():
                break
        return self._get_observations(time_step), reward, time_step.last()

    def compute_ctrl(self, action: np.ndarray) -> np.ndarray:
        """Clips `action` [action_size] to [-1, 1], and maps it onto the actuators' ranges."""
        return self._ctrl_center + self._ctrl_half_range * np.clip(action, -1, 1)

    def render_frame(self) -> np.ndarray:
        """Renders the current state with OpenGL, to uint8 [image_size, image_size, 3]."""
        if self._obs == "state":  # Otherwise the constructor has checked.
            require_opengl()
        return self.physics.render(self._image_size, self._image_size, camera_id=self._camera)

    def _get_observations(self, time_step: Any) -> dict[str, np.ndarray]:
        observations = {}
        if self._obs != "state":
            observations["pixels"] = self.render_frame()
        if self._obs != "pixels":
            observations["state"] = np.concatenate(list(time_step.observation.values()), axis=None)
        return observations
