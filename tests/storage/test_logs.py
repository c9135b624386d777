"""Logging to Weights & Biases, offline."""

import contextlib
from unittest import mock

import pytest

from mjx_catpol import Config
from mjx_catpol.errors import RunError
from mjx_catpol.storage.checkpoints import RunCounters
from mjx_catpol.storage.logs import MetricLogger


@pytest.fixture
def wandb(monkeypatch):
    module = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield module
    module.teardown()


def test_logger_leaves_active_wandb_run_unchanged(wandb, tmp_path):
    with wandb.init(project="caller", dir=tmp_path) as active_run:
        with MetricLogger(Config(logdir=tmp_path, wandb="tests"), RunCounters()) as logger:
            logger.write_metrics({"step": 1, "seconds": 1, "eval/score": 5})
        assert wandb.run is active_run
        active_run.log({"caller/loss": 1})  # Raises if the run has finished.
        assert active_run.summary["caller/loss"] == 1
        assert "eval/score" not in dict(active_run.summary)


@pytest.mark.parametrize(("error", "exit_code"), [(None, 0), (RunError, 1), (KeyboardInterrupt, 1)])
def test_logger_reports_exit_code_to_wandb(error, exit_code, wandb, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "init", mock.Mock())
    config = Config(logdir=tmp_path, wandb="tests")
    with contextlib.suppress(RunError, KeyboardInterrupt), MetricLogger(config, RunCounters()):
        if error:
            raise error
    wandb.init.return_value.finish.assert_called_once_with(exit_code=exit_code)
