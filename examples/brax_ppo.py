"""Trains brax's PPO on an mjx-catpol environment: `python examples/brax_ppo.py`."""

from collections.abc import Sequence

import jax
import numpy as np
from brax.training.agents.ppo import train as ppo

import mjx_catpol
from mjx_catpol.envs import brax_training


def device_put_replicated[T](tree: T, devices: Sequence[jax.Device]) -> T:
    """Returns `tree` with a new leading axis that holds one copy on each of `devices`."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "i"), jax.P("i"))
    return jax.device_put(jax.tree.map(lambda x: np.stack([x] * len(devices)), tree), sharding)


def train_ppo(timestep_count: int = 500_000) -> list[float]:
    """Trains on cartpole_balance, and returns the mean score of each of four evaluations."""
    # brax 0.14 calls this function, which JAX 0.10 removed.
    jax.device_put_replicated = device_put_replicated
    env, scores = mjx_catpol.load("cartpole_balance", obs="state", action_repeat=4), []
    ppo.train(
        env,
        wrap_env_fn=brax_training.wrap,
        episode_length=env.agent_steps,
        num_timesteps=timestep_count,
        num_envs=256,
        batch_size=64,
        num_minibatches=4,
        num_updates_per_batch=8,
        unroll_length=20,
        learning_rate=1e-3,
        discounting=0.97,
        normalize_observations=True,
        num_evals=4,
        progress_fn=lambda _, metrics: scores.append(float(metrics["eval/episode_reward"])),
    )
    return scores


if __name__ == "__main__":
    print("scores:", *(f"{score:.0f}" for score in train_ppo()))
