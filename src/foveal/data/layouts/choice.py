"""Chooses among the readings of the data, and combines them by split."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from foveal.data.layouts.reading import Part, Rank, Reading, S
from foveal.data.problems import Problems
from foveal.data.split_names import SUBMISSION
from foveal.data.survey.survey import Survey
from foveal.errors import InputError

_COMPARED = 2000
_AGREEING = 0.9


class _Overlap(NamedTuple):
    """The labels that two readings give to some of the images that both train on."""

    pairs: list[tuple[str | None, str | None]]

    @classmethod
    def of(cls, first: Reading[Any], second: Reading[Any]) -> "_Overlap":
        one, other = first.parts["train"], second.parts["train"]
        shared, ours, theirs = np.intersect1d(one.numbers, other.numbers, return_indices=True)
        places = np.c_[ours, theirs][shared >= 0]
        places = places[:: 1 + len(places) // _COMPARED].tolist()
        return cls([(one.samples.label_of(a), other.samples.label_of(b)) for a, b in places])

    def kinds(self, side: int) -> int:
        return len({pair[side] for pair in self.pairs})

    def decides(self, side: int) -> float:
        """The share of the images whose other label follows from the label on this side."""
        counts = sorted(Counter(self.pairs).items(), key=lambda item: item[1])
        return sum({pair[side]: count for pair, count in counts}.values()) / len(self.pairs)

    @property
    def is_equal(self) -> bool:
        return sum(a == b for a, b in self.pairs) >= _AGREEING * len(self.pairs)

    @property
    def agrees(self) -> bool:
        """Other names for the same classes agree, and so do coarser classes. Swapped ones don't."""
        ours, theirs = ({pair[side] for pair in self.pairs} for side in (0, 1))
        if ours == theirs and not all(str(name).isdigit() for name in ours):
            return self.is_equal
        return max(self.decides(0), self.decides(1)) >= _AGREEING


def choose(
    survey: Survey,
    readings: Sequence[Reading[S]],
    flag: str | None,
    is_enough: Callable[[S], bool],
) -> Reading[S] | None:
    """The best reading, if there is any. It is a copy, so the readings stay as they were.

    Args:
        flag: The flag of the reading that the user picked.
        is_enough: Whether something could be learnt from these training samples.
    """
    ranked = sorted((_held_out(survey, each) for each in readings), key=lambda each: each.rank)
    picked = [reading for reading in ranked if reading.flag == flag] or ranked
    good = [each for each in picked if each.train and is_enough(each.train.samples)]
    best = reduce(_better, good) if good else None
    for reading in picked:
        # Labels that were meant to be read must not be replaced by others.
        is_meant = reading.rank[0] <= Rank.NAMED_TABLE and (not best or reading.rank < best.rank)
        refusal = reading.refusals.get("train") if reading.files and not reading.is_weak else None
        if refusal and (is_meant or best is None or best.is_weak):
            raise refusal
    if best is None:
        poor = [reading for reading in picked if reading.size]
        return min(poor, key=lambda each: (bool(each.train), -each.size), default=None)
    if rivals := [other for other in good if other is not best and _is_rival(best, other)]:
        raise ambiguous(survey, {each.source: each.flag for each in (best, *rivals)})
    return best


def combine(best: Reading[S], readings: Sequence[Reading[S]], survey: Survey) -> None:
    """Give `best` the held-out splits that others have, and keep those out of its training."""
    if (train := best.train) is None:
        return
    known = {name for name, count in train.samples.counts().items() if count}
    # A reading of held-out data alone comes first, as it brings no problems of another train split.
    others = sorted((_held_out(survey, r) for r in readings), key=lambda r: (bool(r.train), r.rank))
    for split in ("val", "test"):
        offers = [
            (fit, reading)
            for reading in (best, *(each for each in others if each.flag != best.flag))
            if split in reading.parts and (fit := _fit(reading.parts[split], known)) > 0.5
        ]
        if offers and (giver := max(offers, key=lambda offer: round(offer[0], 1))[1]) is not best:
            best.parts[split] = giver.parts[split]
            best.files |= {path: name for path, name in giver.files.items() if name == split}
            best.masks = np.r_[best.masks, giver.masks]
            best.problems += giver.problems
            best.layout += f", and {giver.layout}" * (giver.layout not in best.layout)
    # Competitions ship test images under a made-up label.
    if "test" in best.parts and not best.is_final and not _fit(best.parts["test"], known):
        del best.parts["test"]
    best.parts.pop(SUBMISSION, None)


def ambiguous(survey: Survey, flags: dict[str, str]) -> InputError:
    lines = [f"  {source}: {flag}" for source, flag in list(flags.items())[:12]]
    lead = f"{survey.path} can be read in {len(flags)} ways that differ. Choose one:"
    return InputError("\n".join([lead, *lines]))


def _held_out(survey: Survey, reading: Reading[S]) -> Reading[S]:
    reading = copy(reading)
    reading.parts, reading.files = dict(reading.parts), dict(reading.files)
    reading.problems = Problems(reading.problems)
    if not reading.is_final:
        reading.hold_out(survey.tree.splits, "of lying in a {} folder")
    return reading


def _better(first: Reading[S], second: Reading[S]) -> Reading[S]:
    """`first` has the better rank."""
    overlap, is_larger = _Overlap.of(first, second), second.size > 2 * first.size
    if not overlap.pairs:
        wins = is_larger and first.rank[0] > Rank.NAMED_TABLE and second.is_weak <= first.is_weak
    elif overlap.kinds(0) == 1 or overlap.kinds(1) == 1:
        wins = overlap.kinds(1) > 1 or (is_larger and overlap.is_equal)
    elif overlap.agrees:
        # A table of a few of the images, with their folders' names, adds nothing to the folders.
        adds_nothing = is_larger and overlap.is_equal and second.rank[0] == Rank.FOLDERS
        is_divided = len(second.parts) > len(first.parts) == 1 and second.size >= first.size
        adds_splits = is_divided and second.is_final and overlap.is_equal
        is_finer = first.is_weak > second.is_weak and overlap.decides(0) < _AGREEING
        wins = adds_nothing or adds_splits or is_finer
    else:
        wins = first.is_weak > second.is_weak
    return second if wins else first


def _is_rival(best: Reading[S], other: Reading[S]) -> bool:
    """Whether nothing but the user can say which of the two is meant."""
    overlap = _Overlap.of(best, other)
    if other.is_weak > best.is_weak or (
        overlap.pairs and overlap.kinds(1) < min(2, overlap.kinds(0))
    ):
        return False
    if other.rank == best.rank:
        is_copy = overlap.pairs and overlap.decides(0) == overlap.decides(1) == 1 and overlap.agrees
        same_images = {*best.parts["train"].numbers} == {*other.parts["train"].numbers}
        return 2 * other.size >= best.size and not (is_copy and same_images)
    # Between tables, their names decide.
    has_folders = Rank.FOLDERS in (best.rank[0], other.rank[0])
    return has_folders and bool(overlap.pairs) and not overlap.agrees


def _fit(part: Part[Any], known: set[str]) -> float:
    """The share of its labels that training has too."""
    counts = part.samples.counts()
    total = sum(counts.values())
    return sum(counts[name] for name in known & counts.keys()) / total if total else 1.0
