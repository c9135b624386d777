"""Batched array primitives that physics, rendering and the agent share."""
