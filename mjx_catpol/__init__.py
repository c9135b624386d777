"""Categorical Policies on the DeepMind Control Suite, in one device loop."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use, so that `--help` and the
# policy alone do not load the simulator.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
