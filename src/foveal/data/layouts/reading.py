"""What one layout makes of the data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from foveal.data.problems import Problems
from foveal.data.samples import Samples
from foveal.data.stores.base import Indices
from foveal.errors import InputError

S = TypeVar("S", bound=Samples)


class Rank(IntEnum):
    """Of readings that agree, or explain about as much, the lowest is taken."""

    FORMAT = 0
    """A format that exists only to hold labelled images."""
    NAMED_TABLE = 1
    FOLDERS = 2
    PARQUET = 3
    ARCHIVES = 4
    ARRAYS = 5
    OTHER_TABLE = 6


class Part(NamedTuple, Generic[S]):
    """One split of a reading."""

    samples: S
    numbers: Indices
    """Each sample's image in the survey, or -1 if it is not a file of its own."""

    @classmethod
    def packed(cls, samples: S) -> "Part[S]":
        return cls(samples, np.full(len(samples), -1))

    def where(self, is_kept: Iterable[bool]) -> "Part[S]":
        kept = np.flatnonzero(np.asarray(is_kept))
        return Part(self.samples.take(kept), self.numbers[kept])


@dataclass(eq=False)
class Reading(Generic[S]):
    layout: str
    """Its name for the user, such as "a table"."""
    source: str
    """Where its labels come from, such as "labels.csv"."""
    flag: str
    """The arguments that pick it."""
    rank: tuple[int, ...]
    parts: dict[str, Part[S]] = field(default_factory=dict)
    problems: Problems = field(default_factory=Problems)
    refusals: dict[str, InputError] = field(default_factory=dict)
    """Why a split that it was meant to give is missing."""
    files: dict[Path, str] = field(default_factory=dict)
    """The label files and containers that it read, each with its split."""
    masks: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    """The survey's images that it reads as targets."""
    is_weak: bool = False
    """Whether its labels look like something else, so that it yields to any other reading."""
    is_doubtful: bool = False
    """Whether they so clearly are something else that it is taken only on request."""
    is_guess: bool = False
    """Whether neither its table's name nor a column's says that it holds labels."""
    alternatives: dict[str, str] = field(default_factory=dict)
    """Sources of labels that are as likely as its own, each with its flag."""
    is_final: bool = False
    """Whether the user has spelt its splits out, so that no name of a folder changes them."""
    has_splits: bool = False
    """Whether its training split is named as such, and not merely all that there is."""

    @property
    def train(self) -> Part[S] | None:
        part = self.parts.get("train")
        return part if part and len(part.samples) else None

    @property
    def size(self) -> int:
        """How many samples it explains."""
        return sum(len(part.samples) for part in self.parts.values())

    def hold_out(self, splits: Mapping[str, Indices], why: str) -> None:
        """Take these images out of training. They become their split if there is none yet."""
        for name, numbers in splits.items():
            if name == "train" or (train := self.train) is None:
                continue
            if (is_held := np.isin(train.numbers, numbers[numbers >= 0])).any():
                self.parts["train"], held = train.where(~is_held), train.where(is_held)
                if self.parts.setdefault(name, held) is not held:
                    count, first = len(held.numbers), held.samples.images.name(0)
                    who = f"it is one of {count:,} images that are" if count > 1 else "it is"
                    self.problems.note(first, f"{who} not trained on, because {why.format(name)}")
