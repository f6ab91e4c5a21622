"""An interval around each prediction, by split conformal prediction (Lei et al., 2018)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeFloat

from foveal.errors import InputError
from foveal.reporting.report_data import ReportData, Table
from foveal.reporting.text import number
from foveal.settings import Settings
from foveal.tasks.regression.scaling import Values

LEVEL = 0.9
_FOLDS = 5


class Intervals(Settings):
    """config.json stores it as `calibration`."""

    level: float = LEVEL
    margins: list[NonNegativeFloat]
    """For each target, how far the interval reaches to either side, in the user's units."""

    @classmethod
    def stored(cls, entry: Mapping[str, Any], targets: int) -> Self | None:
        intervals = cls.parse(entry) if entry else None
        if intervals and len(intervals.margins) != targets:
            raise InputError("The calibration in config.json needs a margin for each target.")
        return intervals

    @classmethod
    def fit(cls, errors: Values) -> Self:
        rank = min(len(errors), math.ceil(LEVEL * (len(errors) + 1)))
        return cls(margins=np.sort(np.abs(errors), 0)[rank - 1].tolist())

    def coverage(self, errors: Values) -> Values:
        """For each target, the percentage of these errors that lie within."""
        return 100 * (np.abs(errors) <= self.margins).mean(0)  # type: ignore[no-any-return]


def interval_report(intervals: Intervals, errors: Values, names: Sequence[str]) -> ReportData:
    """The coverage is measured on images that did not fit the margins."""
    folds = np.arange(len(errors)) % _FOLDS
    coverage = sum(
        Intervals.fit(errors[folds != n]).coverage(errors[folds == n]) * (folds == n).mean()
        for n in range(_FOLDS)
    )
    rows = [
        [name, f"± {number(margin)}", f"{covered:.1f}%"]
        for name, margin, covered in zip(names, intervals.margins, np.ravel(coverage), strict=True)
    ]
    title = f"The {intervals.level:.0%} interval of predict --interval"
    return ReportData(tables=[Table(title, [["target", "interval", "holds the truth in"], *rows])])
