"""Defers termination signals, so that a run can save a checkpoint before it exits."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Records SIGTERM and SIGINT instead of handling them, if called in the main thread.

    Yields:
      The list to which the number of each received signal is appended.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _frame: FrameType | None) -> None:
        received_signals.append(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def raise_for_signal(signal_number: int) -> NoReturn:
    """Raises `KeyboardInterrupt` for SIGINT, and otherwise `SystemExit(128 + signal_number)`."""
    if signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + signal_number)
