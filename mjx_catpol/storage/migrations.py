"""Reads the run directories of earlier releases. Files are migrated as they are read.

| Format | Change |
| --- | --- |
| 2 | `config.json` has `settle_updates` |
| 3 | state arrays have new names, and reward faults have a counter |
| 3 | `seal.json` records the format of its own checkpoint, and has no `log_bytes` |
| 3 | `config.json` has `has_checkpoint` and, for a task file, `task_fingerprint` |
| 4 | `config.json` has the settings of `_FORMAT_3_SETTINGS` |

Flax parameter names and optax state have never changed. `optax.flatten` stores moments as one
vector in sorted key order, so renaming a parameter would also have to permute those vectors.
"""

from typing import Any

FORMAT = 4
FORMAT_KEY = "mjx_catpol_format"
UNVERSIONED_CHECKPOINT_FORMAT = 2  # of a `seal.json` without FORMAT_KEY; format 1 is identical

# The values with which formats 1 to 3 trained. Without them, today's presets would apply.
_FORMAT_3_SETTINGS = {
    "replay_recency": 1.0,
    "greedy_stride": None,
    "contrast_weight": 0.0,
    "value_weight": 0.0,
    "sequence_start": "zero",
    "gradient_decay": 1.0,
    "action_grad_clip": None,
    "behavior_optimizer": "adam",
    "muon_block": None,
    "lr_decay_updates": None,
}
# Maps a name prefix in format 3 to the corresponding prefix in formats 1 and 2.
_FORMAT_2_PREFIXES = {
    "collector.episodes.env_state": "collector.episodes.sim",
    "collector.episodes.reset_state": "collector.episodes.spare",
    "collector.episodes.reset_state_used": "collector.episodes.spent",
    "collector.episodes.needs_reset": "collector.episodes.over",
    "collector.episodes.step_limit": "collector.episodes.cut",
    "collector.episodes.next_step_limit": "collector.episodes.next_cut",
    "collector.last_transition": "collector.latest",
    "collector.policy_state": "collector.latent",
    "metrics.update_sums": "tally.metrics",
    "metrics.applied_count": "tally.applied",
    "metrics.skipped_count": "tally.skipped",
    "metrics.score_sum": "tally.score",
    "metrics.episode_count": "tally.episodes",
    "metrics.fault_count": "tally.faults",
    "schedule.prefill_ticks_left": "schedule.prefill",
    "schedule.pending_step_count": "schedule.owed",
    "schedule.consecutive_fault_count": "schedule.faulty_in_a_row",
}


def migrate_config(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a `config.json` in the current format. A newer one is unchanged."""
    if document.get(FORMAT_KEY) == 1:  # None overrides the preset's current `settle_updates`.
        document = document | {FORMAT_KEY: 2, "settle_updates": None}
    if document.get(FORMAT_KEY) == 2:
        document = document | {FORMAT_KEY: 3}
    if document.get(FORMAT_KEY) == 3:
        document = document | _FORMAT_3_SETTINGS | {FORMAT_KEY: 4}
    return document


def migrate_counters(counters: dict[str, Any]) -> dict[str, Any]:
    """Returns the counters of a `seal.json` as the fields of `RunCounters`."""
    return {name: value for name, value in counters.items() if name != "log_bytes"}


def get_stored_name(name: str, checkpoint_format: int) -> str | None:
    """Returns the name under which a checkpoint of `checkpoint_format` holds the array `name`.

    None means that the format predates the array, which is then restored as zeros.
    """
    if checkpoint_format < 3:
        if name == "metrics.reward_fault_count":
            return None
        for prefix, stored_prefix in _FORMAT_2_PREFIXES.items():
            if name == prefix or name.startswith(f"{prefix}."):
                return stored_prefix + name.removeprefix(prefix)
    return name
