"""The limits of each task, derived from measurements with seed 0 on a CPU.

An error limit is about five times the measured error, and at least 2e-6, the level of float32
rounding. The manipulator's reward has a slope of up to 65 per meter, so its minimum is 1e-5. A PSNR
limit is 2 dB under the measured PSNR. No limit is wider than `_MAX_OBSERVATION_ERROR` or
`_MIN_MOVING_PSNR`.
"""

from typing import NamedTuple

# Other seeds sample other states. Over the seeds measured, errors reached 70% of the limits for
# seed 0, and PSNRs were up to 1.7 dB lower than with seed 0.
_OTHER_SEED_ERROR_FACTOR = 2
_OTHER_SEED_PSNR_MARGIN = 2  # dB
_MAX_OBSERVATION_ERROR = 2e-3
_MIN_MOVING_PSNR = 28  # dB


class Limits(NamedTuple):
    """The limits of one task.

    Attributes:
      observation: The maximum 99th percentile of the observation error.
      reward: The maximum 99th percentile of the reward error.
      frames: The minimum PSNR over all pixels, in dB.
      moving: The minimum PSNR over the moving pixels, in dB.
      outliers: The maximum fraction of outlier transitions.
    """

    observation: float
    reward: float
    frames: float
    moving: float
    outliers: float = 0.003


_FULL_LIMITS = {
    "acrobot_swingup": Limits(8e-6, 2e-6, 47.5, 32.8),
    "acrobot_swingup_sparse": Limits(8e-6, 2e-6, 47.5, 32.8),
    "ball_in_cup_catch": Limits(5e-6, 2e-6, 47.0, 32.3),
    "cartpole_balance": Limits(3e-5, 4e-6, 46.1, 35.4),
    "cartpole_balance_sparse": Limits(3e-5, 2e-6, 46.1, 35.4),
    "cartpole_swingup": Limits(5e-6, 2e-6, 46.2, 36.0),
    "cartpole_swingup_sparse": Limits(5e-6, 2e-6, 46.2, 36.0),
    "cheetah_run": Limits(4e-5, 2e-6, 44.3, 36.1),
    "finger_spin": Limits(4e-5, 2e-6, 44.4, 35.0),
    "finger_turn_easy": Limits(4e-5, 2e-6, 44.1, 35.0),
    "finger_turn_hard": Limits(4e-5, 2e-6, 44.8, 34.9),
    "fish_upright": Limits(4e-5, 2e-6, 45.9, 35.8),
    "fish_swim": Limits(4e-5, 2e-6, 45.8, 36.2),
    "hopper_stand": Limits(1e-4, 2e-6, 45.2, 36.3),
    "hopper_hop": Limits(1e-4, 2e-6, 45.2, 36.3),
    "humanoid_stand": Limits(4e-4, 2e-6, 43.7, 38.7),
    "humanoid_walk": Limits(4e-4, 2e-6, 43.7, 38.7),
    "humanoid_run": Limits(4e-4, 2e-6, 43.7, 38.7),
    "manipulator_bring_ball": Limits(3e-4, 1e-5, 46.6, 32.0),
    "pendulum_swingup": Limits(2e-6, 2e-6, 49.7, 34.1),
    "point_mass_easy": Limits(2e-6, 2e-6, 55.3, 32.3),
    "quadruped_walk": Limits(2e-3, 7e-6, 43.4, 38.6),
    "quadruped_run": Limits(2e-3, 2e-6, 43.4, 38.3),
    "reacher_easy": Limits(1e-5, 2e-6, 46.5, 33.1),
    "reacher_hard": Limits(1e-5, 2e-6, 48.7, 32.4),
    "swimmer_swimmer6": Limits(6e-5, 2e-6, 44.2, 42.7),
    "swimmer_swimmer15": Limits(2e-3, 3e-6, 46.6, 44.3),
    "walker_stand": Limits(2e-4, 2e-6, 42.8, 39.7),
    "walker_walk": Limits(2e-4, 2e-6, 42.8, 39.7),
    "walker_run": Limits(2e-4, 2e-6, 42.8, 39.7),
}

