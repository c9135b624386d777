"""The pinned dm_control release, which is optional at run time."""

import importlib.util

from mjx_catpol.errors import UserError

DM_CONTROL_REQUIREMENT = "dm-control==1.0.54"
# dm-control declares labmaze and dm-tree, which have no wheel for Python 3.15 and which
# `dm_control.suite` does not import.
DM_CONTROL_INSTALL_COMMAND = (
    f"python -m pip install --no-deps {DM_CONTROL_REQUIREMENT} dm-env lxml pyparsing"
)
_REQUIRED_MODULES = ("dm_control", "dm_env", "lxml", "pyparsing")


def require_dm_control() -> None:
    """Raises `UserError` with the install command unless `dm_control.suite` can be imported."""
    for module in _REQUIRED_MODULES:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"this needs dm_control, and the module {module} is not installed. "
                f"Install it with: {DM_CONTROL_INSTALL_COMMAND}"
            )
