"""One module per domain of the Control Suite. Each has `TASKS`, from task name to factory."""

import importlib.metadata
from pathlib import Path

import mujoco

from mjx_catpol.system.dm_control import require_dm_control

_BUNDLED_MODEL_DIRECTORY = Path(__file__).parent / "models"  # Written by hatch_build.py.


def load_spec(domain: str) -> mujoco.MjSpec:
    """Returns dm_control's MJCF model of `domain`, such as "walker"."""
    return mujoco.MjSpec.from_file(str(_find_model_directory() / f"{domain}.xml"))


def _find_model_directory() -> Path:
    if _BUNDLED_MODEL_DIRECTORY.is_dir():
        return _BUNDLED_MODEL_DIRECTORY
    # A checkout that was never installed. Importing dm_control would initialize OpenGL.
    require_dm_control()
    return Path(str(importlib.metadata.distribution("dm_control").locate_file("dm_control/suite")))