_QUICK_LIMITS = {
    "acrobot_swingup": Limits(2e-6, 2e-6, 47.4, 33.0),
    "acrobot_swingup_sparse": Limits(2e-6, 2e-6, 47.4, 33.0),
    "ball_in_cup_catch": Limits(3e-6, 2e-6, 47.1, 32.7),
    "cartpole_balance": Limits(2e-6, 2e-6, 45.8, 34.5),
    "cartpole_balance_sparse": Limits(2e-6, 2e-6, 45.8, 34.5),
    "cartpole_swingup": Limits(2e-6, 2e-6, 46.2, 36.7),
    "cartpole_swingup_sparse": Limits(2e-6, 2e-6, 46.2, 36.7),
    "cheetah_run": Limits(5e-5, 2e-6, 44.2, 36.4),
    "finger_spin": Limits(2e-5, 2e-6, 43.5, 33.1),
    "finger_turn_easy": Limits(2e-5, 2e-6, 44.3, 35.2),
    "finger_turn_hard": Limits(2e-5, 2e-6, 44.8, 35.2),
    "fish_upright": Limits(3e-5, 2e-6, 45.5, 28.0),
    "fish_swim": Limits(3e-5, 2e-6, 44.5, 29.8),
    "hopper_stand": Limits(9e-5, 2e-6, 45.4, 36.9),
    "hopper_hop": Limits(9e-5, 2e-6, 45.4, 36.9),
    "humanoid_stand": Limits(3e-4, 2e-6, 43.5, 38.2),
    "humanoid_walk": Limits(3e-4, 2e-6, 43.5, 38.2),
    "humanoid_run": Limits(3e-4, 2e-6, 43.5, 38.2),
    "manipulator_bring_ball": Limits(5e-4, 1e-5, 46.7, 32.0),
    "pendulum_swingup": Limits(2e-6, 2e-6, 49.7, 35.8),
    "point_mass_easy": Limits(2e-6, 2e-6, 55.2, 31.5),
    "quadruped_walk": Limits(2e-3, 8e-6, 43.3, 38.9),
    "quadruped_run": Limits(2e-3, 2e-6, 43.4, 38.6),
    "reacher_easy": Limits(1e-5, 2e-6, 46.0, 32.6),
    "reacher_hard": Limits(1e-5, 2e-6, 47.7, 31.2),
    "swimmer_swimmer6": Limits(8e-5, 2e-6, 43.4, 41.7),
    "swimmer_swimmer15": Limits(2e-3, 4e-6, 46.9, 45.0),
    "walker_stand": Limits(2e-4, 2e-6, 42.6, 38.7),
    "walker_walk": Limits(2e-4, 2e-6, 42.6, 38.7),
    "walker_run": Limits(2e-4, 2e-6, 42.6, 38.7),
}

# In control steps: the measured horizon of dm_control against itself.
HORIZON_LIMITS = {
    "acrobot_swingup": 1000,
    "acrobot_swingup_sparse": 1000,
    "ball_in_cup_catch": 1000,
    "cartpole_balance": 1000,
    "cartpole_balance_sparse": 1000,
    "cartpole_swingup": 1000,
    "cartpole_swingup_sparse": 1000,
    "cheetah_run": 1000,
    "finger_spin": 1000,
    "finger_turn_easy": 1000,
    "finger_turn_hard": 1000,
    "fish_upright": 1000,
    "fish_swim": 1000,
    "hopper_stand": 280,
    "hopper_hop": 280,
    "humanoid_stand": 112,
    "humanoid_walk": 112,
    "humanoid_run": 112,
    "manipulator_bring_ball": 1000,
    "pendulum_swingup": 1000,
    "point_mass_easy": 1000,
    "quadruped_walk": 501,
    "quadruped_run": 501,
    "reacher_easy": 1000,
    "reacher_hard": 1000,
    "swimmer_swimmer6": 1000,
    "swimmer_swimmer15": 1000,
    "walker_stand": 155,
    "walker_walk": 155,
    "walker_run": 155,
}


def get_limits(name: str, *, quick: bool, seed: int) -> Limits:
    """Returns the limits of the task `name` for the quick or the full comparison with `seed`."""
    limits = (_QUICK_LIMITS if quick else _FULL_LIMITS)[name]
    if seed == 0:
        return limits
    return limits._replace(
        observation=min(limits.observation * _OTHER_SEED_ERROR_FACTOR, _MAX_OBSERVATION_ERROR),
        reward=limits.reward * _OTHER_SEED_ERROR_FACTOR,
        frames=limits.frames - _OTHER_SEED_PSNR_MARGIN,
        moving=max(limits.moving - _OTHER_SEED_PSNR_MARGIN, _MIN_MOVING_PSNR),
    )
