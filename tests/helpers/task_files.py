"""Writes a small task file, whose model and parameters are in other files."""

TASK_SOURCE = """
import json
from pathlib import Path

import mujoco

from mjx_catpol.envs.task import Task

DIRECTORY = Path(__file__).parent
GOAL = json.loads((DIRECTORY / "goal.json").read_text())


def task():
    return Task(
        model=mujoco.MjModel.from_xml_path(str(DIRECTORY / "model.xml")),
        reset=lambda physics, key: physics.at_rest(),
        observe=lambda view: [view.qpos, view.qvel],
        reward=lambda view: 1.0 * (view.qpos[0] > GOAL),
        episode_length=100,
    )
"""
MODEL_XML = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <body><joint name="x" type="slide" damping="1"/><geom size="0.1" mass="1"/></body>
  </worldbody>
  <actuator><motor joint="x" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


def write_task_file(directory):
    """Writes `task.py`, `model.xml` and `goal.json`, and returns the path of the first."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "task.py").write_text(TASK_SOURCE)
    (directory / "model.xml").write_text(MODEL_XML)
    (directory / "goal.json").write_text("0.5")
    return directory / "task.py"


def replace_text(path, old, new):
    """Edits the file at `path`, which must contain `old`."""
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
