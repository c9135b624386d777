"""Checks and measures a GPU machine, in independent stages of under nine minutes each.

python scripts/gpu_check.py OUT                   # every stage; writes OUT/STAGE.json
python scripts/gpu_check.py OUT profile train     # only these stages
python scripts/gpu_check.py OUT --rehearse        # small sizes, for a CPU
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PROJECT_ROOT = Path(__file__).resolve().parents[1]
STAGE_TIMEOUT_SECONDS = 520
MAX_OUTPUT_LINES = 60
STATE_PARITY_TASKS = "cartpole_swingup,reacher_easy,ball_in_cup_catch,cheetah_run,walker_walk"
PIXEL_PARITY_TASKS = "cartpole_swingup,walker_walk"


def make_stage_commands(output_directory: Path, rehearse: bool) -> dict[str, list[list[str]]]:
    """Returns the commands of each stage, as arguments of the Python interpreter."""

    def select_flags(gpu_flags: str, rehearsal_flags: str) -> list[str]:
        return (rehearsal_flags if rehearse else gpu_flags).split()

    def make_parity_command(obs: str, tasks: str) -> list[str]:
        flags = ["--quick", "--json", "--obs", obs]
        return ["eval/parity.py", *flags, "--env", *select_flags(tasks, "cartpole_swingup")]

    def make_benchmark_command(workloads: str, gpu_flags: str, rehearsal_flags: str) -> list[str]:
        flags = ["--json", "--timeout", "150", "--peers", "none", "--work", workloads]
        return ["scripts/benchmark.py", *flags, *select_flags(gpu_flags, rehearsal_flags)]

    def make_train_command(stage: str, gpu_flags: str) -> list[str]:
        # The timestamp keeps a repeated check from resuming an earlier run.
        logdir = output_directory / f"{stage}-{time.strftime('%Y%m%d-%H%M%S')}"
        flags = select_flags(gpu_flags, "--preset debug --steps 4000")
        return ["train/main.py", "--logdir", str(logdir), *flags]

    return {
        "parity": [
            make_parity_command("state", STATE_PARITY_TASKS),
            make_parity_command("pixels", PIXEL_PARITY_TASKS),
        ],
        "environments": [
            make_benchmark_command(
                "draw,step", f"--env {task} --batch_envs 2500,8192", f"--env {task} --batch_envs 8"
            )
            for task in ("cartpole_swingup", "walker_walk")
        ],
        "learner": [
            make_benchmark_command(
                "update,loop",
                f"--env walker_walk --batch_envs 1024 --preset {preset}",
                f"--env cartpole_swingup --batch_envs 8 --preset {preset}",
            )
            for preset in select_flags("paper gpu", "debug")
        ],
        "profile": [
            [
                *make_train_command("profile", "--env walker_walk --minutes 4 --steps 4e5"),
                "--profile",
            ]
        ],
        "train": [make_train_command("train", "--minutes 6")],
    }


def run_command(command: list[str], timeout_seconds: float) -> dict[str, Any]:
    """Returns a command's exit status and duration, with its JSON document or its last lines."""
    start = time.monotonic()
    # Files instead of pipes, which a killed command's children would keep open.
    with (
        tempfile.TemporaryFile("w+") as stdout_file,
        tempfile.TemporaryFile("w+") as stderr_file,
    ):
        process = subprocess.Popen(
            [sys.executable, *command], cwd=PROJECT_ROOT, stdout=stdout_file, stderr=stderr_file
        )
        try:
            process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            process.kill()
        status = process.wait()
        stdout_file.seek(0)
        stderr_file.seek(0)
        stdout, stderr = stdout_file.read(), stderr_file.read()
    result = {"command": command, "status": status, "seconds": round(time.monotonic() - start, 1)}
    if "--json" in command and stdout:
        return result | {"result": json.loads(stdout)}
    return result | {"output": (stdout + stderr).splitlines()[-MAX_OUTPUT_LINES:]}


def main() -> int:
    """Runs the requested stages. Returns 1 if a command failed."""
    stage_names = list(make_stage_commands(Path(), rehearse=False))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path, help="the output directory")
    parser.add_argument("stages", nargs="*", help=", ".join(stage_names))
    parser.add_argument("--rehearse", action="store_true", help="use small sizes")
    args = parser.parse_intermixed_args()
    if unknown_stages := set(args.stages).difference(stage_names):
        parser.error(f"unknown stage {min(unknown_stages)}; choose from {', '.join(stage_names)}")
    output_directory = args.out.expanduser().absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    commands_by_stage = make_stage_commands(output_directory, args.rehearse)

    has_failure = False
    for stage in args.stages or stage_names:
        deadline, results = time.monotonic() + STAGE_TIMEOUT_SECONDS, []
        result_path = output_directory / f"{stage}.json"
        for command in commands_by_stage[stage]:
            results.append(run_command(command, deadline - time.monotonic()))
            result_path.write_text(json.dumps(results, indent=1))
        statuses = [result["status"] for result in results]
        print(f"{stage}: exit statuses {statuses}, in {result_path}", flush=True)
        has_failure |= any(statuses)
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main())
