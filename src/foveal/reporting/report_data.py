"""What a report shows of the best model. It is stored, so that a report needs no model or data."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from foveal.reporting.class_scores import ClassScore, Count
from foveal.spec import Metric

TRAINING_BATCH = "A training batch as the model saw it"

_LEGIBLE = 12
_PAIRS = 10

Finite = Annotated[float, Field(gt=-1e100, lt=1e100)]
Picture = Annotated[str, Field(pattern=r"^data:image/(png|jpeg);base64,")]


class Figure(NamedTuple):
    source: Picture
    caption: str = ""
    note: str = ""
    name: str = ""


class Gallery(NamedTuple):
    title: str
    figures: list[Figure]
    is_wide: bool = False
    note: str = ""


class Suspect(NamedTuple):
    name: str
    label: str
    answer: str
    confidence: Annotated[float, Field(ge=0, le=1)]
    picture: Picture | None = None


class Table(NamedTuple):
    title: str
    rows: list[list[str]]
    """The first is the header."""


class Scatter(NamedTuple):
    """Predicted values against true ones."""

    title: str
    points: list[tuple[Finite, Finite]]


class Curves(NamedTuple):
    """Percentages, as lines by name."""

    title: str
    x_title: str
    lines: dict[str, list[tuple[Finite, Finite]]]


class Confusion(NamedTuple):
    classes: list[str]
    """All of them if they are few, else those that are confused most."""
    counts: list[list[Count]]
    """A row for each true class and a column for each answer, and last for all other answers."""
    pairs: list[tuple[str, str, int]]
    is_whole: bool

    @classmethod
    def of(cls, classes: Sequence[str], counts: Counter[tuple[int, int]]) -> Self:
        errors = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]]
        shown = sorted(range(len(classes)), key=lambda number: natural_order(classes[number]))
        if len(classes) > _LEGIBLE:
            shown = list(dict.fromkeys(n for pair, _ in errors for n in pair))[:_LEGIBLE]
        totals = Counter[int]()
        for (label, _), count in counts.items():
            totals[label] += count
        rows = [[counts[label, answer] for answer in shown] for label in shown]
        return cls(
            [classes[number] for number in shown],
            [[*row, totals[label] - sum(row)] for label, row in zip(shown, rows, strict=True)],
            [(classes[label], classes[answer], n) for (label, answer), n in errors[:_PAIRS]],
            len(shown) == len(classes),
        )


class ReportData(BaseModel):
    facts: dict[str, str] = {}
    metrics: list[Metric] = []
    remarks: list[str] = []
    tables: list[Table] = []
    plots: list[Scatter] = []
    curves: list[Curves] = []
    per_class: list[ClassScore] = []
    confusion: Confusion | None = None
    suspects: list[Suspect] = []
    suspect_count: int = 0
    galleries: list[Gallery] = []
    batch: Gallery | None = None
    is_audited: bool = False
    """Whether the galleries hold the label errors of all splits, which supersede `suspects`."""

    def add(self, other: Self) -> None:
        self.remarks += other.remarks
        self.tables += other.tables
        self.curves += other.curves
        self.galleries += other.galleries
        self.is_audited |= other.is_audited

    @model_validator(mode="after")
    def _check_confusion(self) -> Self:
        if self.confusion and len(self.confusion.counts) != len(self.confusion.classes):
            raise ValueError("the confusion matrix needs one row for each class")
        return self


def natural_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
