"""Dreamer v1, with the actors of `mjx_catpol.agent.policy`."""
