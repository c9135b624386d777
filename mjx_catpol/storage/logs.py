"""Writes a run's metrics to `metrics.jsonl`, TensorBoard and, on request, Weights & Biases."""

import importlib.util
import math
import os
import time
from collections.abc import Mapping
from typing import Any, Self

from mjx_catpol.config.settings import FIELDS, Config
from mjx_catpol.errors import UserError
from mjx_catpol.storage import metrics_file
from mjx_catpol.storage.checkpoints import RunCounters
from mjx_catpol.storage.run_directory import translate_write_errors

_WANDB_ID_FILENAME = "wandb-id"


def check_wandb_installed(config: Config) -> None:
    """Raises `UserError` if `config.wandb` is set and the wandb package is missing."""
    if config.wandb and not importlib.util.find_spec("wandb"):
        raise UserError("--wandb requires the wandb extra: pip install '.[wandb]' in the checkout")


class MetricLogger:
    """Appends metrics to the logs of a run. As a context manager, it closes them on exit."""

    def __init__(self, config: Config, counters: RunCounters) -> None:
        """Opens the logs at the checkpoint that `counters` describes.

        The run recomputes any later lines, so they are moved to `metrics.dropped.jsonl`.
        """
        self._directory = config.run_directory
        self._first_step = counters.logged_step + 1
        self._event_writer: Any = None
        with translate_write_errors(self._directory):
            metrics_file.truncate_records(self._directory, counters.logged_step, counters.seconds)
        self._wandb_run = _start_wandb_run(config) if config.wandb else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._wandb_run:  # W&B shows a run with a nonzero exit code as failed.
            self._wandb_run.finish(exit_code=int(error_type is not None))
        if self._event_writer:
            with translate_write_errors(self._directory):
                self._event_writer.close()

    def write_metrics(self, metrics: Mapping[str, float]) -> None:
        """Appends one line to each log.

        Args:
          metrics: Values by key, including "step" and "seconds". Non-finite values are written as
            JSON nulls.
        """
        finite_metrics = {key: value for key, value in metrics.items() if math.isfinite(value)}
        with translate_write_errors(self._directory):
            metrics_file.append_record(self._directory, dict.fromkeys(metrics) | finite_metrics)
            self._write_tensorboard_event(finite_metrics)
        if self._wandb_run:
            self._wandb_run.log(finite_metrics)

    def _write_tensorboard_event(self, metrics: Mapping[str, float]) -> None:
        # SummaryWriter would deadlock on a full disk, where its writer thread exits.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.proto.summary_pb2 import Summary

        if self._event_writer is None:
            file_prefix = str(self._directory.absolute() / "events")
            self._event_writer = EventsWriter(file_prefix, f".{os.getpid()}")
            # START makes TensorBoard purge earlier events from `_first_step` onward.
            session_log = SessionLog(status=SessionLog.START)
            self._event_writer.write_event(Event(step=self._first_step, session_log=session_log))
        values = [
            Summary.Value(tag=key, simple_value=value)
            for key, value in metrics.items()
            if key != "step"
        ]
        self._event_writer.write_event(
            Event(wall_time=time.time(), step=int(metrics["step"]), summary=Summary(value=values))
        )
        self._event_writer.flush()


def _start_wandb_run(config: Config) -> Any:
    import wandb

    id_path = config.run_directory / _WANDB_ID_FILENAME  # A resumed run reuses its W&B run ID.
    with translate_write_errors(config.run_directory):
        run_id = id_path.read_text(encoding="utf-8-sig").strip() if id_path.exists() else ""
        if not run_id:
            run_id = os.urandom(6).hex()
            id_path.write_text(run_id)
    try:
        wandb_run = wandb.init(
            project=config.wandb,
            id=run_id,
            reinit="create_new",  # The caller's active run stays active.
            resume="allow",
            dir=config.run_directory,
            config={name: getattr(config, name) for name in FIELDS},
        )
    except wandb.Error as error:
        raise UserError(f"--wandb: {error}") from None
    wandb_run.define_metric("*", step_metric="step")
    return wandb_run
