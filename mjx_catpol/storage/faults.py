"""The metric keys that count faults, and their descriptions in messages."""

import collections
from collections.abc import Iterable, Mapping

# In order of precedence: a non-finite action also makes the state and the reward non-finite.
EVALUATION_FAULT_CAUSES = ("action", "physics", "reward")
_PHYSICS_FAULT = "a non-finite physics state (divergence, too many contacts or no convergence)"
_DESCRIPTIONS = {
    "faults/physics": f"training episodes cut short by {_PHYSICS_FAULT}",
    "faults/reward": "training episodes cut short by a non-finite reward",
    "faults/gradient": "updates skipped for a non-finite gradient",
    "faults/eval_action": "evaluation episodes cut short by a non-finite action",
    "faults/eval_physics": f"evaluation episodes cut short by {_PHYSICS_FAULT}",
    "faults/eval_reward": "evaluation episodes cut short by a non-finite reward",
}


def make_evaluation_metrics(counts_by_cause: Mapping[str, int]) -> dict[str, int]:
    """Returns the fault metrics of an evaluation, from its counts by `EVALUATION_FAULT_CAUSES`."""
    return {"faults/eval": sum(counts_by_cause.values())} | {
        f"faults/eval_{cause}": count for cause, count in counts_by_cause.items()
    }


def count_faults(records: Iterable[Mapping[str, float]]) -> collections.Counter[str]:
    """Returns the nonzero total of each cause over `records`, by metric key."""
    totals = collections.Counter[str]()
    for record in records:
        totals.update({key: int(record[key]) for key in _DESCRIPTIONS if record.get(key)})
    return totals


def describe_faults(records: Iterable[Mapping[str, float]]) -> str:
    """Returns the total of each cause over `records` as text, which is empty without faults."""
    totals = count_faults(records)
    return "; ".join(f"{_DESCRIPTIONS[key]}: {count:,}" for key, count in totals.items())
