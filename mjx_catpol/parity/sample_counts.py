"""The sample sizes of the full and the quick comparison."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleCounts:
    """How many samples each comparison uses.

    Attributes:
      batch_size: Transitions that are compared, and initial states that the port samples.
      trajectory_count: Episodes of dm_control from which the transitions are taken.
      trajectory_length: Control steps of each of those episodes.
      frame_count: Frames that are compared.
      reference_start_count: Initial states that dm_control samples.
      return_count: Random-policy episodes of the port, at most `batch_size`.
      reference_return_count: Random-policy episodes of dm_control.
      return_length: Control steps of each random-policy episode.
      rollout_count: Open-loop float64 episodes; 0 skips that comparison.
    """

    batch_size: int
    trajectory_count: int
    trajectory_length: int
    frame_count: int
    reference_start_count: int
    return_count: int
    reference_return_count: int
    return_length: int
    rollout_count: int


FULL_COUNTS = SampleCounts(
    batch_size=4096,
    trajectory_count=8,
    trajectory_length=1000,
    frame_count=96,
    reference_start_count=1024,
    return_count=256,
    reference_return_count=64,
    return_length=1000,
    rollout_count=8,
)
QUICK_COUNTS = SampleCounts(
    batch_size=1024,
    trajectory_count=8,
    trajectory_length=128,
    frame_count=16,
    reference_start_count=128,
    return_count=1024,  # Equal to `batch_size`, so that one compiled step serves both.
    reference_return_count=32,
    return_length=20,
    rollout_count=0,
)
