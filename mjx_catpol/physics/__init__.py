"""`mj_step` for a batch: MJX's smooth dynamics, with this package's contacts and solver.

Axes: B environments, V degrees of freedom (dofs), P contact candidates, S contact slots, R other
constraint rows. A tile is a batch with B as the last axis, so that each SIMD lane or GPU thread
computes one environment. Names follow `mjModel` and `mjData`, and units are SI.
"""
