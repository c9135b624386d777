"""Reads a MuJoCo model and transforms its visible elements to camera space.

This package does not depend on the ray caster. Its entry point is `view.SceneModel`.
"""
