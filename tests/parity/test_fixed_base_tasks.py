"""The tasks whose bodies are attached to the world, against dm_control."""

from tests.helpers import parity

port = parity.make_port_fixture("fixed_base")


def test_port_passes_quick_parity(port):
    parity.assert_quick_parity(port)


def test_port_matches_rare_rewards(port):
    parity.assert_rewards_match_over_their_range(port)
