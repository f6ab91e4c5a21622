"""How a classifier does on each class, and how sure one can be of its accuracy."""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from pydantic import Field

Count = Annotated[int, Field(ge=0, lt=2**63)]

_Z = 1.959964


class ClassScore(NamedTuple):
    """In percent. A score is None where there is nothing to divide by."""

    name: str
    images: Count
    precision: float | None
    recall: float | None
    average_precision: float | None = None


def percent(part: float, whole: float) -> float | None:
    return 100 * float(part) / float(whole) if whole else None


def accuracy_interval(metrics: Mapping[str, float]) -> tuple[float, float]:
    """Wilson's (1927) 95% interval, which unlike the usual one holds near 100% too."""
    share, count = metrics["top1"] / 100, metrics["count"]
    centre = share + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    low, high = (100 * (centre + sign * reach) / (1 + _Z**2 / count) for sign in (-1, 1))
    return max(0.0, low), min(100.0, high)
