"""Every task has parity limits, and a test file that applies them."""

import pytest

from mjx_catpol.envs.names import SUITE, TASKS
from mjx_catpol.parity.limits import HORIZON_LIMITS, Limits, get_limits
from tests.helpers.parity import DOMAIN_GROUPS


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_get_limits_covers_every_task(quick, seed):
    for name in TASKS:
        limits = get_limits(name, quick=quick, seed=seed)
        assert limits.observation <= 2e-3 and limits.reward <= 2e-5, name
        assert limits.frames > 40 and limits.moving >= 28, name
        assert HORIZON_LIMITS[name] > 100, name


def test_get_limits_is_wider_for_other_seeds():
    assert get_limits("walker_walk", quick=True, seed=0) == Limits(2e-4, 2e-6, 42.6, 38.7)
    assert get_limits("walker_walk", quick=True, seed=1) == pytest.approx(
        Limits(4e-4, 4e-6, 40.6, 36.7)
    )


def test_domain_groups_cover_every_domain_once():
    grouped_domains = [domain for domains in DOMAIN_GROUPS.values() for domain in domains]
    assert sorted(grouped_domains) == sorted({domain for domain, _ in SUITE.values()})
