"""Writes run directories that hold settings and evaluations, but no checkpoint."""

import json


def write_logged_run(run_directory, scores, seed=0, **settings):
    """Writes a run that logs one of `scores` every 100 steps and 60 s, then a partial line."""
    run_directory.mkdir(parents=True)
    config = {"mjx_catpol_format": 1, "env": "walker_walk", "policy": "ste", "seed": seed}
    (run_directory / "config.json").write_text(json.dumps(config | settings))
    lines = (
        json.dumps({"step": 100 * index, "seconds": 60 * index, "eval/score": score}) + "\n"
        for index, score in enumerate(scores, 1)
    )
    (run_directory / "metrics.jsonl").write_text("".join(lines) + '{"st')
