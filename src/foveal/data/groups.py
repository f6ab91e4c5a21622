"""Keeps the images of a patient, a video or a scene on one side of a split."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.data.problems import Problems
from foveal.data.samples import Groups, LabelledSamples, Samples
from foveal.data.stores.base import Identities, Indices
from foveal.errors import InputError

# Fewer values, under a name such as "case" or "study", are more likely kinds than individuals.
_FEWEST_GUESSED = 5


def hold_out_groups(samples: Samples, identities: Identities, share: float) -> NDArray[np.bool_]:
    """Which samples to hold out: whole groups, with about this share of each stratum."""
    assert samples.groups is not None
    units = tied_units(samples.groups.ids, identities)
    strata = np.unique(samples.strata, return_inverse=True)[1]
    sizes, own = np.bincount(units), rarest_strata(units, strata)
    is_held, owed, last = np.zeros(len(sizes), np.bool_), 0.0, -1
    typical = float(np.median(sizes))
    for unit in np.lexsort((-sizes, own)).tolist():
        if own[unit] != last:  # What a huge group leaves owing must not drain the next class.
            owed, last = min(max(owed, -typical / 2), typical / 2), own[unit]
        owed += share * sizes[unit]
        if owed >= sizes[unit] / 2:
            is_held[unit] = True
            owed -= sizes[unit]
    if not is_held.any() and len(sizes) > 1:
        is_held[np.lexsort((sizes, -np.bincount(own)[own]))[0]] = True
    if isinstance(samples, LabelledSamples):
        for stratum in np.setdiff1d(strata, strata[~is_held[units]]):
            members = units[strata == stratum]
            is_held[members[sizes[members].argmin()]] = False
    if not is_held.any():
        raise InputError(
            f"No group of {samples.groups.source} can be held out for validation without taking "
            "a whole class with it. Add groups, or give --val-data."
        )
    return is_held[units]


def is_plausible(groups: Groups) -> bool:
    """Whether a column that only its name speaks for has several images to a value."""
    ids = groups.ids[groups.ids != 0]
    return _FEWEST_GUESSED <= len(np.unique(ids)) < len(ids)


def fingerprint_of(groups: Groups) -> dict[str, Any]:
    digest = hashlib.sha256(groups.ids.astype("<u8").tobytes()).hexdigest()
    return {"count": len(groups.ids), "digest": digest}


def shared_groups(splits: Mapping[str, Samples | None]) -> Problems:
    """Groups that the data's own splits have on both sides."""
    problems, train = Problems(), splits.get("train")
    if not (train and train.groups and (train.groups.is_given or is_plausible(train.groups))):
        return problems
    for name, other in splits.items():
        if name != "train" and other and other.groups:
            ids = other.groups.ids
            if len(shared := np.flatnonzero(np.isin(ids, train.groups.ids) & (ids != 0))):
                problems.note(
                    other.images.name(shared[0]),
                    f"by {other.groups.source}, {len(shared):,} of the {name} images, such as this "
                    "one, share a group with training images, which makes the scores too high",
                )
    return problems


def rarest_strata(units: Indices, strata: Indices) -> Indices:
    """The stratum that each unit counts for. Both are numbered from 0."""
    rarest_first = np.argsort(np.bincount(strata)[strata], kind="stable")
    return strata[rarest_first[np.unique(units[rarest_first], return_index=True)[1]]]


def tied_units(groups: Identities, identities: Identities) -> Indices:
    """Numbers the sets of samples that groups and identical images tie together, by content."""
    images = np.unique(identities, return_inverse=True)[1]
    ties = images, np.unique(np.where(groups != 0, groups, identities), return_inverse=True)[1]
    units, before = images, None
    while before is None or (units != before).any():
        before = units
        for tie in ties:
            lowest = np.full(len(units), len(units))
            np.minimum.at(lowest, tie, units)
            units = lowest[tie]
    return np.unique(units, return_inverse=True)[1]
