"""Collision detection and contact constraints."""
