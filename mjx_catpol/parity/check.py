"""Runs every comparison of one task."""

from pathlib import Path

import numpy as np

from mjx_catpol.eval.dm_control_env import DmControlEnv
from mjx_catpol.parity.distributions import compare_distributions
from mjx_catpol.parity.frames import compare_frames
from mjx_catpol.parity.limits import get_limits
from mjx_catpol.parity.metrics import Metric
from mjx_catpol.parity.port import IMAGE_SIZE, Port
from mjx_catpol.parity.reference import record_transitions
from mjx_catpol.parity.rollouts import compare_rollouts
from mjx_catpol.parity.sample_counts import FULL_COUNTS, QUICK_COUNTS
from mjx_catpol.parity.steps import compare_steps


def check_parity(
    port: Port,
    *,
    quick: bool = False,
    seed: int = 0,
    state: bool = True,
    pixels: bool = True,
    image_path: Path | None = None,
) -> list[Metric]:
    """Compares a port with the dm_control task of the same name.

    Args:
      port: A result of `load_port`.
      quick: Whether to use `QUICK_COUNTS` and its limits, instead of `FULL_COUNTS`.
      seed: The seed of the initial states and actions.
      state: Whether to compare steps, initial states, returns and rollouts.
      pixels: Whether to compare frames, which requires OpenGL.
      image_path: Where to write an image of the compared frames, if at all.

    Returns:
      The metrics, in the order of the columns of docs/parity.md.

    Raises:
      UserError: If dm_control is not installed, or `pixels` is set and OpenGL is missing.
    """
    counts = QUICK_COUNTS if quick else FULL_COUNTS
    limits = get_limits(port.name, quick=quick, seed=seed)
    # Separate streams, so that no metric depends on which others are computed.
    transition_rng, distribution_rng, rollout_rng = np.random.default_rng(seed).spawn(3)
    reference_env = DmControlEnv(
        port.name, seed, obs="state", action_repeat=1, image_size=IMAGE_SIZE
    )
    transitions = record_transitions(port.env, reference_env, counts, transition_rng, render=pixels)
    metrics = []
    if state:
        metrics += compare_steps(port, transitions, limits)
        metrics += compare_distributions(port, reference_env, counts, distribution_rng)
        if counts.rollout_count:
            metrics += compare_rollouts(port.name, port.env.task, counts.rollout_count, rollout_rng)
    if pixels:
        metrics += compare_frames(port, transitions, limits, image_path)
    return metrics
