"""Presets: each overrides some of the default settings, which are the paper's."""

from collections.abc import Mapping
from typing import Any

_CPU_PRESET = {
    # With fewer environments, episodes advance further per update, so replay follows the policy.
    "batch_envs": 128,
    "action_repeat": 4,
    # Actor
    "actor_units": 128,
    "action_head": "clip",
    "explore_noise": 0.2,
    "greedy_stride": 8,
    "entropy_bonus": 3e-3,
    # World model
    "vision": "patch",
    "channels": 16,
    "blobs": 32,
    "deter_size": 128,
    "stoch_size": 32,
    "hidden_units": 128,
    "head_units": 128,
    "layer": "rms_silu",
    "scaling": "running",
    "pixel_scale": 3.0,
    "reward_weight": 800.0,
    "contrast_weight": 20.0,
    "value_weight": 20.0,
    # A high KL weight suits complex scenes; free nats prevent posterior collapse in simple ones.
    "prior_weight": 2.0,
    "posterior_weight": 1.0,
    "free_nats": 2.0,
    # Learning
    "batch_size": 32,
    "batch_length": 8,
    "sequence_start": "stored",
    "imagine_stride": 4,
    "horizon": 12,
    "discount": 0.985,
    "return_lambda": 0.95,
    "gradient_decay": 0.9,
    "action_grad_clip": 3.0,
    "critic_layers": 2,
    "value_scale": 10.0,
    "model_optimizer": "muon",
    "behavior_optimizer": "muon",
    "muon_block": 32,
    "model_lr": 8e-3,
    "actor_lr": 2e-3,
    "critic_lr": 2e-3,
    "lr_decay_updates": 3_000,
    "settle_updates": None,  # Listed so that `replace_preset` resets it in older runs' settings.
    "average_updates": 100,
    # Schedule
    "train_every": 256,
    "prefill_steps": 200_000,
    "prefill_hold": 0.7,
    "pretrain_updates": 300,
    "actor_delay": 300,
    "replay_steps": 1_000_000,
    "replay_recency": 3.0,
    "log_every": 100_000,
    "eval_every": 500_000,
}

# On a GPU an update is bound by its kernel count, which is independent of width and batch size.
_GPU_PRESET = _CPU_PRESET | {
    "batch_envs": 1024,
    "actor_units": 256,
    "channels": 32,
    "blobs": 64,
    "deter_size": 256,
    "hidden_units": 256,
    "head_units": 256,
    "batch_size": 128,
    "batch_length": 4,
    "imagine_stride": 1,
    "horizon": 7,
    "muon_block": 128,
    "model_lr": 5e-3,
    "prefill_steps": 400_000,
    "replay_steps": 2_000_000,
}

_DEBUG_PRESET = _CPU_PRESET | {
    "batch_envs": 8,
    "channels": 2,
    "blobs": 3,
    "muon_block": 16,
    "model_lr": 1e-3,
    "deter_size": 16,
    "stoch_size": 4,
    "hidden_units": 16,
    "head_units": 16,
    "actor_units": 16,
    "batch_size": 4,
    "batch_length": 6,
    "imagine_stride": 2,
    "horizon": 4,
    "train_every": 128,
    "prefill_steps": 256,
    "pretrain_updates": 2,
    "actor_delay": 2,
    "replay_steps": 4_000,
    "steps": 10_000,
    "log_every": 2_000,
    "eval_every": 10_000,
    "eval_episodes": 2,
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "gpu": _GPU_PRESET,
    "cpu": _CPU_PRESET,
    "debug": _DEBUG_PRESET,
}


def replace_preset(saved_settings: Mapping[str, Any], preset: str) -> dict[str, Any]:
    """Returns a run's saved settings under another preset.

    A run saves every value, so those that either preset determines are removed; otherwise they
    would override the new preset.

    Args:
      saved_settings: The settings of a run's `config.json`.
      preset: A key of `PRESETS`, or "auto".
    """
    saved_preset = str(saved_settings.get("preset"))
    if preset == saved_preset:
        return dict(saved_settings)
    new_presets = ("cpu", "gpu") if preset == "auto" else (preset,)
    removed_names = {name for key in (saved_preset, *new_presets) for name in PRESETS.get(key, {})}
    retained = {name: value for name, value in saved_settings.items() if name not in removed_names}
    return retained | {"preset": preset}
