"""Task names and their spellings."""

import pytest

from mjx_catpol.envs import names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cup_catch", "ball_in_cup_catch"),
        ("dmc_ball_in_cup_catch", "ball_in_cup_catch"),
        ("walker-walk", "walker_walk"),
        (" WalkerWalk\n", "walker_walk"),
        ("dm_control/point_mass-easy", "point_mass_easy"),
    ],
)
def test_resolve_task_accepts_spelling(text, expected):
    assert names.resolve_task(text) == expected
