"""Selects devices, and the implementations that suit them."""

from mjx_catpol.backend.selection import (
    CPU_BACKEND,
    Backend,
    detect_backend,
    make_accelerator_backend,
)

__all__ = ["CPU_BACKEND", "Backend", "detect_backend", "make_accelerator_backend"]
