"""Declares the settings of a run, and validates them before JAX loads or a file is written."""

import dataclasses
import difflib
import math
import numbers
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from mjx_catpol.agent.settings import (
    AgentSettings,
    LearningSettings,
    ModelSettings,
    PolicySettings,
    declare_setting,
)
from mjx_catpol.config.presets import PRESETS
from mjx_catpol.envs import names
from mjx_catpol.errors import UserError

# Counts on the device are int32. Totals are Python integers on the host, and have no limit.
_MAX_DEVICE_INTEGER = 10**9
_MAX_MAGNITUDE = 1e30


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """The task and the budget."""

    env: str = declare_setting("cartpole_swingup", "A task name, or the path of a task file")
    preset: Literal["auto", "paper", "gpu", "cpu", "debug"] = declare_setting(
        "auto", "Defaults of the other settings; auto selects gpu or cpu by the device"
    )
    obs: Literal["pixels", "state", "both"] = declare_setting("pixels", "The agent's observations")
    batch_envs: int = declare_setting(1024, "Parallel environments, over all devices")
    steps: int = declare_setting(
        10_000_000, "Total steps at which to stop", maximum=math.inf, mutable_on_resume=True
    )
    minutes: float | None = declare_setting(
        None, "Time limit of this call", exclusive_minimum=0, mutable_on_resume=True
    )
    seed: int = declare_setting(0, "Seed of all random numbers", minimum=0, maximum=2**32 - 1)
    action_repeat: int = declare_setting(2, "Steps for which each action is applied", maximum=1000)
    image_size: int = declare_setting(
        64, "Height and width of a frame, in pixels", minimum=8, maximum=4096
    )
    camera: int | None = declare_setting(
        None, "Index of the model's camera; the default is the task's", minimum=0
    )
    devices: int | None = declare_setting(
        None, "Number of devices; the default is all available", mutable_on_resume=True
    )


@dataclasses.dataclass(frozen=True)
class ScheduleSettings:
    """Replay and the update schedule. A row is one frame of one environment."""

    train_every: int = declare_setting(8, "Steps per update")
    batch_size: int = declare_setting(50, "Sequences per update, over all devices")
    batch_length: int = declare_setting(50, "Rows per sequence", minimum=2)
    replay_steps: int = declare_setting(10_000_000, "Replay capacity, in steps", maximum=math.inf)
    replay_recency: float = declare_setting(
        1.0, "Exponent that favors recent sequences; 1 samples replay uniformly", minimum=1
    )
    prefill_steps: int = declare_setting(
        5000, "Initial steps with random actions; at least one sequence per environment"
    )
    prefill_hold: float = declare_setting(
        0.0, "Probability of repeating the previous random action", maximum=1
    )
    pretrain_updates: int = declare_setting(100, "Updates directly after the prefill", minimum=0)


@dataclasses.dataclass(frozen=True)
class OutputSettings:
    """Logs and checkpoints."""

    logdir: str | None = declare_setting(
        None, "Run directory; the default is logdir/<task>/<policy>/<seed>", mutable_on_resume=True
    )
    log_every: int = declare_setting(10_000, "Steps between log lines", mutable_on_resume=True)
    eval_every: int = declare_setting(
        100_000, "Steps between evaluations", maximum=math.inf, mutable_on_resume=True
    )
    eval_episodes: int = declare_setting(
        10, "Greedy episodes per evaluation", mutable_on_resume=True
    )
    checkpoint_minutes: float = declare_setting(
        5.0, "Minutes between checkpoints", exclusive_minimum=0, mutable_on_resume=True
    )
    wandb: str | None = declare_setting(
        None, "Also log to this Weights & Biases project", mutable_on_resume=True
    )
    profile: bool = declare_setting(
        False, "Write a JAX trace of the loop to <logdir>/profile", mutable_on_resume=True
    )


GROUPS = {
    "run": RunSettings,
    "policy": PolicySettings,
    "output": OutputSettings,
    "schedule": ScheduleSettings,
    "world_model": ModelSettings,
    "learning": LearningSettings,
}
FIELDS = {field.name: field for group in GROUPS.values() for field in dataclasses.fields(group)}

# These apply to one call on one machine, so a resumed run does not inherit them.
_PER_CALL_SETTINGS = ("minutes", "devices", "profile", "wandb", "logdir")
# Pairs of settings whose product is an int32 on the device.
_MULTIPLIED_SETTINGS = (("pretrain_updates", "train_every"), ("batch_envs", "action_repeat"))


