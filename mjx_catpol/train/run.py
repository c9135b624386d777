"""The host driver: opens a run, then logs, evaluates and saves between chunks of the loop."""

import contextlib
import dataclasses
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from mjx_catpol.backend import cache, cluster, detect_backend
from mjx_catpol.config.settings import Config
from mjx_catpol.errors import RunError, UserError
from mjx_catpol.storage import checkpoints, faults, logs, metrics_file, run_directory
from mjx_catpol.storage.checkpoints import CheckpointStore, RunCounters
from mjx_catpol.system import signals
from mjx_catpol.system.console import print_warning
from mjx_catpol.train import chunk_sizing, memory, task_identity
from mjx_catpol.train.factories import load_env, make_mesh, make_trace_key
from mjx_catpol.train.greedy import GreedyEvaluator
from mjx_catpol.train.loop import LoopState, TrainingLoop, WorkCounts, get_spaces
from mjx_catpol.train.metrics import MetricAccumulator
from mjx_catpol.train.progress import ProgressReporter

__all__ = ["TrainingResult", "fit"]

_MAX_CONSECUTIVE_FAILURES = 20  # Non-finite updates, or ticks, after which a run stops.


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """The status of a run when `fit` returns.

    Attributes:
      folder: The run directory.
      step: Control steps, summed over all environments and calls.
      updates: Learner updates over all calls.
      seconds: Wall-clock time over all calls, including compilation.
      score: The mean return of the final evaluation's episodes, without those that had a fault.
    """

    folder: Path
    step: int
    updates: int
    seconds: float
    score: float


def fit(config: Config, *, start_time: float | None = None) -> TrainingResult:
    """Trains until `config.steps` or `config.minutes`, resuming the run if it exists.

    Args:
      config: The settings. A resumed run keeps its saved value of each one that is not explicit.
      start_time: The `time.monotonic` value from which `config.minutes` counts. Defaults to now.

    Returns:
      The run directory, the totals and the final score.

    Raises:
      UserError: If the settings or the run directory are invalid.
      RunError: If the run cannot continue, or every episode of its final evaluation has a fault.
        Earlier checkpoints are intact.
      KeyboardInterrupt: On SIGINT, after saving a checkpoint.
      SystemExit: On SIGTERM, after saving a checkpoint.
    """
    start_time = time.monotonic() if start_time is None else start_time
    cache.enable_compilation_cache()
    try:
        with contextlib.ExitStack() as exit_stack:
            return _TrainingDriver(config, start_time, exit_stack).run_training()
    except jax.errors.JaxRuntimeError as error:  # For example a lost host, or out of memory.
        cause = str(error).partition("\n")[0]
        raise RunError(f"a device or host failed; checkpoints are intact. {cause}") from error


