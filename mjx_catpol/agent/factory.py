"""Builds the agent that the settings describe."""

from mjx_catpol.agent.dreamer.agent import DreamerAgent
from mjx_catpol.agent.protocol import Agent
from mjx_catpol.agent.settings import AgentSettings, Spaces
from mjx_catpol.backend import Backend


def make_agent(
    settings: AgentSettings, spaces: Spaces, backend: Backend, axis_name: str | None = None
) -> Agent:
    """Returns the agent of a run. `axis_name` is the mesh axis that shards each batch, if any."""
    return DreamerAgent(settings, spaces, backend, axis_name)