@dataclasses.dataclass(frozen=True, init=False)
class Config(AgentSettings, ScheduleSettings, OutputSettings, RunSettings):
    """Every setting of a run. Keywords override the preset, which overrides the paper's defaults.

    The keywords are the flags of `mjx-catpol train`, as in
    `Config(env="walker_walk", preset="cpu", minutes=10)`. An unknown or invalid one raises
    `UserError`.

    Attributes:
      explicit_settings: The keywords that the caller passed. A resumed run takes every other
        setting from its `config.json`.
    """

    explicit_settings: dict[str, Any] = dataclasses.field(init=False, repr=False, compare=False)

    def __init__(self, **settings: Any) -> None:
        settings = validate_settings(settings)
        if settings.get("preset") == "auto":
            del settings["preset"]
        preset = settings.get("preset") or _detect_preset()
        attributes = PRESETS[preset] | settings | {"preset": preset, "explicit_settings": settings}
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    @property
    def run_directory(self) -> Path:
        """`logdir`, or `logdir/<task>/<policy>/<seed>` if that is unset."""
        if self.logdir:
            return Path(self.logdir)
        return Path("logdir", names.get_task_label(self.env), self.policy, str(self.seed))

    @property
    def prefill_ticks(self) -> int:
        """Rows that each environment collects with random actions, including its first frame."""
        return max(self._count_ticks(self.prefill_steps) + 1, self.batch_length)

    @property
    def replay_rows(self) -> int:
        """Capacity of each environment's ring buffer, in rows: at least two sequences."""
        return max(self._count_ticks(self.replay_steps), 2 * self.batch_length)

    def merge_with_saved(self, saved_settings: Mapping[str, Any]) -> "Config":
        """Returns the config that resumes a run: `saved_settings`, then `explicit_settings`.

        Raises:
          UserError: If an explicit setting changes one that is immutable on resume.
        """
        inherited = {
            name: value
            for name, value in validate_settings(saved_settings).items()
            if name not in _PER_CALL_SETTINGS
        }
        conflicts = [
            f"--{name} {value} (the run has {inherited[name]})"
            for name, value in self.explicit_settings.items()
            if value != inherited.get(name, value)
            and not FIELDS[name].metadata.get("mutable_on_resume")
        ]
        if conflicts:
            raise UserError(
                f"the run in {self.run_directory} cannot resume with {', '.join(conflicts)}. "
                "Omit these flags to resume, or use another --logdir to start a new run."
            )
        return Config(**inherited | self.explicit_settings | {"logdir": str(self.run_directory)})

    def validate_combinations(self) -> None:
        """Raises `UserError` for settings that are valid individually but incompatible."""
        if self.obs != "state" and self.vision == "conv" and self.image_size != 64:
            raise UserError(
                f"--vision conv requires --image_size 64, not {self.image_size}; "
                "use --vision patch for other sizes"
            )
        if self.obs != "state" and self.image_size % 8:
            raise UserError(f"--image_size must be a multiple of 8, not {self.image_size}")
        max_product = _MAX_DEVICE_INTEGER // 2
        for first_name, second_name in _MULTIPLIED_SETTINGS:
            if (product := getattr(self, first_name) * getattr(self, second_name)) > max_product:
                raise UserError(
                    f"--{first_name} times --{second_name} must be at most {max_product:,}, "
                    f"not {product:,}"
                )

    def _count_ticks(self, step_count: int) -> int:
        """Rounds up to ticks. A tick is one action in every environment."""
        return -(-step_count // (self.batch_envs * self.action_repeat))


def validate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validates each setting individually.

    Args:
      settings: Values of any subset of `FIELDS`, by name.

    Returns:
      The same settings in canonical form: Python numbers, expanded paths and resolved task names.

    Raises:
      UserError: If a name is unknown or a value is invalid. The one-line message names the flag.
    """
    for name in settings.keys() - FIELDS.keys():
        matches = difflib.get_close_matches(name, FIELDS, n=1)
        hint = f"; did you mean {matches[0]}?" if matches else ""
        raise UserError(f"unknown setting {name!r}{hint}")
    return {name: _validate_value(FIELDS[name], value) for name, value in settings.items()}


def get_value_type(field: dataclasses.Field[Any]) -> Any:
    """Returns the type of a setting, without `| None`."""
    return typing.get_args(field.type)[0] if field.default is None else field.type


def _validate_value(field: dataclasses.Field[Any], value: Any) -> Any:
    value_type, flag = get_value_type(field), f"--{field.name}"
    if value is None and field.default is None:
        return None
    if value_type in (int, float):
        return _validate_number(flag, value_type, value, bounds=field.metadata)
    if value_type is bool:
        if not isinstance(value, bool):
            raise UserError(f"{flag} must be true or false, not {value!r}")
        return value
    if choices := typing.get_args(value_type):
        if value not in choices:
            raise UserError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")
        return value
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value)).strip():
        raise UserError(f"{flag} must be a non-empty string, not {value!r}")
    if field.name == "logdir":
        if "://" in text:
            raise UserError(f"--logdir must be a local or mounted directory, not {text}")
        return str(Path(os.path.expanduser(text)))
    return names.resolve_task(text) if field.name == "env" else text


def _validate_number(
    flag: str, number_type: type, value: Any, bounds: Mapping[str, Any]
) -> int | float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)  # includes NumPy's
    if not is_real or not -_MAX_MAGNITUDE < value < _MAX_MAGNITUDE:
        raise UserError(f"{flag} must be a finite number, not {value!r}")
    number = number_type(value)
    if number_type is int and number != value:
        raise UserError(f"{flag} must be an integer, not {value}")
    minimum = bounds.get("minimum", 1 if number_type is int else 0)
    maximum = bounds.get("maximum", _MAX_DEVICE_INTEGER if number_type is int else math.inf)
    if number <= bounds.get("exclusive_minimum", -math.inf):
        raise UserError(f"{flag} must be above {bounds['exclusive_minimum']}, not {value}")
    if number < minimum:
        raise UserError(f"{flag} must be at least {minimum}, not {value}")
    if number > maximum:
        raise UserError(f"{flag} must be at most {maximum:,}, not {value}")
    return number


def _detect_preset() -> str:
    from mjx_catpol.backend import detect_backend

    return "cpu" if detect_backend().is_cpu else "gpu"
