"""Multi-host training, with two processes connected over loopback."""

import contextlib
import signal
import socket

import psutil
import pytest

from tests.helpers.runs import (
    TIMEOUT_SECONDS,
    assert_runs_equal,
    get_latest_serial,
    read_metrics,
    start_training,
    wait_for_exit,
    wait_until,
)

pytestmark = pytest.mark.high_memory

TOTAL_STEPS = 8000


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def start_two_hosts(directory, use_slurm=False, **settings):
    """Yields the leader and the follower, configured by flags or by SLURM's variables."""
    port = find_free_port()
    address = f"127.0.0.1:{port}"

    def start_host(process_id):
        if not use_slurm:
            flags = {"coordinator": address, "processes": 2, "process_id": process_id}
            return start_training(directory, **flags | settings)
        environment = {
            "JAX_COORDINATOR_BIND_ADDRESS": address,
            "JAX_COORDINATOR_PORT": str(port),
            "SLURM_JOB_ID": "1",
            "SLURM_STEP_NODELIST": "127.0.0.1",
            "SLURM_NTASKS": "2",
            "SLURM_PROCID": str(process_id),
            "SLURM_LOCALID": "0",
        }
        return start_training(directory, environment, distributed=True, **settings)

    with start_host(0) as leader, start_host(1) as follower:
        yield leader, follower


def get_coordinator_addresses(leader):
    """Returns the IP addresses on which `leader` listens at the port of its `--coordinator`."""
    (flag,) = (str(arg) for arg in leader.args if str(arg).startswith("--coordinator"))
    return {
        connection.laddr.ip.removeprefix("::ffff:")
        for connection in psutil.Process(leader.pid).net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and flag.endswith(f":{connection.laddr.port}")
    }


def kill_follower_and_resume(directory):
    settings = {"steps": TOTAL_STEPS, "checkpoint_minutes": 1e-9}
    with start_two_hosts(directory, use_slurm=True, **settings) as (leader, follower):
        wait_until(lambda: get_latest_serial(directory) >= 3, leader)
        follower.kill()
        leader.communicate(timeout=TIMEOUT_SECONDS)
        assert leader.returncode != 0

    with start_two_hosts(directory, checkpoint_minutes=5) as (leader, follower):
        assert any("on 2 x cpu" in line for line in leader.stdout)  # Printed once connected.
        assert get_coordinator_addresses(leader) == {"127.0.0.1"}
        assert "Resuming" in wait_for_exit(leader)[0]
        assert "step" not in wait_for_exit(follower)[0]  # Only the leader prints and logs.
    assert [line["step"] // 1000 for line in read_metrics(directory)] == list(range(1, 9))


def test_two_hosts_resume_after_sigkill(tmp_path):
    kill_follower_and_resume(tmp_path / "a\\b")  # Each host saves through its own symbolic link.


@pytest.mark.slow
def test_two_hosts_sigterm_and_sigkill_do_not_change_result(tmp_path):
    reference_directory, directory = tmp_path / "reference", tmp_path / "run"
    with start_two_hosts(reference_directory, steps=TOTAL_STEPS) as (leader, follower):
        wait_for_exit(leader)
        wait_for_exit(follower)

    with start_two_hosts(directory, steps=TOTAL_STEPS) as (leader, follower):
        wait_until(lambda: list(directory.glob("events.*")), leader)
        follower.send_signal(signal.SIGTERM)  # A signal to one process makes both save and exit.
        wait_for_exit(leader, 128 + signal.SIGTERM)
        wait_for_exit(follower, 128 + signal.SIGTERM)
    assert get_latest_serial(directory) == 1

    kill_follower_and_resume(directory)
    assert_runs_equal(directory, reference_directory)


@pytest.mark.slow
@pytest.mark.optimized
def test_two_hosts_learn_cartpole(tmp_path):
    settings = {"steps": 1_600_000, "log_every": 100_000, "eval_every": 400_000}
    with start_two_hosts(tmp_path, preset="cpu", **settings) as processes:
        for process in processes:
            assert process.wait() == 0
    lines = read_metrics(tmp_path)
    learning_curve = {line["updates"]: line["eval/score"] for line in lines if "eval/score" in line}
    assert lines[-1]["eval/score"] > 700, learning_curve
