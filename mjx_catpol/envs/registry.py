"""Builds a task from its name."""

import importlib
import runpy

from mjx_catpol.envs.names import SUITE
from mjx_catpol.envs.task import Task
from mjx_catpol.errors import UserError

TASK_MODULE_NAME = "<run_path>"  # The `__name__` of a task file.


def make_task(name: str) -> Task:
    """Builds a new `Task`, with its own copy of the model.

    Args:
      name: A result of `names.resolve_task`: one of `TASKS`, or the path of a task file, which is
        executed.

    Raises:
      UserError: If a task file has no function `task()` that returns a `Task`.
    """
    if name in SUITE:
        domain, task_name = SUITE[name]
        return importlib.import_module(f"mjx_catpol.envs.domains.{domain}").TASKS[task_name]()
    factory = runpy.run_path(name, run_name=TASK_MODULE_NAME).get("task")
    task = factory() if callable(factory) else None
    if not isinstance(task, Task):
        raise UserError(f"{name} must define a function `task()` that returns a Task")
    return task
