"""Defines the experiments of the paper, and runs them in parallel."""
