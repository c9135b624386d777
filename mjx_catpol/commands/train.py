"""`mjx-catpol train`: generates flags from the settings, and calls `fit`."""

import dataclasses
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tyro

from mjx_catpol.agent.settings import declare_setting
from mjx_catpol.commands import flags
from mjx_catpol.config.presets import PRESETS, replace_preset
from mjx_catpol.config.settings import FIELDS, GROUPS, Config, get_value_type, validate_settings
from mjx_catpol.storage import run_directory

_DESCRIPTION = """Train an agent. Repeating the command resumes the run.

A step is one control step of one environment, summed over action repeats and environments.
A row is one frame of one environment. Integers may be written as 1e6, 1M or 1_000_000."""


@dataclasses.dataclass(frozen=True)
class _LaunchFlags:
    """A settings file, and multi-host training."""

    config: str | None = declare_setting(
        None, "Read settings from a run's config.json; flags override them"
    )
    distributed: bool = declare_setting(
        False, "Connect to the processes that a scheduler such as SLURM started"
    )
    coordinator: str | None = declare_setting(None, "Without a scheduler: HOST:PORT of process 0")
    processes: int | None = declare_setting(None, "With --coordinator: the number of processes")
    process_id: int | None = declare_setting(
        None, "With --coordinator: the index of this process, from 0"
    )


class TrainArguments(NamedTuple):
    """The parsed command line.

    Attributes:
      cluster_options: The multi-host flags that were set, as keywords of `initialize_devices`.
      settings: The validated settings that flags and `--config` set, as keywords of `Config`.
    """

    cluster_options: dict[str, Any]
    settings: dict[str, Any]


def main(argv: list[str]) -> int:
    """Runs the command with the flags `argv`, and returns its exit status."""
    start_time = time.monotonic()
    cluster_options, settings = parse_arguments(argv)
    run_directory.check_logdir(settings.get("logdir"))

    # Deferred, so that invalid flags are rejected before JAX loads.
    from mjx_catpol.backend import cluster
    from mjx_catpol.train import run

    cluster.initialize_devices(devices=settings.get("devices"), **cluster_options)
    run.fit(Config(**settings), start_time=start_time)
    return 0


def parse_arguments(argv: list[str]) -> TrainArguments:
    """Parses the flags `argv` and the file that `--config` names.

    Raises:
      UserError: If a flag, a value or the file is invalid.
    """
    parsed_groups = dataclasses.asdict(
        flags.parse_flags(_make_flags_class(), argv, "mjx-catpol train")
    )
    values = {
        name: value
        for group in parsed_groups.values()
        for name, value in group.items()
        if value is not None and value is not False
    }
    settings = validate_settings({name: values.pop(name) for name in FIELDS if name in values})
    if "config" in values:
        config_path = Path(values.pop("config")).expanduser()
        saved_settings = run_directory.read_settings(
            config_path, require_task="env" not in settings
        )
        if "preset" in settings and run_directory.is_saved_config(config_path):
            saved_settings = replace_preset(saved_settings, settings["preset"])
        settings = validate_settings(saved_settings | settings)
    return TrainArguments(cluster_options=values, settings=settings)


def _make_flags_class() -> type:
    """Returns a dataclass with one field for each group of flags."""
    fields: list[Any] = [
        # The suffix prevents a clash with a flag of the same name, such as `--policy`.
        (f"{name}_", Annotated[_make_group_class(group), tyro.conf.arg(name=name)])
        for name, group in (GROUPS | {"launch": _LaunchFlags}).items()
    ]
    return dataclasses.make_dataclass("Flags", fields, namespace={"__doc__": _DESCRIPTION})


def _make_group_class(group: type) -> type:
    """Returns `group` with None or False defaults, so only explicit flags override a preset."""
    fields: list[Any] = []
    for field in dataclasses.fields(group):
        value_type = get_value_type(field)
        help_annotation = tyro.conf.arg(
            help=field.metadata["help"], help_behavior_hint=_describe_defaults(field)
        )
        if value_type is bool:
            fields.append((field.name, Annotated[bool, help_annotation], False))
        else:
            markers = (help_annotation, tyro.conf.DisallowNone)
            fields.append((field.name, Annotated[value_type | None, *markers], None))
    return dataclasses.make_dataclass(group.__name__, fields, namespace={"__doc__": group.__doc__})


def _describe_defaults(field: dataclasses.Field[Any]) -> str:
    """Returns the default of a setting for the help text, by preset if the presets differ."""
    defaults = {name: preset.get(field.name, field.default) for name, preset in PRESETS.items()}
    if len(set(defaults.values())) > 1:
        entries = (f"{name} {_format_value(value)}" for name, value in defaults.items())
        return f"({', '.join(entries)})"
    if field.default is None or field.default is False:
        return ""
    return f"({_format_value(field.default)})"


def _format_value(value: object) -> str:
    return f"{value:_}" if type(value) is int else str(value)
