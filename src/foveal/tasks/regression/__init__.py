"""One number for each image, or several."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from foveal.settings import Settings
from foveal.spec import Metric, TaskSpec


class NumberSource(Settings):
    """Regression: how to read the numbers."""

    pattern: str | None = None
    r"""A regular expression that finds the targets in file names, as in '^(?P<age>\d+)_'."""
    values: str | None = None
    """A file in the data folder with one number on each line, for the images in sorted order."""
    order: Literal["text", "natural"] | None = None
    """How those images are sorted: 10.jpg before 2.jpg (text), or after it (natural)."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, for numbers such as 1,234 that can be read in two ways."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        self.refuse_both("pattern", "values")
        if self.values is None:
            self.refuse_unused("without regression.values", "order")
        try:
            if self.pattern is not None and not re.compile(self.pattern).groups:
                raise ValueError(r"the pattern needs a group for each number, as in (?P<age>\d+)")
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from error
        return self


class RegressionConfig(NumberSource):
    """Regression."""

    clip: bool = True
    """Keep predictions within a limit at which many training targets lie, such as a count of 0."""


def _validate(recipe: Any) -> None:
    recipe.distill.refuse_unused("on a teacher's numbers", "kind", "temperature")


SPEC = TaskSpec(
    name="regression",
    title="regression",
    reader=f"{__name__}.data:RegressionReader",
    builder=f"{__name__}.build:RegressionBuilder",
    predictor=f"{__name__}.predict:RegressionPredictor",
    metrics=(
        Metric(
            "mae",
            "Validation mean absolute error",
            "The mean absolute error is {value:.4g} on {count:,} validation images.",
            maximize=False,
            is_percent=False,
        ),
    ),
    config=RegressionConfig,
    data_config=NumberSource,
    ladder="foveal.training.search.pooled:PooledLadder",
    uses=frozenset(
        {
            "calibrate",
            "distill",
            "interval",
            "mix",
            "probe",
            "views",
            "unfreeze",
            "channels_last",
            "cache",
            "augment.erase",
            "augment.scales",
        }
    ),
    losses=("huber", "l1", "mse"),
    datasets={"builtin:areas": f"{__name__}.builtin:read_areas"},
    presets=Path(__file__).with_name("presets"),
    demo=Path(__file__).with_name("presets") / "demo-regression.toml",
    validate=_validate,
)
