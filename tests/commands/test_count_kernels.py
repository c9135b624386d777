"""The tests that compile need the cuda extra, but no GPU."""

import importlib.util
import json
import subprocess
import sys

import jax
import pytest

from mjx_catpol import TASKS, Config
from mjx_catpol.backend import make_accelerator_backend
from mjx_catpol.benchmark.parts import PARTS
from mjx_catpol.commands import main
from mjx_catpol.train.factories import load_env

requires_cuda_packages = pytest.mark.skipif(
    not importlib.util.find_spec("cuda"), reason="needs the cuda extra"
)


def count_kernels(*flags):
    command = [sys.executable, "-m", "mjx_catpol", "count_kernels", "--json", *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_parts_trace_with_their_arguments():
    config, backend = Config(preset="debug", batch_envs=3), make_accelerator_backend((8, 0))
    env = load_env(config, backend)
    results = {name: jax.eval_shape(*make(config, env, backend)) for name, make in PARTS.items()}
    assert results["render"].shape == (3, *env.image_shape)
    assert results["reset"].qpos.shape == results["physics"][0].qpos.shape == (3, 2)
    assert any(name.startswith("loss/") for name in results["update"][1])


def test_missing_cuda_packages_are_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cuda", None)
    assert main(["count_kernels"]) == 2
    assert "install mjx-catpol[cuda]" in capsys.readouterr().err


def test_unknown_part_is_rejected(capsys):
    assert main(["count_kernels", "--parts", "physics,draw"]) == 2
    assert "--parts takes physics, render, reset, update; not 'draw'" in capsys.readouterr().err


@requires_cuda_packages
@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_step_reset_and_render_take_few_kernels(task):
    report = count_kernels("--env", task, "--gpu", "a100", "--parts", "physics,reset,render")
    for part in ("physics", "reset", "render"):
        assert report[part]["kernels"] <= 30
        assert report[part]["dynamic_loops"] == 0
        assert 0 < report[part]["generated_kernels"][0]["registers"] <= 255


@requires_cuda_packages
@pytest.mark.slow
@pytest.mark.parametrize(("preset", "limit"), [("gpu", 800), ("paper", 3000)])
def test_update_takes_few_kernels(preset, limit):
    report = count_kernels("--env", "walker_walk", "--preset", preset, "--parts", "update")
    assert report["update"]["kernels"] <= limit
    assert report["update"]["dynamic_loops"] == 0
