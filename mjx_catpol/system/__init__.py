"""Queries of the operating system. No module here imports JAX."""
