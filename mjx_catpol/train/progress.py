"""Reports the progress of a run: a progress bar on a terminal, and plain lines elsewhere."""

import collections
import contextlib
import datetime
import math
import os
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

import rich.progress

from mjx_catpol.storage import faults
from mjx_catpol.storage.checkpoints import RunCounters
from mjx_catpol.system.console import print_warning

_PRINT_INTERVAL_SECONDS = 15.0  # Between plain lines. Every evaluation also prints one.
_RATE_WINDOW_CHUNKS = 30
_MAX_DISPLAYED_SECONDS = 1e9


class _ProgressSample(NamedTuple):
    timestamp: float
    step: int
    updates: int


class ProgressReporter:
    """Prints the step, steps/s, updates/s, the latest scores, faults and the remaining time."""

    def __init__(self, total_steps: int, deadline: float, enabled: bool) -> None:
        """Initializes the reporter.

        Args:
          total_steps: The step at which the run ends.
          deadline: The `time.monotonic` value at which this call ends, or infinity.
          enabled: Whether to print anything.
        """
        self._total_steps, self._deadline, self._enabled = total_steps, deadline, enabled
        self._samples = collections.deque[_ProgressSample](maxlen=_RATE_WINDOW_CHUNKS)
        self._scores: dict[str, float] = {}
        self._fault_counts = collections.Counter[str]()
        self._start_time, self._last_print_time = time.monotonic(), -math.inf
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TextColumn("{task.description}", markup=False),
            auto_refresh=False,
            disable=not (enabled and sys.stdout.isatty()),
        )
        self._task_id = self._bar.add_task("", total=1.0)

    def print_message(self, message: str) -> None:
        """Prints `message` on standard output."""
        if not self._enabled:
            return
        try:
            print(message, flush=True)
        except OSError:  # A broken pipe, as after `| head`, must not stop training.
            self._enabled = False
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def report_chunk(self, counters: RunCounters, metrics: Mapping[str, float]) -> None:
        """Updates the display after a chunk. `metrics` is empty if the chunk logged no line."""
        now = time.monotonic()
        self._samples.append(_ProgressSample(now, counters.step, counters.updates))
        self._scores |= {key: value for key, value in metrics.items() if key.endswith("/score")}
        self._report_faults(counters.step, metrics)
        status = self._format_status()
        is_print_due = now - self._last_print_time >= _PRINT_INTERVAL_SECONDS
        if "eval/score" in metrics or (self._bar.disable and is_print_due):
            self._last_print_time = now
            self.print_message(f"[{_format_duration(counters.seconds)}]  {status}")
        if not self._bar.disable:
            self._bar.start()
            time_fraction = (now - self._start_time) / (self._deadline - self._start_time)
            fraction = max(counters.step / self._total_steps, time_fraction)
            self._bar.update(self._task_id, description=status, completed=fraction, refresh=True)

    def close(self) -> None:
        """Stops the progress bar."""
        if not self._bar.disable:
            self._bar.stop()

    def _report_faults(self, step: int, metrics: Mapping[str, float]) -> None:
        """Counts the faults in `metrics`, and warns at the first of each cause."""
        counts = faults.count_faults([metrics])
        if self._enabled and counts.keys() - self._fault_counts.keys():
            print_warning(f"at step {step:,}, {faults.describe_faults([metrics])}")
        self._fault_counts += counts

    def _format_status(self) -> str:
        oldest, latest = self._samples[0], self._samples[-1]
        window_seconds = max(latest.timestamp - oldest.timestamp, 1e-9)
        step_rate = (latest.step - oldest.step) / window_seconds
        update_rate = (latest.updates - oldest.updates) / window_seconds
        remaining_steps = max(self._total_steps - latest.step, 0)
        remaining_seconds = min(
            remaining_steps / step_rate if step_rate else math.inf,
            max(self._deadline - latest.timestamp, 0),
        )
        scores = sorted(self._scores.items())
        fields = [
            f"step {latest.step:,}",
            f"{step_rate:,.0f} steps/s",
            f"{update_rate:.3g} updates/s",
            *(f"{key.removesuffix('/score')} {score:.0f}" for key, score in scores),
            *([f"{self._fault_counts.total():,} faults"] if self._fault_counts else []),
            f"{_format_duration(remaining_seconds)} left",
        ]
        return "  ".join(fields)


def _format_duration(seconds: float) -> str:
    if seconds >= _MAX_DISPLAYED_SECONDS:
        return "?"
    return str(datetime.timedelta(seconds=round(seconds)))
