"""Converts between the user's units and the model's."""

from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from foveal.errors import InputError
from foveal.settings import Settings

Values: TypeAlias = NDArray[np.float64]

# An extreme is a limit of the scale, and no accident, if this many targets lie exactly on it.
_SHARE_AT_LIMIT, _IMAGES_AT_LIMIT = 0.05, 5


def fences(targets: Values) -> tuple[Values, Values]:
    """Ten times the central 90%'s width away from it. What lies beyond is probably a slip."""
    low = np.quantile(targets, 0.05, 0, method="higher")
    high = np.quantile(targets, 0.95, 0, method="lower")
    reach = np.where(high > low, 10 * (high - low), np.inf)
    return low - reach, high + reach


class Scaling(Settings):
    """An entry for each target, in the user's units. config.json stores it as `task_args`."""

    center: list[float]
    scale: list[PositiveFloat]
    low: list[float | None]
    high: list[float | None]

    @classmethod
    def fit(cls, targets: Values, clip: bool) -> Self:
        """The mean absolute deviation is less swayed by a long tail than the standard one is."""
        usual = targets.clip(*fences(targets))
        center = usual.mean(0)
        scale = np.abs(usual - center).mean(0)
        enough = max(_IMAGES_AT_LIMIT, _SHARE_AT_LIMIT * len(targets)) if clip else np.inf

        def limits(extremes: Values) -> list[float | None]:
            are_limits = (targets == extremes).sum(0) >= enough
            return [x if is_one else None for x, is_one in zip(extremes, are_limits, strict=True)]

        return cls(
            center=center.tolist(),
            scale=np.where(scale > 0, scale, 1.0).tolist(),
            low=limits(targets.min(0)),
            high=limits(targets.max(0)),
        )

    @classmethod
    def stored(cls, task_args: Mapping[str, Any], targets: int) -> Self:
        scaling = cls.parse(task_args)
        if {*map(len, scaling.model_dump().values())} != {targets}:
            raise InputError("The task_args in config.json need an entry for each target.")
        return scaling

    @property
    def limits(self) -> Values:
        """A row of lower limits and one of upper limits, infinite where there is none."""
        limits = np.array([self.low, self.high], np.float64)
        return np.where(np.isnan(limits), [[-np.inf], [np.inf]], limits)

    def standardize(self, values: Values) -> NDArray[np.float32]:
        """Subtracts in float64, so that small differences between large numbers survive."""
        return ((values - self.center) / self.scale).astype(np.float32)

    def restore(self, standardized: Any) -> Values:
        return np.asarray(standardized, np.float64) * self.scale + self.center

    def predictions(self, outputs: Any) -> Values:
        return self.restore(outputs).clip(*self.limits)
