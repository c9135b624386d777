"""Imports MJX and brax, suppressing the notices about Warp that MJX prints on standard output."""

import contextlib
import io
import warnings

with contextlib.redirect_stdout(io.StringIO()):
    from brax.envs.base import Env, State, Wrapper
    from mujoco import mjx

# NumPy 2.6 emits this warning inside MJX, so users cannot act on it.
warnings.filterwarnings("ignore", "np.append converted", FutureWarning, r"mujoco\.mjx\.")

__all__ = ["Env", "State", "Wrapper", "mjx"]
