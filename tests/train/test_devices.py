"""Resuming a run on another number of devices. Child processes provide several CPU devices."""

import numpy as np

from mjx_catpol import load_policy
from mjx_catpol.system.host import count_usable_cores
from tests.helpers.runs import (
    assert_replay_extends,
    read_arrays,
    read_metrics,
    share_programs,
    start_training,
    train_run,
    wait_for_exit,
)


def read_schedule(directory):
    return [(line["step"], line["updates"]) for line in read_metrics(directory)]


def test_run_resumes_from_four_devices_on_one_and_then_two(tmp_path):
    directory, single_device_directory = tmp_path / "run", tmp_path / "single_device"
    with start_training(directory, {"JAX_NUM_CPU_DEVICES": "4"}, steps=1000) as process:
        assert "on 4 x cpu" in wait_for_exit(process)[0]  # The default is all available devices.
    assert load_policy(directory).step == read_metrics(directory)[-1]["step"]
    four_device_arrays = read_arrays(directory)
    # Each of the 8 environments samples its own action, so no two devices share a random key.
    assert len(np.unique(four_device_arrays["replay.rows.action"][:, 1])) == 8

    with share_programs():
        train_run(directory, steps=2000)
        train_run(single_device_directory, steps=3000)
    one_device_arrays = read_arrays(directory)

    # With two or three cores, the default of one device per core already selects two devices.
    flags = {} if count_usable_cores() in (2, 3) else {"devices": 2}
    with start_training(directory, {"JAX_NUM_CPU_DEVICES": "-1"}, steps=3000, **flags) as process:
        assert "on 2 x cpu" in wait_for_exit(process)[0]
    two_device_arrays = read_arrays(directory)

    assert_replay_extends(two_device_arrays, four_device_arrays)
    assert_replay_extends(two_device_arrays, one_device_arrays)
    assert read_schedule(directory) == read_schedule(single_device_directory)