class _TrainingDriver:
    """One call of `fit` on one host. A new run writes no file until it has passed every check."""

    def __init__(self, config: Config, start_time: float, exit_stack: contextlib.ExitStack) -> None:
        self._exit_stack, self._start_time = exit_stack, start_time
        # The first collective has a short timeout, so it must precede any slow step.
        cluster.synchronize_hosts()
        self._directory = config.run_directory
        self._checkpoints = CheckpointStore(self._directory)
        run_directory.check_logdir(self._directory)
        is_resumed = run_directory.is_run_directory(self._directory)
        if is_resumed:
            explicit_env = config.explicit_settings.get("env")
            saved_settings = run_directory.read_settings(self._directory, explicit_env)
            config = config.merge_with_saved(saved_settings)
        self._config = config
        config.validate_combinations()
        logs.check_wandb_installed(config)
        self._task_fingerprint = task_identity.compute_task_fingerprint(config.env)
        if is_resumed:
            task_identity.check_task_unchanged(self._directory, config.env, self._task_fingerprint)
            cluster.run_on_leader(self._open_existing_run)
        self._deadline = start_time + 60 * (config.minutes or math.inf)
        self._progress = ProgressReporter(config.steps, self._deadline, enabled=cluster.is_leader())
        exit_stack.callback(self._progress.close)

        self._compile_programs(is_resumed)
        if not is_resumed:
            cluster.run_on_leader(self._lock_new_directory)
        self._state, self._counters = self._restore_or_initialize_state()
        self._previous_seconds = self._counters.seconds
        self._logger = cluster.run_on_leader(self._open_logger)

    def run_training(self) -> TrainingResult:
        """Runs chunks until the step or time budget is exhausted, or a signal arrives."""
        config, counters = self._config, self._counters
        limits, last_save_time = chunk_sizing.INITIAL_LIMITS, time.monotonic()
        is_profile_pending = config.profile
        is_finished = counters.step >= config.steps and self._has_final_evaluation()
        if is_finished:
            self._progress.print_message(
                f"The run has completed {config.steps:,} steps; increase --steps to continue."
            )
        with signals.defer_signals() as received_signals:
            while not is_finished:
                should_profile = is_profile_pending and counters.updates > config.pretrain_updates
                is_profile_pending = is_profile_pending and not should_profile
                chunk_start_time = time.monotonic()
                completed = self._run_chunk(limits, should_profile)
                now = time.monotonic()
                # Clocks and signals differ between hosts, but all hosts must branch identically.
                chunk_seconds, signal_number, is_past_deadline, is_save_due = (
                    cluster.reduce_max_across_hosts(
                        now - chunk_start_time,
                        max(received_signals, default=0),
                        now >= self._deadline,
                        now >= last_save_time + 60 * config.checkpoint_minutes,
                    )
                )
                limits = chunk_sizing.adapt_limits(limits, completed, chunk_seconds)
                is_finished = bool(is_past_deadline) or self._has_completed_step(config.steps)
                is_exiting = is_finished or bool(signal_number)
                is_healthy = self._check_health(is_exiting)
                is_log_due = is_finished or self._has_completed_step(self._get_next_log_step())
                metrics = self._log_metrics(is_final=is_finished) if is_log_due else {}
                self._progress.report_chunk(counters, metrics)
                if is_exiting or (is_save_due and is_healthy):
                    self._save_checkpoint()
                    last_save_time = time.monotonic()
                if signal_number and not is_finished:
                    self._progress.print_message(
                        f"Saved at step {counters.step:,}; repeat the command to resume."
                    )
                    signals.raise_for_signal(int(signal_number))
        if is_profile_pending:
            print_warning("the run ended before its steady state, so --profile wrote no trace")
        return self._report_result()

    def _compile_programs(self, is_resumed: bool) -> None:
        """Builds and compiles the loop and the evaluator, and checks their memory requirement."""
        config, backend = self._config, detect_backend()
        mesh = make_mesh(config, backend)
        self._progress.print_message(_describe_run(config, mesh))
        memory.check_settings_memory(config, mesh, backend)
        env = load_env(config, backend)
        estimate = memory.estimate_memory(config, get_spaces(env), env.record_size, mesh.size)
        memory.check_estimated_memory(estimate, mesh, backend)
        trace_key = make_trace_key(config, mesh, backend)
        self._loop = TrainingLoop(config, env, mesh, backend, trace_key)
        self._evaluator = GreedyEvaluator(env, self._loop.agent, trace_key)
        self._abstract_state, abstract_limits = self._loop.get_abstract_inputs()
        with ThreadPoolExecutor() as pool:  # One XLA compilation does not use all cores.
            lowered_chunk = self._loop.run_chunk.lower(self._abstract_state, abstract_limits)
            chunk_future = pool.submit(lowered_chunk.compile)
            if not is_resumed:
                pool.submit(self._loop.init_state.lower(np.uint32(0)).compile)
            abstract_weights = self._abstract_state.learner.averaged_weights
            self._evaluator.compile_program(abstract_weights, config.eval_episodes)
        self._compiled_chunk = chunk_future.result()
        memory.check_compiled_memory(self._compiled_chunk, estimate, mesh, backend)

    def _lock_directory(self) -> None:
        self._exit_stack.callback(run_directory.acquire_lock(self._directory).release)

    def _open_existing_run(self) -> None:
        """Locks the run, and rejects a corrupt log or lost checkpoints before compilation."""
        self._lock_directory()
        metrics_file.read_records(self._directory)
        self._checkpoints.quarantine_corrupt()
        if self._checkpoints.find_latest() is None:
            run_directory.check_checkpoints_not_lost(self._directory)

    def _lock_new_directory(self) -> None:
        self._lock_directory()
        if run_directory.is_run_directory(self._directory):  # Created during compilation.
            raise UserError(f"another process has just started a run in {self._directory}")

    def _restore_or_initialize_state(self) -> tuple[LoopState, RunCounters]:
        checkpoint = self._checkpoints.find_latest()  # Verified by `quarantine_corrupt`.
        self._has_checkpoint = checkpoint is not None
        if checkpoint is None:
            return self._loop.init_state(np.uint32(self._config.seed)), RunCounters()
        state = checkpoints.restore_state(checkpoint, self._abstract_state.replace(frames=None))
        cluster.run_on_leader(lambda: run_directory.warn_if_mujoco_changed(self._directory))
        self._progress.print_message(f"Resuming from step {checkpoint.counters.step:,}.")
        return self._loop.restore_cache(state), checkpoint.counters

    def _open_logger(self) -> logs.MetricLogger:
        self._write_config()
        return self._exit_stack.enter_context(logs.MetricLogger(self._config, self._counters))

    def _write_config(self) -> None:
        run_directory.write_config(
            self._config,
            self._loop.agent.spaces,
            self._task_fingerprint,
            has_checkpoint=self._has_checkpoint,
        )

    def _has_final_evaluation(self) -> bool:
        """Returns whether the log ends with a score of the current weights."""

        def is_score_logged() -> bool:  # The log may have been truncated since the checkpoint.
            return any(
                record["step"] == self._counters.step
                and not math.isnan(metrics_file.get_evaluation_score(record))
                for record in metrics_file.read_records(self._directory)[-1:]
            )

        (is_logged,) = cluster.reduce_max_across_hosts(bool(cluster.run_on_leader(is_score_logged)))
        return self._counters.evaluated and bool(is_logged)

    def _run_chunk(self, limits: WorkCounts, should_profile: bool) -> WorkCounts:
        """Runs one chunk, at most to the next log step, and returns the work it completed."""
        counters = self._counters
        target_step = min(self._get_next_log_step(), self._config.steps)
        limits = limits.replace(steps=max(target_step - counters.step, 0))
        with contextlib.ExitStack() as profiler_stack:
            if should_profile:
                profiler_stack.enter_context(jax.profiler.trace(self._directory / "profile"))
            self._state, completed = self._compiled_chunk(
                self._state, jax.tree.map(np.int32, limits)
            )
            completed = jax.tree.map(int, _copy_to_host(completed))
        counters.step += completed.steps
        counters.updates += completed.updates
        counters.evaluated = False
        self._update_elapsed_time()
        return completed

    def _has_completed_step(self, step: int) -> bool:
        """Returns whether the run has reached `step` and has no pending update."""
        if self._counters.step < step:
            return False
        return not self._loop.is_update_due(_copy_to_host(self._state.schedule))

    def _get_next_log_step(self) -> int:
        intervals = (self._config.log_every, self._config.eval_every)
        return min(map(self._get_next_scheduled_step, intervals))

    def _get_next_scheduled_step(self, interval: int) -> int:
        """Returns the first multiple of `interval` after the last logged step."""
        return (self._counters.logged_step // interval + 1) * interval

    def _check_health(self, is_exiting: bool) -> bool:
        """Returns whether the last tick and update were finite. Raises if failures persist."""
        skipped_updates = max(map(int, _copy_to_host(self._state.learner.consecutive_skip_counts)))
        faulty_ticks = int(_copy_to_host(self._state.schedule.consecutive_fault_count))
        all_updates_skipped = 0 < self._counters.updates == skipped_updates
        if skipped_updates >= _MAX_CONSECUTIVE_FAILURES or (is_exiting and all_updates_skipped):
            raise self._make_divergence_error(
                f"the last {skipped_updates:,} updates had non-finite gradients"
            )
        if faulty_ticks >= _MAX_CONSECUTIVE_FAILURES:
            causes = faults.describe_faults([_copy_to_host(self._state.metrics).compute_summary()])
            raise self._make_divergence_error(
                f"most environments had a fault in each of {faulty_ticks:,} ticks ({causes})"
            )
        return skipped_updates == faulty_ticks == 0

    def _make_divergence_error(self, cause: str) -> RunError:
        latest = self._checkpoints.find_latest()
        recovery = f"The last checkpoint is {latest.path}." if latest else "It has no checkpoint."
        return RunError(f"the run diverged at step {self._counters.step:,}: {cause}. {recovery}")

    def _log_metrics(self, is_final: bool) -> dict[str, float]:
        """Logs and resets the accumulated metrics, with an evaluation if one is due."""
        config, counters, logger = self._config, self._counters, self._logger
        metrics = _copy_to_host(self._state.metrics).compute_summary()
        empty_accumulator = jax.device_put(
            MetricAccumulator.make_empty(self._loop.agent.metric_names),
            self._abstract_state.key.sharding,
        )
        self._state = self._state.replace(metrics=empty_accumulator)
        if is_final or counters.step >= self._get_next_scheduled_step(config.eval_every):
            metrics |= self._evaluate_policy()
            counters.evaluated = is_final or counters.step >= config.steps
        self._update_elapsed_time()
        seconds = round(counters.seconds, 2)
        metrics = {"step": counters.step, "updates": counters.updates, "seconds": seconds} | metrics
        counters.logged_step = counters.step
        cluster.run_on_leader(lambda: logger.write_metrics(metrics) if logger else None)
        return metrics

    def _evaluate_policy(self) -> dict[str, float]:
        weights = _copy_to_host(self._state.learner.averaged_weights)
        rollouts = self._evaluator(weights, self._config.eval_episodes, self._config.seed)
        scores = rollouts.get_complete_scores()
        return {
            "eval/score": float(scores.mean()) if len(scores) else math.nan,
            "eval/score_std": float(scores.std()) if len(scores) else math.nan,
            **faults.make_evaluation_metrics(rollouts.count_faults()),
        }

    def _save_checkpoint(self) -> None:
        learner = self._state.learner
        weights = _copy_to_host((learner.weights, learner.averaged_weights))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)):
            raise self._make_divergence_error("its weights are non-finite")
        self._update_elapsed_time()
        self._checkpoints.save_state(self._state.replace(frames=None), self._counters)
        if not self._has_checkpoint:
            self._has_checkpoint = True
            cluster.run_on_leader(self._write_config)

    def _update_elapsed_time(self) -> None:
        self._counters.seconds = self._previous_seconds + time.monotonic() - self._start_time

    def _report_result(self) -> TrainingResult:
        counters = self._counters
        records = metrics_file.read_records(self._directory)
        final_record = records[-1] if records else {}
        score = metrics_file.get_evaluation_score(final_record)
        if cluster.is_leader() and (causes := faults.describe_faults(records)):
            print_warning(f"in the whole run, {causes}")
        fault_count = final_record.get("faults/eval")
        if fault_count and math.isnan(score):
            causes = faults.describe_faults([final_record])
            raise RunError(
                f"the run is saved in {self._directory} at step {counters.step:,}, but has no "
                f"score, because no evaluation episode was complete ({causes})"
            )
        exclusion = f", without {fault_count:,} of its episodes" if fault_count else ""
        self._progress.print_message(
            f"Score {score:.1f} at step {counters.step:,}{exclusion}. "
            f"The run is in {self._directory}"
        )
        return TrainingResult(
            folder=self._directory,
            step=counters.step,
            updates=counters.updates,
            seconds=counters.seconds,
            score=score,
        )


def _copy_to_host[T](replicated_tree: T) -> T:
    """Returns a pytree of fully replicated arrays as NumPy arrays, read from a local device."""
    return jax.device_get(jax.tree.map(lambda array: array.addressable_data(0), replicated_tree))


def _describe_run(config: Config, mesh: Mesh) -> str:
    device_kind, available_count = mesh.devices.flat[0].device_kind, jax.device_count()
    devices = (
        f"{mesh.size}" if mesh.size == available_count else f"{mesh.size} of {available_count}"
    )
    description = (
        f"Preset {config.preset} on {devices} x {device_kind}: {config.env} from {config.obs}, "
        f"{config.policy} actor, {config.batch_envs:,} environments, in {config.run_directory}"
    )
    if padding := -config.batch_size % mesh.size:
        description += (
            f"\n--batch_size is rounded up to {config.batch_size + padding}, "
            "a multiple of the device count."
        )
    return description
