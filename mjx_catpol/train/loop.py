"""The fused loop: collect, store, sample, learn and imagine, in one jitted and donated program.

Control returns to the host only between chunks, and results do not depend on chunk boundaries.
The methods are written for one device's shard of the environments, and run under `shard_map`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mjx_catpol.agent.factory import make_agent
from mjx_catpol.agent.protocol import Batch, LearnerState, Observations
from mjx_catpol.agent.settings import Spaces
from mjx_catpol.backend import Backend
from mjx_catpol.backend.cluster import DEVICE_AXIS
from mjx_catpol.backend.traces import cache_trace
from mjx_catpol.config.settings import Config
from mjx_catpol.envs import episodes
from mjx_catpol.envs.episodes import EpisodeState
from mjx_catpol.envs.protocol import Environment
from mjx_catpol.train import frame_cache, memory
from mjx_catpol.train.metrics import MetricAccumulator
from mjx_catpol.train.replay import ReplayState, Transition

_REFERENCE_ACTION_REPEAT = 2  # Dreamer's. Rewards are rescaled to their range at this repeat.


class CollectorState(struct.PyTreeNode):
    """The state of data collection. Every leaf is [B, ...] for B environments.

    Attributes:
      episodes: The state of the environments.
      last_transition: The latest transition, from which the next action is selected.
      policy_state: The agent's recurrent state, an opaque pytree.
    """

    episodes: EpisodeState
    last_transition: Transition
    policy_state: Any


class ScheduleState(struct.PyTreeNode):
    """Scalar int32 counters. The host keeps the run's totals, which could overflow int32.

    Attributes:
      prefill_ticks_left: The remaining ticks of random actions.
      pending_step_count: Collected steps, less `train_every` for each update.
      consecutive_fault_count: Consecutive ticks in which most environments diverged.
    """

    prefill_ticks_left: Array
    pending_step_count: Array
    consecutive_fault_count: Array


class LoopState(struct.PyTreeNode):
    """The complete state of a run. Checkpoints store each leaf but `frames` by its key path."""

    learner: LearnerState
    collector: CollectorState
    replay: ReplayState
    metrics: MetricAccumulator
    schedule: ScheduleState
    key: Array  # uint32 [2]
    frames: Array | None  # The frame cache, if it fits in memory.


class WorkCounts(struct.PyTreeNode):
    """A chunk's limits, or the work it completed: integers on the host, int32 [] on a device.

    Attributes:
      steps: Control steps, summed over all environments.
      ticks: Ticks, each of which applies one action in every environment.
      updates: Gradient updates.
    """

    steps: Any
    ticks: Any
    updates: Any


class _ChunkCarry(NamedTuple):
    state: LoopState
    completed: WorkCounts


class TrainingLoop:
    """The compiled programs of a run.

    Attributes:
      config: The run's settings.
      env: The environment.
      agent: The agent, whose `update` is sharded over the mesh.
      init_state: A jitted function from a uint32 seed to the initial `LoopState`.
      restore_cache: A jitted function that donates a state without `frames`, and adds them.
      run_chunk: A jitted function from `(state, limits)` to `(state, completed)`, which donates
        `state`. It returns once it has collected and trained on `limits.steps` steps, or when it
        would exceed `limits.ticks` or `limits.updates`. The limits are traced, so it compiles once.
    """

    def __init__(
        self,
        config: Config,
        env: Environment,
        mesh: Mesh,
        backend: Backend,
        trace_key: str | None = None,
    ) -> None:
        self.config, self.env = config, env
        self.agent = make_agent(config, get_spaces(env), backend, DEVICE_AXIS)
        self._local_batch_size = math.ceil(config.batch_size / mesh.size)
        self._abstract_frame = self._get_abstract_frame(mesh, backend)
        if trace_key is not None:  # Free memory decides on the frame cache, and no setting does.
            trace_key += repr(self._abstract_frame)
        specs = _make_partition_specs()
        self._shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        run_sharded_chunk = jax.shard_map(
            self._run_chunk,
            mesh=mesh,
            in_specs=(specs, PartitionSpec()),
            out_specs=(specs, PartitionSpec()),
            check_vma=False,
        )
        self.init_state = jax.jit(
            cache_trace(self._init_state, trace_key), out_shardings=self._shardings
        )
        self.restore_cache = jax.jit(
            jax.shard_map(
                self._restore_cache,
                mesh=mesh,
                in_specs=(specs,),
                out_specs=specs,
                check_vma=False,
            ),
            donate_argnums=0,
            out_shardings=self._shardings,
        )
        self.run_chunk = jax.jit(
            cache_trace(run_sharded_chunk, trace_key),
            donate_argnums=0,
            out_shardings=(self._shardings, NamedSharding(mesh, PartitionSpec())),
            compiler_options=dict(backend.compiler_options),
        )

    def _run_tick(self, state: LoopState) -> tuple[LoopState, Array]:
        """Renders, acts, steps and stores. Also returns the control steps of all devices."""
        key, action_key = _split_device_key(state.key)
        schedule, collector = state.schedule, state.collector
        is_prefill = schedule.prefill_ticks_left > 0
        policy_state, action = jax.lax.cond(
            is_prefill,
            lambda: self._sample_random_actions(collector, action_key),
            lambda: self._sample_policy_actions(state, action_key),
        )
        with jax.named_scope("physics"):
            episode_state, row = episodes.tick(self.env, collector.episodes, action)
        transition = Transition(
            record=row.record, action=row.action, reward=row.reward, first=row.first
        )
        with jax.named_scope("replay"):
            replay = state.replay.add_transition(self._make_row(transition, policy_state))
        frames = state.frames
        if frames is not None:
            new_frames = self._render_frames(row.record)
            frames = frame_cache.write_frames(frames, new_frames, state.replay.head)
        step_count, fault_count = jax.lax.psum((row.steps.sum(), row.fault.sum()), DEVICE_AXIS)
        return state.replace(
            collector=CollectorState(
                episodes=episode_state, last_transition=transition, policy_state=policy_state
            ),
            replay=replay,
            metrics=state.metrics.add_tick(row, fault_count, DEVICE_AXIS),
            schedule=self._advance_schedule(schedule, is_prefill, step_count, fault_count),
            key=key,
            frames=frames,
        ), step_count

    def _run_update(self, state: LoopState) -> LoopState:
        """Samples sequences, and updates the agent."""
        key, update_key = _split_device_key(state.key)
        sample_key, noise_key = jax.random.split(update_key)
        config, batch_size = self.config, self._local_batch_size
        with jax.named_scope("replay"):
            index = state.replay.sample_indices(
                sample_key, batch_size, config.batch_length, config.replay_recency
            )
            rows = state.replay.get_rows(index)
        reward = rows.reward * (_REFERENCE_ACTION_REPEAT / config.action_repeat)
        obs = self._get_observations(state, index)
        batch = Batch(
            obs=obs,
            action=rows.action,
            reward=reward,
            first=rows.first,
            policy_state=jax.tree.map(lambda x: x[:, 0], rows.policy_state),
        )
        sequence_keys = jax.random.split(noise_key, batch_size)
        learner, metrics, policy_states = self.agent.update(state.learner, batch, sequence_keys)
        replay = state.replay
        if batch.policy_state is not None:
            # A stored state ages as the weights change, so each use refreshes the following rows.
            policy_states = jax.tree.map(lambda x: _zero_non_finite(x[:, :-1]), policy_states)
            replay = replay.set_policy_states((index[0], index[1][:, 1:]), policy_states)
        is_skipped = jnp.stack(learner.consecutive_skip_counts).any()
        return state.replace(
            learner=learner,
            replay=replay,
            metrics=state.metrics.add_update(metrics, is_skipped),
            schedule=state.schedule.replace(
                pending_step_count=state.schedule.pending_step_count - config.train_every
            ),
            key=key,
        )

    def _run_chunk(self, state: LoopState, limits: WorkCounts) -> tuple[LoopState, WorkCounts]:
        """Alternates between collecting until an update is due, and updating until none is."""

        def should_tick(carry: _ChunkCarry) -> Array:
            state, completed = carry
            is_within_limits = (completed.steps < limits.steps) & (completed.ticks < limits.ticks)
            return is_within_limits & ~self.is_update_due(state.schedule)

        def should_update(carry: _ChunkCarry) -> Array:
            state, completed = carry
            return (completed.updates < limits.updates) & self.is_update_due(state.schedule)

        def run_tick(carry: _ChunkCarry) -> _ChunkCarry:
            state, step_count = self._run_tick(carry.state)
            steps, ticks = carry.completed.steps + step_count, carry.completed.ticks + 1
            return _ChunkCarry(state, carry.completed.replace(steps=steps, ticks=ticks))

        def run_update(carry: _ChunkCarry) -> _ChunkCarry:
            state = self._run_update(carry.state)
            return _ChunkCarry(state, carry.completed.replace(updates=carry.completed.updates + 1))

        def run_cycle(carry: _ChunkCarry) -> _ChunkCarry:
            carry = jax.lax.while_loop(should_tick, run_tick, carry)
            return jax.lax.while_loop(should_update, run_update, carry)

        state, completed = jax.lax.while_loop(
            lambda carry: should_tick(carry) | should_update(carry),
            run_cycle,
            _ChunkCarry(state, completed=WorkCounts(*jnp.zeros(3, jnp.int32))),
        )
        return state, completed

    def is_update_due(self, schedule: ScheduleState) -> Array:
        """Returns [] bool: whether the next operation is an update rather than a tick."""
        is_prefilled = schedule.prefill_ticks_left == 0
        return is_prefilled & (schedule.pending_step_count >= self.config.train_every)

    def get_abstract_inputs(self) -> tuple[LoopState, WorkCounts]:
        """Returns the shapes and shardings of `run_chunk`'s arguments, without allocating them."""
        abstract_state = self.init_state.eval_shape(np.uint32(0))
        abstract_state = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            abstract_state,
            jax.tree.broadcast(self._shardings, abstract_state),
        )
        count = jax.ShapeDtypeStruct((), jnp.int32)
        return abstract_state, WorkCounts(steps=count, ticks=count, updates=count)

    def _advance_schedule(
        self, schedule: ScheduleState, is_prefill: Array, step_count: Array, fault_count: Array
    ) -> ScheduleState:
        """Accounts for one tick. Steps of the prefill do not count toward updates."""
        return ScheduleState(
            prefill_ticks_left=schedule.prefill_ticks_left - is_prefill,
            pending_step_count=schedule.pending_step_count + jnp.where(is_prefill, 0, step_count),
            consecutive_fault_count=(schedule.consecutive_fault_count + 1)
            * (2 * fault_count > self.config.batch_envs),
        )

    def _sample_policy_actions(self, state: LoopState, key: Array) -> tuple[Any, Array]:
        """Returns the next policy state, and the agent's actions [B, A] with exploration noise."""
        policy_key, noise_key = jax.random.split(key)
        learner, collector = state.learner, state.collector
        transition = collector.last_transition
        obs = self._get_observations(state, state.replay.get_latest_index())
        greedy = self.agent.select_greedy_envs(learner, len(transition.first))
        with jax.named_scope("acting"):
            policy_state, decision = self.agent.act(
                learner.weights,
                collector.policy_state,
                obs,
                previous_action=transition.action,
                first=transition.first,
                key=policy_key,
                greedy=greedy,
            )
            noise = self.config.explore_noise * jax.random.normal(noise_key, decision.action.shape)
            noise = jnp.where(greedy[:, None], 0, noise)
            # Replay must stay finite. The update's metrics report a diverged actor.
            return policy_state, jnp.nan_to_num(jnp.clip(decision.action + noise, -1, 1))

    def _sample_random_actions(self, collector: CollectorState, key: Array) -> tuple[Any, Array]:
        """Samples uniformly, or repeats the previous action with probability `prefill_hold`."""
        repeat_key, action_key = jax.random.split(key)
        transition = collector.last_transition
        shape = transition.action.shape
        should_repeat = jax.random.bernoulli(repeat_key, self.config.prefill_hold, (shape[0], 1))
        uniform_action = jax.random.uniform(action_key, shape, minval=-1, maxval=1)
        should_repeat &= ~transition.first[:, None]
        return collector.policy_state, jnp.where(should_repeat, transition.action, uniform_action)

    def _make_row(self, transition: Transition, policy_state: Any) -> Transition:
        """Returns what replay stores of `transition`, whose action `policy_state` selected."""
        if self.config.sequence_start == "zero":
            return transition
        return transition.replace(policy_state=jax.tree.map(_zero_non_finite, policy_state))

    def _get_observations(self, state: LoopState, index: tuple[Array, Array]) -> Observations:
        """Returns the observations of the rows of replay at `index`."""
        records = state.replay.get_rows(index).record
        if state.frames is None or self._abstract_frame is None:
            return self._render_observations(records)
        frames = state.frames[index].reshape(*records.shape[:-1], *self._abstract_frame.shape)
        # With a state observation, the frames that this renders are unused and not computed.
        obs = self._render_observations(records) if "state" in self.agent.spaces.obs else {}
        return obs | {"pixels": frames}

    def _render_frames(self, records: Array) -> Array:
        return self.agent.compress_observations(self._render_observations(records))["pixels"]

    def _get_abstract_frame(self, mesh: Mesh, backend: Backend) -> jax.ShapeDtypeStruct | None:
        """Returns the shape and dtype of a cached frame, or None if there is no cache."""
        if "pixels" not in self.agent.spaces.obs:
            return None
        frame = jax.ShapeDtypeStruct(self.agent.spaces.obs["pixels"], jnp.uint8)
        frame = jax.eval_shape(self.agent.compress_observations, {"pixels": frame})["pixels"]
        return frame if memory.can_cache_frames(self.config, frame, mesh, backend) else None

    def _restore_cache(self, state: LoopState) -> LoopState:
        if self._abstract_frame is None:
            return state
        cache = frame_cache.make_empty_cache(state.replay, self._abstract_frame)
        return state.replace(
            frames=frame_cache.fill_cache(cache, state.replay, self._render_frames)
        )

    def _render_observations(self, records: Array) -> Observations:
        """Maps records [..., record_size] to observations. The agent never receives a record."""
        with jax.named_scope("drawing"):
            obs = jax.vmap(self.env.observe)(records.reshape(-1, records.shape[-1]))
        return {name: x.reshape(*records.shape[:-1], *x.shape[1:]) for name, x in obs.items()}

    def _init_state(self, seed: Array) -> LoopState:
        config, env, env_count = self.config, self.env, self.config.batch_envs
        agent_key, env_key, loop_key = jax.random.split(jax.random.PRNGKey(seed), 3)
        transition = Transition(
            record=jnp.zeros((env_count, env.record_size)),
            action=jnp.zeros((env_count, env.action_size)),
            reward=jnp.zeros(env_count),
            first=jnp.ones(env_count, bool),
        )
        policy_state, frame = self.agent.init_policy_state(env_count), self._abstract_frame
        replay = ReplayState.make_empty(
            self._make_row(transition, policy_state), config.replay_rows
        )
        return LoopState(
            learner=self.agent.init(agent_key),
            collector=CollectorState(
                episodes=episodes.begin(env, env_key, env_count),
                last_transition=transition,
                policy_state=policy_state,
            ),
            replay=replay,
            metrics=MetricAccumulator.make_empty(self.agent.metric_names),
            schedule=ScheduleState(
                prefill_ticks_left=jnp.int32(config.prefill_ticks),
                pending_step_count=jnp.int32(config.pretrain_updates * config.train_every),
                consecutive_fault_count=jnp.int32(0),
            ),
            key=loop_key,
            frames=frame_cache.make_empty_cache(replay, frame) if frame is not None else None,
        )


def get_spaces(env: Environment) -> Spaces:
    """Returns the observation and action spaces of `env`."""
    shapes = {"pixels": tuple(env.image_shape), "state": (env.state_size,)}
    return Spaces(obs={name: shapes[name] for name in env.obs_keys}, action_size=env.action_size)


def _make_partition_specs() -> Any:
    """Returns a tree prefix of `LoopState` that shards the environments and their replay."""
    sharded: Any = PartitionSpec(DEVICE_AXIS)
    replicated: Any = PartitionSpec()
    return LoopState(
        learner=replicated,
        collector=sharded,
        replay=ReplayState(rows=sharded, head=replicated, size=replicated),
        metrics=replicated,
        schedule=replicated,
        key=replicated,
        frames=sharded,
    )


def _zero_non_finite(x: Array) -> Array:
    """Replay must stay finite, or one diverged update would poison later ones."""
    return jnp.nan_to_num(x, posinf=0, neginf=0)


def _split_device_key(key: Array) -> tuple[Array, Array]:
    """Returns the next replicated key, and a key that is unique to this device."""
    next_key, shared_key = jax.random.split(key)
    return next_key, jax.random.fold_in(shared_key, jax.lax.axis_index(DEVICE_AXIS))
