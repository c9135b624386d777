"""Policies and learners, as pure functions.

Axes in this package: B environments or sequences, T time steps of a sequence, H imagined steps,
K imagination start states, A action dimensions, N mode variables of M classes each, D deterministic
and Z stochastic latent dimensions, F = Z + D features, S dimensions of the state observation.
"""
