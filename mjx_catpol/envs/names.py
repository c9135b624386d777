"""Task names and their accepted spellings. This module does not import JAX."""

import difflib
import re
from pathlib import Path

from mjx_catpol.errors import UserError

_DOMAIN_TASKS = {
    "acrobot": ("swingup", "swingup_sparse"),
    "ball_in_cup": ("catch",),
    "cartpole": ("balance", "balance_sparse", "swingup", "swingup_sparse"),
    "cheetah": ("run",),
    "finger": ("spin", "turn_easy", "turn_hard"),
    "fish": ("upright", "swim"),
    "hopper": ("stand", "hop"),
    "humanoid": ("stand", "walk", "run"),
    "manipulator": ("bring_ball",),
    "pendulum": ("swingup",),
    "point_mass": ("easy",),
    "quadruped": ("walk", "run"),
    "reacher": ("easy", "hard"),
    "swimmer": ("swimmer6", "swimmer15"),
    "walker": ("stand", "walk", "run"),
}

# Maps a task name to dm_control's (domain, task).
SUITE = {
    f"{domain}_{task}": (domain, task) for domain, tasks in _DOMAIN_TASKS.items() for task in tasks
}
TASKS: tuple[str, ...] = tuple(SUITE)


def _normalize_spelling(text: str) -> str:
    """Removes case, separators and a `dmc` or `dm_control` prefix."""
    return re.sub(r"^(dmcontrol|dmc)", "", re.sub(r"[\s_\-/:.]", "", text.lower()))


_NAMES_BY_SPELLING = {_normalize_spelling(name): name for name in TASKS} | {
    "cupcatch": "ball_in_cup_catch",
    "swimmer6": "swimmer_swimmer6",
    "swimmer15": "swimmer_swimmer15",
}


def match_task_name(text: str) -> str | None:
    """Returns the name in `TASKS` of which `text` is a spelling, or None."""
    return _NAMES_BY_SPELLING.get(_normalize_spelling(text))


def resolve_task(text: str) -> str:
    """Returns the name in `TASKS` that `text` spells, or the absolute path of a `.py` task file.

    Raises:
      UserError: If there is no such task or file.
    """
    if text.strip().endswith(".py"):
        path = Path(text.strip()).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"no task file at {path}")
        return str(path)
    if name := match_task_name(text):
        return name
    matches = difflib.get_close_matches(
        _normalize_spelling(text), _NAMES_BY_SPELLING, n=3, cutoff=0
    )
    nearest = ", ".join(dict.fromkeys(_NAMES_BY_SPELLING[spelling] for spelling in matches))
    raise UserError(f"unknown task {text!r}; nearest: {nearest} (`mjx-catpol envs` lists all)")


def resolve_suite_task(text: str) -> str:
    """Returns the name in `TASKS` that `text` spells.

    Raises:
      UserError: If `text` is unknown or names a task file.
    """
    name = resolve_task(text)
    if name not in SUITE:
        raise UserError(f"{name} is not a task of dm_control")
    return name


def resolve_suite_tasks(text: str) -> list[str]:
    """Returns the distinct names in a comma-separated list, or all of `TASKS` for "all".

    Raises:
      UserError: If an entry is unknown or names a task file.
    """
    if text.strip().lower() == "all":
        return list(TASKS)
    return list(dict.fromkeys(map(resolve_suite_task, text.strip().rstrip(",").split(","))))


def get_task_label(name: str) -> str:
    """Returns a resolved name as it appears in directory names and tables."""
    return name if name in SUITE else Path(name).stem
