from .agent.policy import CategoricalPolicy as CategoricalPolicy
from .config.settings import Config as Config
from .envs.env import load as load
from .envs.names import TASKS as TASKS
from .errors import UserError as UserError
from .eval.score import evaluate as evaluate
from .train.run import fit as fit
from .train.trained_policy import load_policy as load_policy
