"""The result of a comparison, and the error measure that comparisons share."""

import dataclasses

import numpy as np

_NAN_ERROR = 1e9  # Finite, so that percentiles stay defined.


@dataclasses.dataclass(frozen=True)
class Metric:
    """A measured value and its limit.

    Attributes:
      name: The key in `mjx-catpol parity --json`.
      value: The measured value.
      limit: The largest value that passes, or the smallest if `higher_is_better`.
      higher_is_better: Whether `limit` is a lower bound.
    """

    name: str
    value: float
    limit: float
    higher_is_better: bool = False

    @property
    def passed(self) -> bool:
        """Whether `value` is within `limit`. NaN is not."""
        return bool(self.value >= self.limit if self.higher_is_better else self.value <= self.limit)


def compute_observation_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns the maximum of |actual - expected| / (1 + |expected|) over the last axis."""
    error = np.abs(actual - expected) / (1 + np.abs(expected))
    return np.nan_to_num(error, nan=_NAN_ERROR).max(-1)
