"""Compares one control step, from states along dm_control's trajectories."""

import numpy as np

from mjx_catpol.parity.limits import Limits
from mjx_catpol.parity.metrics import Metric, compute_observation_error
from mjx_catpol.parity.port import Port
from mjx_catpol.parity.reference import Transitions

_PERCENTILE = 99
# A transition is an outlier if either of its errors exceeds its threshold.
_OUTLIER_OBSERVATION_ERROR = 1e-2
_OUTLIER_REWARD_ERROR = 1e-3


def compare_steps(port: Port, transitions: Transitions, limits: Limits) -> list[Metric]:
    """Returns the 99th percentiles of the two errors, and the fraction of outliers.

    Rounding can move the onset of a contact by a physics step, so the maximum error has no bound.
    The outlier fraction limits the errors that the percentiles ignore.
    """
    next_states, rewards = port.advance_states(transitions.states, transitions.actions)
    observation_errors = compute_observation_error(
        np.asarray(next_states.observation), transitions.next_observations
    )
    reward_errors = np.abs(np.asarray(rewards) - transitions.rewards)
    is_inlier = (observation_errors <= _OUTLIER_OBSERVATION_ERROR) & (
        reward_errors <= _OUTLIER_REWARD_ERROR
    )
    observation_error = float(np.percentile(observation_errors, _PERCENTILE))
    reward_error = float(np.percentile(reward_errors, _PERCENTILE))
    return [
        Metric("observation", observation_error, limits.observation),
        Metric("reward", reward_error, limits.reward),
        Metric("outliers", float(np.mean(~is_inlier)), limits.outliers),
    ]
