"""The progress lines of a run."""

import math

from mjx_catpol.storage.checkpoints import RunCounters
from mjx_catpol.train.progress import ProgressReporter


def test_reporter_warns_once_per_cause_and_shows_fault_total(capsys):
    reporter = ProgressReporter(1000, deadline=math.inf, enabled=True)
    for metrics in ({"faults/reward": 0}, {"faults/reward": 3}, {"faults/reward": 4}):
        reporter.report_chunk(RunCounters(step=100), metrics)
    reporter.report_chunk(RunCounters(step=200), {"faults/gradient": 1, "eval/score": 5})
    output = capsys.readouterr()
    assert output.err.splitlines() == [
        "warning: at step 100, training episodes cut short by a non-finite reward: 3",
        "warning: at step 200, updates skipped for a non-finite gradient: 1",
    ]
    assert "8 faults" in output.out.splitlines()[-1]
