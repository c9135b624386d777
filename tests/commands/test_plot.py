"""Tests `mjx-catpol plot`: reading curves, and aggregating them over seeds."""

import json
import shutil

import pytest
from imageio.v3 import imread

from mjx_catpol.commands import main
from tests.helpers.logged_runs import write_logged_run


def run_plot(capsys, *arguments):
    """Returns the final scores that the command prints, by method."""
    assert main(["plot", *map(str, arguments), "--json"]) == 0
    return {row["method"]: row for row in json.loads(capsys.readouterr().out)}


def test_plot_averages_seeds_with_equal_settings_over_their_common_range(tmp_path, capsys):
    write_logged_run(tmp_path / "a/0", [10, 100, 900], mode_classes=8)
    write_logged_run(tmp_path / "a/1", [20, 200], seed=1, mode_classes=8)
    write_logged_run(tmp_path / "b/0", [5], mode_classes=4)
    rows = run_plot(capsys, tmp_path, tmp_path / "a/0", "--out", tmp_path / "curves.png")
    two_seeds, one_seed = rows["ste mode_classes=8"], rows["ste mode_classes=4"]
    assert (two_seeds["seeds"], two_seeds["at"], two_seeds["mean"]) == (2, 200, 150)
    assert two_seeds["interval"] == pytest.approx(12.706 * 50, rel=1e-4)
    assert (one_seed["mean"], one_seed["interval"]) == (5, None)
    assert imread(tmp_path / "curves.png").std() > 0
    assert run_plot(capsys, tmp_path / "a", "--x", "minutes")["ste"]["at"] == 2


def test_plot_prints_markdown_table(tmp_path, capsys):
    write_logged_run(tmp_path / "0", [10, 100])
    write_logged_run(tmp_path / "1", [20, 200], seed=1)
    assert main(["plot", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "| task        | method | seeds | steps | score | 95% interval |",
        "| ----------- | -----: | ----: | ----: | ----: | -----------: |",
        "| walker_walk |    ste |     2 |   200 |   150 |        +-635 |",
    ]


def test_plot_round_trips_score_files(tmp_path, capsys):
    write_logged_run(tmp_path / "run", [1, 2], env="ball_in_cup_catch")
    record = {"task": "dmc_cup_catch", "method": r"$\bad|", "seed": 0, "xs": [9, 3], "ys": [7, 1]}
    (tmp_path / "dreamer.json").write_text(json.dumps([record]), "utf-8-sig")
    output_flags = ["--scores", tmp_path / "all.json", "--out", tmp_path / "a.svg"]
    rows = run_plot(capsys, tmp_path / "run", tmp_path / "dreamer.json", *output_flags)
    assert {(row["task"], row["mean"]) for row in rows.values()} == {
        ("ball_in_cup_catch", 2),
        ("ball_in_cup_catch", 7),
    }
    assert run_plot(capsys, tmp_path / "all.json") == rows


@pytest.mark.parametrize("content", [None, "{}}", '[{"task": "a"}]'])
def test_plot_rejects_missing_or_malformed_score_file(content, tmp_path, capsys):
    if content:
        (tmp_path / "scores.json").write_text(content)
    assert main(["plot", str(tmp_path / "scores.json")]) == 2
    assert "scores.json" in capsys.readouterr().err


def test_plot_counts_copied_and_exported_seed_once(tmp_path, capsys):
    runs = tmp_path / "runs"
    write_logged_run(runs / "0", [10, 100])
    write_logged_run(runs / "1", [20, 200], seed=1)
    expected_rows = run_plot(capsys, runs, "--scores", tmp_path / "all.json")
    shutil.copytree(runs / "0", runs / "copy")
    write_logged_run(runs / "0-earlier-copy", [20], seed=1)
    assert run_plot(capsys, tmp_path / "all.json", runs) == expected_rows
    assert main(["plot", str(tmp_path / "all.json"), str(runs), "--x", "minutes"]) == 0
    assert capsys.readouterr().err.count("is repeated") == 4


@pytest.mark.parametrize(
    "invalid_record",
    [
        {"eval/score": None},
        {"eval/score": float("nan")},
        {"eval/score": 50, "faults/eval": 1},  # Format 2 averaged in the incomplete episode.
    ],
)
def test_plot_warns_of_invalid_score_in_run(invalid_record, tmp_path, capsys):
    write_logged_run(tmp_path / "run", [])
    records = [{"step": 1, "eval/score": 7}, {"step": 2} | invalid_record]
    lines = (json.dumps(record | {"seconds": 1}) for record in records)
    (tmp_path / "run/metrics.jsonl").write_text("\n".join(lines))
    assert main(["plot", str(tmp_path), "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)[0]["mean"] == 7
    assert "no valid score in 1 of 2 evaluations, the last at step 2" in output.err


def test_plot_warns_of_nan_in_score_file(tmp_path, capsys):
    record = {"task": "a", "method": "b", "seed": 0, "xs": [1, 2], "ys": [7, float("nan")]}
    path = tmp_path / "scores.json"
    path.write_text(json.dumps([record, record | {"seed": 1, "ys": [None, None]}]))
    assert main(["plot", str(path)]) == 0
    stderr = capsys.readouterr().err
    assert "no valid score in 1 of 2" in stderr and "no valid score in 2 of 2" in stderr


def test_plot_separates_different_task_files_with_one_filename(tmp_path, capsys):
    for seed, digest in enumerate("aab"):
        settings = {"env": f"/{seed}/task.py", "task_fingerprint": {"code": digest}}
        write_logged_run(tmp_path / str(seed), [1], seed=seed, **settings)
    write_logged_run(tmp_path / "suite", [1])
    write_logged_run(tmp_path / "file", [1], seed=1, env="/walker_walk.py")
    assert main(["plot", str(tmp_path), "--json"]) == 0
    assert sorted(row["seeds"] for row in json.loads(capsys.readouterr().out)) == [1, 1, 1, 2]
