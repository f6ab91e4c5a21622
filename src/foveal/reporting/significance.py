"""Tells whether two settings differ by more than their seeds and folds do."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple


class Difference(NamedTuple):
    mean: float
    standard_error: float
    freedom: float
    """The degrees of freedom of Student's t."""

    def margin(self, level: float) -> float:
        """Half the width of the interval that misses the true difference with this probability."""
        from scipy.special import stdtrit  # Slow to import.

        return float(stdtrit(self.freedom, 1 - level / 2)) * self.standard_error


def over_folds(
    first: Mapping[int, float], second: Mapping[int, float], folds: int, least_spread: float = 0
) -> Difference | None:
    """The paired t-test on the shared folds, with the correction of Nadeau and Bengio.

    Folds share most of their training data, so the plain test takes their agreement for evidence.
    """
    gaps = [first[fold] - second[fold] for fold in first if fold in second]
    if len(gaps) < 2:
        return None
    spread = max(variance(gaps), 2 * least_spread**2)
    error = math.sqrt(spread * (1 / len(gaps) + 1 / (folds - 1)))
    return Difference(fmean(gaps), error, len(gaps) - 1)


def over_seeds(
    first: Sequence[float], second: Sequence[float], least_spread: float = 0
) -> Difference | None:
    """Welch's t-test, which lets one setting be less steady than the other."""
    if min(len(first), len(second)) < 2:
        return None
    a, b = (max(variance(scores), least_spread**2) / len(scores) for scores in (first, second))
    parts = a**2 / (len(first) - 1) + b**2 / (len(second) - 1)
    freedom = (a + b) ** 2 / parts if parts else 1
    return Difference(fmean(first) - fmean(second), math.sqrt(a + b), freedom)
