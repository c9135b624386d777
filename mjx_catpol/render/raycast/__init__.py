"""A tile-based ray caster that shades as OpenGL's fixed-function pipeline does.

`pipeline.RayCaster` has the stages, and `xla_driver` or `kernel_driver` runs them. Stages accept
NumPy constants as well as traced values, so they also precompute static tiles and check kernels.
"""
