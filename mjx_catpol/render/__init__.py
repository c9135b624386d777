"""Renders body poses to pixels in JAX, reproducing MuJoCo's OpenGL renderer.

`scene` reads the model and transforms it to camera space; `raycast` turns that into pixels.

Axes: B frames, G solids, T tiles of a frame, C tiles of a chunk, P pixels of a tile, S samples of a
pixel. The longest axis is last, so that compilers vectorize along it. Any leaf that is constant
along all of its axes may be a NumPy scalar instead. Lengths are in the model's units.
"""

from mjx_catpol.render.renderer import Renderer

__all__ = ["Renderer"]
