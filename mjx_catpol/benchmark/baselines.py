"""The peer libraries' workloads, each written as that library's documentation recommends.

Each `prepare_*` function builds the `TimedFn` of a case, and imports its own optional library.
"""

import copy
import ctypes
import dataclasses
from typing import Any

import jax
import numpy as np

from mjx_catpol.backend import detect_backend
from mjx_catpol.backend.libraries import mjx
from mjx_catpol.benchmark.cases import ACTION_REPEAT, Case, TimedFn
from mjx_catpol.benchmark.states import sample_actions, sample_states
from mjx_catpol.benchmark.workloads import prepare_update, prepare_vmapped_call
from mjx_catpol.envs.registry import make_task
from mjx_catpol.eval.dm_control_env import DmControlEnv

_STATE_FIELDS = ("qpos", "qvel", "act", "qacc_warmstart")
_PLAYGROUND_NAMES = {"ball_in_cup_catch": "BallInCup", "point_mass_easy": "PointMass"}


def prepare_dm_control_physics(case: Case) -> TimedFn:
    """Returns a function that advances one dm_control environment by one control step."""
    return _prepare_dm_control(DmControlEnv(case.task, seed=0, obs="state", action_repeat=1))


def prepare_dm_control_step(case: Case) -> TimedFn:
    """Returns a function that steps one dm_control environment and renders it with OpenGL."""
    env = DmControlEnv(
        case.task, seed=0, obs="pixels", action_repeat=ACTION_REPEAT, image_size=case.image_size
    )
    return _prepare_dm_control(env)


def prepare_envpool_physics(case: Case) -> TimedFn:
    """Returns a function that advances an EnvPool batch by one control step."""
    return _prepare_envpool(case, action_repeat=1)


def prepare_envpool_step(case: Case) -> TimedFn:
    """Returns a function that steps and renders an EnvPool batch."""
    ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)  # EnvPool expects it to be loaded already.
    return _prepare_envpool(
        case,
        action_repeat=ACTION_REPEAT,
        from_pixels=True,
        render_width=case.image_size,
        render_height=case.image_size,
        render_camera_id=make_task(case.task).camera,
    )


def prepare_mjx_physics(case: Case) -> TimedFn:
    """Returns a function that advances a batch by one control step with `mjx.step`."""
    task = make_task(case.task)
    mj_model = copy.copy(task.model)
    mj_model.opt.enableflags = 0  # MJX does not support the energy flag.
    model, initial_data = mjx.put_model(mj_model, impl="jax"), mjx.make_data(mj_model, impl="jax")

    def run_control_step(state: dict[str, jax.Array], ctrl: jax.Array) -> jax.Array:
        data = initial_data.replace(ctrl=ctrl, **state)
        return jax.lax.fori_loop(0, task.substeps, lambda _, data: mjx.step(model, data), data).qvel

    actions = sample_actions(case.batch_size, mj_model.nu)
    return prepare_vmapped_call(case, run_control_step, _sample_state_fields(case), actions)


def prepare_playground_physics(case: Case) -> TimedFn:
    """Returns a function that advances a MuJoCo Playground batch by one control step."""
    from mujoco_playground import dm_control_suite

    name = _PLAYGROUND_NAMES.get(case.task) or _convert_to_pascal_case(case.task)
    impl = "jax" if detect_backend().is_cpu else "warp"
    env = dm_control_suite.load(name, config_overrides={"impl": impl})
    state = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), case.batch_size))
    state = state.replace(data=state.data.replace(**_sample_state_fields(case)))
    actions = sample_actions(case.batch_size, env.action_size)
    return prepare_vmapped_call(case, env.step, state, actions)


def prepare_warp_render(case: Case) -> TimedFn:
    """Returns a function that renders a batch of frames with MuJoCo Warp."""
    import mujoco_warp
    import warp

    task = make_task(case.task)
    model = mujoco_warp.put_model(task.model)
    data = mujoco_warp.make_data(task.model, case.batch_size)
    data.qpos.assign(_sample_state_fields(case)["qpos"])
    context = mujoco_warp.create_render_context(
        task.model,
        case.batch_size,
        cam_res=(case.image_size, case.image_size),
        cam_active=[camera == task.camera for camera in range(task.model.ncam)],
        render_rgb=True,
        render_depth=False,
        use_shadows=True,
        render_skybox=True,
    )
    for stage in (mujoco_warp.kinematics, mujoco_warp.com_pos, mujoco_warp.camlight):
        stage(model, data)

    def render_batch() -> int:
        mujoco_warp.refit_bvh(model, data, context)
        mujoco_warp.render(model, data, context)
        warp.synchronize()
        return case.batch_size

    return render_batch


def prepare_flax_update(case: Case) -> TimedFn:
    """Returns this package's update with the convolutions of flax's `Conv` and `ConvTranspose`."""
    return prepare_update(case, dataclasses.replace(detect_backend(), native_convolutions=True))


def _prepare_dm_control(env: DmControlEnv) -> TimedFn:
    rng = np.random.default_rng(0)
    env.reset()

    def run_step() -> int:
        _, _, done = env.step(rng.uniform(-1, 1, env.action_size))
        if done:
            env.reset()
        return 1

    return run_step


def _prepare_envpool(case: Case, action_repeat: int, **options: Any) -> TimedFn:
    import envpool

    envs = envpool.make_dm(
        f"{_convert_to_pascal_case(case.task)}-v1",
        num_envs=case.batch_size,
        frame_skip=action_repeat * make_task(case.task).substeps,  # In physics steps.
        **options,
    )
    action_size = envs.action_spec().shape[0]
    envs.reset()
    return lambda: len(envs.step(sample_actions(case.batch_size, action_size).astype(float)).reward)


def _sample_state_fields(case: Case) -> dict[str, np.ndarray]:
    """Returns float32 [batch_size, ...] for each `MjData` field in `_STATE_FIELDS`."""

    def read_fields(physics: Any) -> dict[str, np.ndarray]:
        return {name: np.array(getattr(physics.data, name), np.float32) for name in _STATE_FIELDS}

    return sample_states(case, read_fields)


def _convert_to_pascal_case(name: str) -> str:
    return name.title().replace("_", "")
