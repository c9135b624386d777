"""A task as a brax environment, with action repeat, a time limit and pixel observations."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from mjx_catpol.backend import Backend, detect_backend
from mjx_catpol.backend.libraries import Env, State
from mjx_catpol.envs import names
from mjx_catpol.envs.registry import make_task
from mjx_catpol.envs.task import Motion, Physics, Task, View
from mjx_catpol.errors import UserError
from mjx_catpol.physics.engine import read_loads
from mjx_catpol.physics.state import Loads, StepContext
from mjx_catpol.render import Renderer

__all__ = ["ControlEnv", "EnvState", "load"]

_OBSERVATION_KEYS = {"pixels": ("pixels",), "state": ("state",), "both": ("pixels", "state")}


class EnvState(struct.PyTreeNode):
    """The complete state of one environment.

    A field of size 0 is stored as None, because `shard_map` in jax 0.11 crashes on empty arrays.

    Attributes:
      qpos: [nq].
      qvel: [nv].
      act: [na], actuator activations.
      qacc: [nv], the solver's warm start.
      edits: [edit_size], this episode's values of the task's `edited` model rows.
      observation: [state_size], dm_control's observation.
      steps: [] int32, control steps since the start of the episode.
    """

    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array | None
    qacc: jax.Array
    edits: jax.Array | None
    observation: jax.Array
    steps: jax.Array

    @classmethod
    def from_motion(cls, motion: Motion, observation: Any, steps: Any) -> Self:
        """Returns the state with the fields of `motion`, the empty ones replaced by None."""
        fields: dict[str, Any] = {
            name: value if len(value) else None for name, value in vars(motion).items()
        }
        return cls(**fields, observation=observation, steps=steps)

    @property
    def motion(self) -> Motion:
        """The fields that the physics integrates."""
        act, edits = (self.qpos[:0] if value is None else value for value in (self.act, self.edits))
        return Motion(qpos=self.qpos, qvel=self.qvel, act=act, qacc=self.qacc, edits=edits)


class _RepeatCarry(NamedTuple):
    state: EnvState
    reward_sum: jax.Array


class _TaskSignature(NamedTuple):
    state_size: int
    reads_loads: bool  # whether the task reads forces, which a step must then return


def load(
    task: str | Task,
    obs: str = "pixels",
    action_repeat: int = 2,
    image_size: int | tuple[int, int] = 64,
    camera: int | str | None = None,
    backend: Backend | None = None,
) -> "ControlEnv":
    """Builds the brax environment of a task.

    Args:
      task: A name in `TASKS` in any accepted spelling, the path of a task file, or a `Task`.
      obs: What an agent observes: "pixels", "state" or "both".
      action_repeat: Control steps per action.
      image_size: The side of a square frame, or (height, width), in pixels.
      camera: The index or name of a camera of the model. Defaults to the task's.
      backend: Defaults to the backend of JAX's default device.

    Raises:
      UserError: If an argument is invalid or the model has an unsupported feature.
    """
    if not isinstance(task, Task):
        task = make_task(names.resolve_task(str(task)))
    return ControlEnv(
        task,
        obs=obs,
        action_repeat=action_repeat,
        image_size=image_size,
        camera=camera,
        backend=backend or detect_backend(),
    )


class ControlEnv(Env):
    """One environment of a task. Every method is unbatched; batch with `vmap`.

    `reset` and `step` implement brax's `Env`. They are composed of `init_state`, `advance_state`,
    `record` and `observe`, which implement `protocol.Environment` for loops that store a few
    floats per frame and render later.

    The arguments are those of `load`, and optionally `physics`: that of another environment with
    an equal model, `edited` and backend, whose traces are then reused.
    """

    def __init__(
        self,
        task: Task,
        *,
        obs: str,
        action_repeat: int,
        image_size: int | tuple[int, int],
        camera: int | str | None,
        backend: Backend,
        physics: Physics | None = None,
    ) -> None:
        if obs not in _OBSERVATION_KEYS:
            raise UserError(f"obs must be one of {', '.join(_OBSERVATION_KEYS)}, not {obs!r}")
        is_integer = isinstance(action_repeat, int | np.integer)
        if not (is_integer and 1 <= action_repeat <= task.episode_length):
            raise UserError(
                f"action_repeat must be an integer from 1 to {task.episode_length},"
                f" not {action_repeat!r}"
            )
        self.task = task
        self._backend = backend
        self.physics = physics or Physics(task.model, task.edited, backend)
        self._evaluate_task_tile = self.physics.compile_view_function(self._evaluate_task)
        self.obs_keys = _OBSERVATION_KEYS[obs]
        self.action_repeat = int(action_repeat)
        self.episode_length = task.episode_length
        self.agent_steps = math.ceil(task.episode_length / action_repeat)
        self.camera = task.camera if camera is None else camera
        height, width = np.broadcast_to(image_size, 2).tolist()
        self.image_shape = (height, width, 3)
        self.scene_size = task.model.nq + self.physics.edits.size
        if "pixels" in self.obs_keys:
            _ = self._renderer  # Rejects an unsupported scene now, not at the first frame.
        # Jitted, so that each is traced once however many callers it has.
        self.init_state = jax.jit(self._init_state)
        self.advance_state = jax.jit(self._advance_state)
        self.render_scene = jax.jit(self._render_scene)

    def reset(self, rng: jax.Array) -> State:
        """Samples the initial state of an episode."""
        return self._make_brax_state(self.init_state(rng), reward=jnp.zeros(()))

    def step(self, state: State, action: jax.Array) -> State:
        """Applies `action` [action_size], clipped to [-1, 1], for `action_repeat` control steps.

        `done` marks the time limit, which is a truncation. There is no automatic reset.
        """
        next_state = self._make_brax_state(*self.advance_state(state.pipeline_state, action))
        # Wrappers store their own entries in `metrics` and `info`.
        return next_state.replace(metrics=state.metrics, info=state.info | next_state.info)

    @property
    def observation_size(self) -> dict[str, tuple[int, ...]]:
        """The shape of each entry of `State.obs`."""
        pixel_shapes = {"pixels": self.image_shape} if "pixels" in self.obs_keys else {}
        return pixel_shapes | {"state": (self.state_size,)}

    @property
    def action_size(self) -> int:
        """The number of actuators."""
        return int(self.task.model.nu)

    @property
    def backend(self) -> str:
        """The name of the physics pipeline, in brax's terms."""
        return "mjx"

    @property
    def state_size(self) -> int:
        """The length of the "state" observation."""
        return self._task_signature.state_size

    @property
    def record_size(self) -> int:
        """The length of the result of `record`."""
        return sum(self.scene_size if key == "pixels" else self.state_size for key in self.obs_keys)

    def from_dm_control(self, physics: Any) -> State:
        """Returns the current state of a dm_control `Physics` of the same task.

        Raises:
          UserError: If `physics` has a different model.
        """
        motion = self.read_motion(physics)
        steps = round(physics.data.time / self.task.control_timestep)
        data = physics.data.ptr
        return self._import_state(motion, np.array(data.ctrl), read_loads(data), steps)

    def read_motion(self, physics: Any) -> Motion:
        """Copies the `Motion` of a dm_control `Physics` of the same task into NumPy arrays.

        Raises:
          UserError: If `physics` has a different model.
        """
        model, data = physics.model.ptr, physics.data.ptr
        sizes, expected_sizes = ((m.nq, m.nu, m.ngeom) for m in (model, self.task.model))
        if sizes != expected_sizes:
            raise UserError(
                "this dm_control Physics is of another task:"
                f" its (nq, nu, ngeom) are {sizes}, not {expected_sizes}"
            )
        motion = Motion(
            qpos=data.qpos,
            qvel=data.qvel,
            act=data.act,
            qacc=data.qacc_warmstart,
            edits=self.physics.edits.read_values(model),
        )
        return jax.tree.map(np.array, motion)  # MuJoCo updates its arrays in place.

    def get_scene(self, state: EnvState) -> jax.Array:
        """Returns the [scene_size] input of `render_scene`: `qpos` and the model edits."""
        return jnp.concatenate([state.qpos, state.motion.edits])

    def record(self, state: EnvState) -> jax.Array:
        """Returns the [record_size] floats that determine the observations of `state`."""
        parts = {"pixels": self.get_scene(state), "state": state.observation}
        return jnp.concatenate([parts[key] for key in self.obs_keys])

    def observe(self, record: jax.Array) -> dict[str, jax.Array]:
        """Returns the observations that `obs` names, from a `record` [record_size].

        "pixels" is uint8 [height, width, 3] and "state" is float [state_size].
        """
        chex.assert_shape(record, (self.record_size,))
        observations = {}
        if "pixels" in self.obs_keys:
            observations["pixels"] = self.render_scene(record[: self.scene_size])
        if "state" in self.obs_keys:
            observations["state"] = record[-self.state_size :]
        return observations

    def get_observations(self, state: EnvState) -> dict[str, jax.Array]:
        """Returns brax's `State.obs`, which includes "state" whatever `obs` names."""
        return self.observe(self.record(state)) | {"state": state.observation}

    def _init_state(self, key: jax.Array) -> EnvState:
        """Samples the initial state of an episode."""
        with jax.default_matmul_precision("highest"), jax.named_scope("physics"):
            motion = self.task.reset(self.physics, key)
            return self._make_env_state(motion, jnp.zeros(self.action_size), loads=None, steps=0)

    def _advance_state(self, state: EnvState, action: jax.Array) -> tuple[EnvState, jax.Array]:
        """Returns the state after one agent step, and the sum of its control steps' rewards."""
        if jnp.shape(action) != (self.action_size,):
            raise UserError(
                f"action must have shape ({self.action_size},), not {jnp.shape(action)}"
            )
        action = jnp.clip(jnp.asarray(action, state.qpos.dtype), -1, 1)
        low, high = self.task.model.actuator_ctrlrange.T
        ctrl = (high + low) / 2 + action * ((high - low) / 2)
        with jax.named_scope("physics"):
            return self.physics.map_tiles(self._repeat_action)(state, action, ctrl)

    def _repeat_action(
        self, state: EnvState, action: jax.Array, ctrl: jax.Array
    ) -> tuple[EnvState, jax.Array]:
        """Steps a tile of environments `action_repeat` times, or up to the time limit."""

        def take_control_step(_: int, carry: _RepeatCarry) -> _RepeatCarry:
            motion, loads = self.physics.step_tile(
                carry.state.motion, ctrl, self.task.substeps, self._task_signature.reads_loads
            )
            steps = carry.state.steps + 1
            context = StepContext(action, ctrl, steps * self.task.control_timestep, loads)
            observation, reward = self._evaluate_task_tile(motion, context)
            next_state = EnvState.from_motion(motion, observation, steps)
            # An action that starts past the time limit is applied in full.
            reached_limit = (carry.state.steps == self.episode_length) & (
                state.steps < self.episode_length
            )
            next_carry = _RepeatCarry(next_state, carry.reward_sum + reward)
            return jax.tree.map(functools.partial(jnp.where, reached_limit), carry, next_carry)

        carry = _RepeatCarry(state, reward_sum=jnp.zeros_like(state.qpos[0]))
        carry = jax.lax.fori_loop(0, self.action_repeat, take_control_step, carry)
        return carry.state, carry.reward_sum

    def _render_scene(self, scene: jax.Array) -> jax.Array:
        """Renders `scene` [scene_size] to uint8 [height, width, 3]."""
        chex.assert_shape(scene, (self.scene_size,))
        qpos, edits = jnp.split(scene, [self.task.model.nq])
        with jax.named_scope("drawing"):
            xpos, xquat = self.physics.compute_poses(qpos, edits)["body"]
            return self._renderer(xpos, xquat, self.physics.edits.unpack_rows(edits))

    @functools.cached_property
    def _renderer(self) -> Renderer:
        height, width, _ = self.image_shape
        with jax.ensure_compile_time_eval():
            return Renderer(
                self.task.model,
                camera=self.camera,
                height=height,
                width=width,
                edited=self.physics.edits.rows,
                backend=self._backend,
            )

    @functools.cached_property
    def _task_signature(self) -> _TaskSignature:
        (observation, _), reads_loads = self.physics.inspect_view_function(self._evaluate_task)
        return _TaskSignature(observation.size, reads_loads)

    @functools.cached_property
    def _import_state(self) -> Callable[[Motion, np.ndarray, Loads, int], State]:
        def import_state(motion: Motion, ctrl: jax.Array, loads: Loads, steps: jax.Array) -> State:
            state = self._make_env_state(motion, ctrl, loads, steps)
            return self._make_brax_state(state, reward=jnp.zeros(()))

        return jax.jit(import_state)

    def _make_env_state(
        self, motion: Motion, ctrl: jax.Array, loads: Loads | None, steps: jax.Array | int
    ) -> EnvState:
        """Adds the observation, under a zero action, to a `Motion` that no step produced."""

        def observe_tile(motion: Motion, context: StepContext) -> jax.Array:
            if context.loads is None and self._task_signature.reads_loads:
                context = context._replace(loads=self.physics.compute_unactuated_loads(motion))
            observation, _ = self._evaluate_task_tile(motion, context)
            return observation

        action, steps = jnp.zeros(self.action_size), jnp.asarray(steps, jnp.int32)
        context = StepContext(action, ctrl, steps * self.task.control_timestep, loads)
        # A weakly typed leaf would make the second step of a loop compile again.
        motion, context = jax.tree.map(lambda x: jnp.asarray(x, action.dtype), (motion, context))
        observation = self.physics.map_tiles(observe_tile)(motion, context)
        return EnvState.from_motion(motion, observation, steps)

    def _evaluate_task(self, view: View) -> tuple[jax.Array, jax.Array]:
        """Returns the task's flattened observation [state_size] and its reward []."""
        parts = [jnp.ravel(jnp.asarray(part, view.qpos.dtype)) for part in self.task.observe(view)]
        if not any(part.size for part in parts):
            raise UserError(
                "a task's `observe` must return at least one value, such as `view.qpos`"
            )
        reward = jnp.asarray(self.task.reward(view), view.qpos.dtype)
        return jnp.concatenate(parts), reward.reshape(())

    def _make_brax_state(self, state: EnvState, reward: jax.Array) -> State:
        done = (state.steps >= self.episode_length).astype(reward.dtype)
        return State(
            pipeline_state=state,
            obs=self.get_observations(state),
            reward=reward,
            done=done,
            metrics={},
            info={"truncation": done, "time_out": done},
        )
