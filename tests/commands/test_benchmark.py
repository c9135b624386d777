"""Tests what `mjx-catpol benchmark` reports, not how fast anything is."""

import json
import sys

import pytest
from imageio.v3 import imread

from mjx_catpol.benchmark import cases
from mjx_catpol.benchmark.timing import Measurement, Timing
from mjx_catpol.commands import benchmark, main
from mjx_catpol.system.dm_control import DM_CONTROL_INSTALL_COMMAND

BASE_COMMAND = ["benchmark", "--env", "pendulum_swingup", "--seconds", "0.05", "--preset", "debug"]


@pytest.fixture
def stub_measurements(monkeypatch):
    """Replaces the child processes. Each case measures 1,000 items/s per element of its batch."""

    def get_stub_measurement(case, timeout_seconds):
        rate = 1000 * case.batch_size
        timing = Timing(
            median_rate=rate,
            min_rate=0.9 * rate,
            max_rate=1.2 * rate,
            items_per_cpu_second=12.34,
            first_call_seconds=5,
        )
        return Measurement(timing, peak_host_bytes=10**8, peak_device_bytes=None, device_kind="cpu")

    monkeypatch.setattr(benchmark, "measure_case", get_stub_measurement)


@pytest.mark.usefixtures("opengl")
@pytest.mark.parametrize(
    "workloads", ["physics", pytest.param(",".join(cases.WORKLOAD_UNITS), marks=pytest.mark.slow)]
)
def test_benchmark_measures_own_library_and_peer(workloads, tmp_path, capsys):
    plot_path = tmp_path / "new/rates.png"
    flags = ["--batch_envs", "6", "--devices", "2", "--peers", "dm_control", f"--plot={plot_path}"]
    assert main([*BASE_COMMAND, *flags, "--work", workloads, "--json"]) == 0
    captured = capsys.readouterr()
    report = json.loads(captured.out)
    expected = {(cases.OWN_LIBRARY, workload) for workload in workloads.split(",")}
    expected |= {("dm_control", name) for name in ("physics", "step") if name in workloads}
    assert {(result["library"], result["workload"]) for result in report["results"]} == expected
    for result in report["results"]:
        assert 0 < result["min_rate"] <= result["median_rate"] <= result["max_rate"]
        assert result["peak_host_bytes"] > 1e7
    assert "jax" in report["machine"]["versions"]
    assert "dm_control: one process." in captured.err
    assert imread(plot_path).std() > 0


@pytest.mark.usefixtures("stub_measurements")
def test_benchmark_table_compares_peer_with_best_batch_size(capsys):
    assert main([*BASE_COMMAND, "--work=physics", "--batch_envs=8,2", "--peers=dm_control"]) == 0
    lines = capsys.readouterr().out.splitlines()[2:5]
    assert [[cell.strip() for cell in line.split("|")[3:-1]] for line in lines] == [
        ["mjx-catpol", "8", "8,000", "30%", "12.3", "5.0", "100", ""],
        ["mjx-catpol", "2", "2,000", "30%", "12.3", "5.0", "100", ""],
        ["dm_control", "1", "1,000", "30%", "12.3", "5.0", "100", "8.0x"],
    ]


def test_benchmark_reports_timeout(capsys):
    flags = ["--work", "physics", "--batch_envs", "1", "--peers", "none", "--timeout", "0.01"]
    assert main([*BASE_COMMAND, *flags]) == 1
    assert "timed out after 0.01 s" in capsys.readouterr().out


@pytest.mark.usefixtures("stub_measurements")
@pytest.mark.parametrize("workload", cases.WORKLOAD_UNITS)
def test_benchmark_needs_dm_control_only_for_sampled_states(workload, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    status = main([*BASE_COMMAND, "--work", workload])
    captured = capsys.readouterr()
    if workload in ("update", "loop"):
        assert status == 0
    else:
        assert (status, captured.out) == (2, "")
        assert DM_CONTROL_INSTALL_COMMAND in captured.err


@pytest.mark.parametrize(
    ("peer", "module", "expected_hint"),
    [
        ("envpool", "envpool", "no wheel for Python 3.15"),
        ("warp", "mujoco_warp", "peers extra"),
        ("gymnasium", "gymnasium", "gymnasium extra"),
    ],
)
def test_benchmark_explains_missing_peer(peer, module, expected_hint, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main([*BASE_COMMAND, "--peers", peer]) == 2
    assert expected_hint in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["--work", "drawing"],
        ["--peers", "isaac"],
        ["--peers", "warp", "--work", "update"],
        ["--batch_envs", "1,0"],
        ["--batch_envs", "many"],
        ["--devices", "2"],
        ["--plot", "a.txt"],
    ],
)
def test_benchmark_names_invalid_flag(flags, capsys):
    assert main([*BASE_COMMAND, *flags]) == 2
    assert flags[0] in capsys.readouterr().err
