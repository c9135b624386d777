"""Tests `mjx-catpol reproduce`."""

import pytest
from imageio.v3 import imread

from mjx_catpol.commands import main
from mjx_catpol.experiments import definitions, pool
from tests.helpers.logged_runs import write_logged_run


@pytest.fixture
def disable_gpus(monkeypatch):
    monkeypatch.setattr(pool, "find_gpu_workers", list)


def test_reproduce_dry_run_counts_runs_and_writes_nothing(tmp_path, capsys):
    assert main(["reproduce", "--preset", "paper", "--logdir", str(tmp_path), "--dry_run"]) == 0
    assert "120 runs at the paper preset: 0 finished, 120 pending" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("disable_gpus")
def test_reproduce_starts_at_first_seed(tmp_path, capsys):
    write_logged_run(tmp_path / "walker_walk/ste/7", [1], seed=7, steps=100)
    command = ["reproduce", "--env", "walker_walk", "--seeds", "2", "--logdir", str(tmp_path)]
    for first_seed, finished_count in (("5", 0), ("6", 1), ("8", 0)):
        assert main([*command, "--first_seed", first_seed, "--preset", "cpu", "--dry_run"]) == 0
        assert f"12 runs at the cpu preset: {finished_count} finished" in capsys.readouterr().out
    assert main([*command, "--first_seed", "-1"]) == 2


@pytest.mark.usefixtures("disable_gpus")
def test_reproduce_omits_failed_shared_run_from_both_figures(tmp_path, capsys, monkeypatch):
    def run_fake_jobs(jobs, workers):
        for job in jobs:
            method = job.run_directory.parent.name
            if method != "ste":
                write_logged_run(job.run_directory, [1], policy=method)
            yield pool.JobResult(job, "out of memory" if method == "ste" else None)

    monkeypatch.setattr(pool, "run_jobs", run_fake_jobs)
    assert main(["reproduce", "--env", "walker_walk", "--seeds=1", f"--logdir={tmp_path}"]) == 1
    captured = capsys.readouterr()
    assert captured.out.count("failed: out of memory") == 1
    assert captured.out.count("| walker_walk |") == 2 + 3
    assert str(tmp_path / "walker_walk/ste/0") in captured.err
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["figure3.png", "figure4.png"]


@pytest.mark.slow
def test_reproduce_reports_failed_runs_and_skips_finished_runs(tmp_path, capsys, monkeypatch):
    methods = {"ste": "--policy ste", "oversized": "--policy gaussian --batch_envs 1e8"}
    monkeypatch.setitem(definitions.METHODS_BY_FIGURE, 3, methods)
    command = ["reproduce", "--figure", "3", "--env", "pendulum_swingup", "--seeds", "1"]
    command += ["--preset", "debug", "--logdir", str(tmp_path), "--", "--steps", "500"]
    assert main([*command, "--obs", "state"]) == 1
    captured = capsys.readouterr()
    assert "failed: error:" in captured.out
    assert "oversized" in captured.err
    assert imread(tmp_path / "figure3.png").std() > 0
    del methods["oversized"]
    assert main([*command, "--obs", "state"]) == 0
    assert "1 finished, 0 pending" in capsys.readouterr().out
    assert main([*command, "--obs", "pixels"]) == 2
    assert "--obs pixels" in capsys.readouterr().err
