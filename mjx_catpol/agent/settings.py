"""The agent's settings. Defaults are the paper's: Dreamer v1 with a categorical actor."""

import dataclasses
from typing import Any, Literal


def declare_setting(default: Any, description: str, **constraints: Any) -> Any:
    """Returns a dataclass field from which a setting's flag, help and validation are generated.

    Args:
      default: The default value.
      description: The help text.
      **constraints: `minimum`, `maximum` and `exclusive_minimum` bound a number; `minimum`
        defaults to 1 for an integer and 0 for a float. `mutable_on_resume=True` allows a resumed
        run to change the setting.
    """
    return dataclasses.field(default=default, metadata={"help": description, **constraints})


@dataclasses.dataclass(frozen=True)
class PolicySettings:
    """The actor."""

    policy: Literal["ste", "gumbel", "gaussian"] = declare_setting(
        "ste", "Categorical with straight-through or Gumbel-Softmax modes, or the Gaussian baseline"
    )
    mode_variables: int = declare_setting(8, "N, the number of categorical variables in a mode")
    mode_classes: int = declare_setting(8, "M, the number of classes of each variable", minimum=2)
    temperature: float = declare_setting(
        2.0, "Temperature of the Gumbel-Softmax", exclusive_minimum=0
    )
    actor_units: int = declare_setting(300, "Units in each hidden layer of the actor")
    action_head: Literal["tanh", "clip"] = declare_setting(
        "tanh", "Dreamer v1's wide, tanh-squashed Gaussian, or a narrow, clipped one"
    )
    explore_noise: float = declare_setting(
        0.3, "Standard deviation of the noise added to collected actions"
    )
    greedy_stride: int | None = declare_setting(
        None, "Every nth environment collects greedily, without any noise"
    )


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """The world model."""

    vision: Literal["conv", "patch"] = declare_setting(
        "conv",
        "Dreamer's convolutions (64x64 frames), or a much faster patch encoder and blob decoder",
    )
    channels: int = declare_setting(
        32, "Channels of the first convolution, or of a patch embedding"
    )
    blobs: int = declare_setting(12, "Number of Gaussian blobs in the decoder of --vision patch")
    deter_size: int = declare_setting(200, "Units of the GRU")
    stoch_size: int = declare_setting(30, "Dimensions of the Gaussian latent")
    hidden_units: int = declare_setting(200, "Units in each hidden layer of the RSSM")
    head_units: int = declare_setting(400, "Units in each hidden layer of the other networks")
    layer: Literal["elu", "rms_silu"] = declare_setting(
        "elu", "Hidden layers of all dense networks: ELU, or RMS normalization and SiLU"
    )
    scaling: Literal["fixed", "running"] = declare_setting(
        "fixed",
        "Center pixels on gray, or center them on their running mean and standardize states",
    )
    pixel_scale: float = declare_setting(
        1.0, "Scale factor of pixels, after their conversion to [0, 1]", exclusive_minimum=0
    )
    reward_weight: float = declare_setting(1.0, "Weight of the reward loss")
    prior_weight: float = declare_setting(1.0, "Weight of the KL term that trains the prior")
    posterior_weight: float = declare_setting(
        1.0, "Weight of the KL term that regularizes the posterior"
    )
    free_nats: float = declare_setting(3.0, "Mean KL, in nats, below which the KL loss is zero")
    contrast_weight: float = declare_setting(
        0.0, "Weight of the contrastive loss, which picks the next observation out of the batch"
    )
    value_weight: float = declare_setting(
        0.0, "Weight of the loss with which the latent state predicts the returns in replay"
    )
    sequence_start: Literal["zero", "stored"] = declare_setting(
        "zero", "Start each training sequence from a zero latent state, or from one kept in replay"
    )


@dataclasses.dataclass(frozen=True)
class LearningSettings:
    """Imagination and optimizers."""

    horizon: int = declare_setting(15, "Imagined actions in a rollout", minimum=2)
    imagine_stride: int = declare_setting(
        1, "Start imagined rollouts at every nth time step of a sequence"
    )
    discount: float = declare_setting(0.99, "Discount factor per action", maximum=1)
    return_lambda: float = declare_setting(0.95, "Lambda of the returns", maximum=1)
    critic_layers: int = declare_setting(3, "Hidden layers of the critic")
    value_scale: float = declare_setting(
        1.0, "Scale factor of the critic's output", exclusive_minimum=0
    )
    entropy_bonus: float = declare_setting(0.0, "Reward per nat of mode and action entropy")
    gradient_decay: float = declare_setting(
        1.0, "Factor on the actor's gradient at each imagined step of backpropagation", maximum=1
    )
    action_grad_clip: float | None = declare_setting(
        None,
        "Maximum norm of an imagined action's gradient, relative to the batch's root mean square",
        exclusive_minimum=0,
    )
    actor_delay: int = declare_setting(0, "Updates before the actor starts to learn", minimum=0)
    model_optimizer: Literal["adam", "muon"] = declare_setting(
        "adam", "Optimizer of the world model"
    )
    behavior_optimizer: Literal["adam", "muon"] = declare_setting(
        "adam", "Optimizer of the actor and the critic"
    )
    muon_block: int | None = declare_setting(
        None, "Size of the square blocks that Muon orthogonalizes; the default is whole matrices"
    )
    model_lr: float = declare_setting(6e-4, "Learning rate of the world model", exclusive_minimum=0)
    actor_lr: float = declare_setting(8e-5, "Learning rate of the actor", exclusive_minimum=0)
    critic_lr: float = declare_setting(8e-5, "Learning rate of the critic", exclusive_minimum=0)
    lr_decay_updates: int | None = declare_setting(
        None, "Every learning rate is divided by 1 + updates / this value"
    )
    settle_updates: int | None = declare_setting(
        None,
        "Updates after which the world model's learning rate drops, the actor's gradient decays "
        "over imagined steps, and one environment in eight acts greedily",
    )
    grad_clip: float = declare_setting(
        100.0, "Maximum global norm of each gradient", exclusive_minimum=0
    )
    average_updates: int = declare_setting(
        1, "Time constant, in updates, of the moving average of weights that is evaluated"
    )
    precision: Literal["auto", "float32", "bfloat16"] = declare_setting(
        "auto",
        "Dtype of the networks' matrix multiplications; auto is float32 on a CPU, else bfloat16",
        mutable_on_resume=True,
    )


@dataclasses.dataclass(frozen=True)
class AgentSettings(LearningSettings, ModelSettings, PolicySettings):
    """All settings of the agent."""


@dataclasses.dataclass(frozen=True)
class Spaces:
    """The observation and action spaces of a task.

    Attributes:
      obs: The unbatched shape of each observation, by name.
      action_size: The number of action dimensions, each in [-1, 1].
    """

    obs: dict[str, tuple[int, ...]]
    action_size: int
