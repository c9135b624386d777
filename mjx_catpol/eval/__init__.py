"""Scores trained runs, and writes videos, figures and learning curves."""
