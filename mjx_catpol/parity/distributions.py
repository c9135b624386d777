"""Compares initial states and random-policy returns, by two-sample Kolmogorov-Smirnov tests."""

import jax
import numpy as np
import scipy.stats

from mjx_catpol.envs.env import ControlEnv, EnvState
from mjx_catpol.eval.dm_control_env import DmControlEnv
from mjx_catpol.parity.metrics import Metric
from mjx_catpol.parity.port import Port
from mjx_catpol.parity.sample_counts import SampleCounts

# An exact port fails one test in 10,000, so all 60 tests pass for 99.4% of seeds.
_MIN_P_VALUE = 1e-4
_DECIMALS = 3  # Samples are rounded, so that a constant is equal in float32 and float64.


def compare_distributions(
    port: Port, reference_env: DmControlEnv, counts: SampleCounts, rng: np.random.Generator
) -> list[Metric]:
    """Returns the p-values of the initial states and of the returns.

    An initial state is compared in each coordinate of `qpos`, the model edits, `qvel` and the
    observation.
    """
    keys = jax.random.split(jax.random.PRNGKey(rng.integers(2**31)), counts.batch_size)
    states = jax.device_get(port.init_states(keys))
    starts = np.hstack([jax.vmap(port.env.get_scene)(states), states.qvel, states.observation])
    reference_starts = np.array(
        [
            _sample_reference_start(port.env, reference_env)
            for _ in range(counts.reference_start_count)
        ]
    )

    states = jax.tree.map(lambda leaf: leaf[: counts.return_count], states)
    returns = _sample_returns(port, states, counts.return_length, rng)
    reference_returns = np.array(
        [
            _sample_reference_return(reference_env, counts.return_length, rng)
            for _ in range(counts.reference_return_count)
        ]
    )
    p_values = {
        "starts": _compute_p_value(starts, reference_starts),
        "returns": _compute_p_value(returns[:, None], reference_returns[:, None]),
    }
    return [Metric(name, p, _MIN_P_VALUE, higher_is_better=True) for name, p in p_values.items()]


def _sample_reference_start(env: ControlEnv, reference_env: DmControlEnv) -> np.ndarray:
    observation = reference_env.reset()["state"]
    motion = env.read_motion(reference_env.physics)
    return np.hstack([motion.qpos, motion.edits, motion.qvel, observation])


def _sample_returns(
    port: Port, states: EnvState, step_count: int, rng: np.random.Generator
) -> np.ndarray:
    returns = np.zeros(len(states.qpos))
    for _ in range(step_count):
        actions = rng.uniform(-1, 1, (len(returns), port.env.action_size))
        states, rewards = port.advance_states(states, actions)
        returns += np.asarray(rewards)
    return returns


def _sample_reference_return(
    reference_env: DmControlEnv, step_count: int, rng: np.random.Generator
) -> float:
    reference_env.reset()
    actions = rng.uniform(-1, 1, (step_count, reference_env.action_size))
    return sum(reward for _, reward, _ in map(reference_env.step, actions))


def _compute_p_value(samples: np.ndarray, reference_samples: np.ndarray) -> float:
    """Returns the smallest p-value over the columns, with the Bonferroni correction."""
    rounded = (np.round(np.asarray(x, float), _DECIMALS) for x in (samples, reference_samples))
    p_values = scipy.stats.ks_2samp(*rounded, axis=0, method="asymp").pvalue
    return float(np.minimum(p_values.min() * len(p_values), 1))
