"""Tests sharding over four CPU devices, which need a process of their own."""

import os
import subprocess
import sys

from tests.helpers.runs import PROJECT_ROOT, TIMEOUT_SECONDS


def test_gradients_match_and_loop_lowers_on_four_devices():
    process = subprocess.run(
        [sys.executable, "-m", "tests.train.four_devices"],
        cwd=PROJECT_ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stdout + process.stderr
