"""Reads and writes `metrics.jsonl`, by its records: an editor may have changed its bytes."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mjx_catpol.errors import UserError
from mjx_catpol.system.console import print_warning
from mjx_catpol.system.files import replace_atomically, sync_to_disk

METRICS_FILENAME = "metrics.jsonl"
_DROPPED_METRICS_FILENAME = "metrics.dropped.jsonl"

type Record = dict[str, Any]


def read_records(run_directory: Path) -> list[Record]:
    """Returns the logged records, without a partially written last line.

    Raises:
      UserError: If the file is unreadable, or another line is not a record.
    """
    return [record for _, record in _parse_lines(run_directory / METRICS_FILENAME) if record]


def get_evaluation_score(record: Record) -> float:
    """Returns the mean return of a record's complete evaluation episodes, or NaN without any."""
    # Formats 1 and 2 logged no causes, and averaged in the episodes that a fault cut short.
    includes_faults = record.get("faults/eval") and "faults/eval_physics" not in record
    score = record.get("eval/score")
    return math.nan if score is None or includes_faults else score


def append_record(run_directory: Path, record: Mapping[str, float | None]) -> None:
    """Appends `record` as one line."""
    _append_lines(run_directory / METRICS_FILENAME, [json.dumps(record)])


def truncate_records(run_directory: Path, logged_step: int, seconds: float) -> None:
    """Moves the lines after a checkpoint, which a resumed run recomputes, to the dropped file.

    Args:
      run_directory: The run directory.
      logged_step: The step of the last line before the checkpoint, or 0.
      seconds: The run's wall-clock time at the checkpoint, which orders the lines of one step.

    Raises:
      UserError: As for `read_records`. No file is modified.
    """
    path = run_directory / METRICS_FILENAME
    retained_lines, dropped_lines, last_step = [], [], 0
    for line, record in _parse_lines(path):
        if record and (record["step"], record["seconds"]) <= (logged_step, round(seconds, 2)):
            retained_lines.append(line)
            last_step = record["step"]
        else:
            dropped_lines.append(line)
    if last_step < logged_step:
        print_warning(f"{path} has no lines from step {last_step + 1:,} to {logged_step:,}")
    if dropped_lines:
        _append_lines(run_directory / _DROPPED_METRICS_FILENAME, dropped_lines)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(_encode_lines(retained_lines))
        print_warning(
            f"the run continues after the line of step {logged_step:,}; moved "
            f"{len(dropped_lines):,} later or partial lines to {_DROPPED_METRICS_FILENAME}"
        )


def _parse_lines(path: Path) -> list[tuple[str, Record | None]]:
    """Returns each non-blank line with its record, which is None for a partial last line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").rstrip().split("\n")
    except FileNotFoundError:
        return []
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {path} as UTF-8 text: {error}") from None
    parsed_lines = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        record = _parse_record(line)
        if record is None and line_number < len(lines):
            raise UserError(
                f"line {line_number} of {path} is not a JSON object with a step and seconds; "
                "repair or delete that line"
            )
        parsed_lines.append((line, record))
    return parsed_lines


def _parse_record(line: str) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    is_valid = isinstance(record, dict) and all(
        isinstance(record.get(key), int | float) for key in ("step", "seconds")
    )
    return record if is_valid else None


def _append_lines(path: Path, lines: Sequence[str]) -> None:
    with path.open("ab+") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # An editor may have removed the final newline.
                file.write(b"\n")
        file.write(_encode_lines(lines))
    sync_to_disk(path)


def _encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
