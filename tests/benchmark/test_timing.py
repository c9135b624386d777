"""Tests the benchmark's statistics against a fake clock."""

import types

import pytest

from mjx_catpol.benchmark import timing

ITEMS_PER_CALL = 12
BUSY_CORE_COUNT = 2


@pytest.fixture
def make_timed_fn(monkeypatch):
    """Returns a factory of functions that advance a fake clock by each duration in turn."""
    elapsed_seconds = 0.0
    clock = types.SimpleNamespace(
        perf_counter=lambda: elapsed_seconds,
        process_time=lambda: BUSY_CORE_COUNT * elapsed_seconds,
    )
    monkeypatch.setattr(timing, "time", clock)

    def make_function(durations):
        def advance_clock():
            nonlocal elapsed_seconds
            elapsed_seconds += durations.pop(0)
            return ITEMS_PER_CALL

        return advance_clock

    return make_function


def test_time_calls_reports_rates_of_five_windows(make_timed_fn):
    # A warm-up call, then windows of at least 1 s with 4, 2, 1, 1 and 1 calls.
    durations = [7, *[0.25] * 4, *[0.5] * 2, 1, 2, 4]
    assert timing.time_calls(make_timed_fn(durations), duration_seconds=5) == timing.Timing(
        median_rate=12, min_rate=3, max_rate=48, items_per_cpu_second=6, first_call_seconds=7
    )
    assert not durations


@pytest.mark.parametrize(("call_seconds", "expected_window_count"), [(2.5, 3), (10, 2), (40, 1)])
def test_time_calls_uses_fewer_windows_for_slow_calls(
    call_seconds, expected_window_count, make_timed_fn
):
    durations = [call_seconds] * (1 + expected_window_count)
    result = timing.time_calls(make_timed_fn(durations), duration_seconds=2)
    assert result.median_rate == ITEMS_PER_CALL / call_seconds
    assert not durations
