"""Cross-validation: divides the training samples into folds, and holds one of them out."""

import base64
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.data.groups import rarest_strata, tied_units
from foveal.data.reader import S
from foveal.data.run_data import RunData
from foveal.data.samples import LabelledSamples, Samples
from foveal.data.splits import tied_identities
from foveal.data.stores.base import Indices
from foveal.errors import InputError

FOLD = "fold"
"""The entry of data.json that names the samples held out."""

# scikit-learn places groups one by one, which is slow. So many even out without its care.
_MOST_UNITS_BALANCED = 10_000


@dataclass(frozen=True)
class FoldData(RunData[S]):
    """Validates on a fold of `train`, in place of a share of it or the data's validation split."""

    whole: RunData[S] = field(kw_only=True)
    held_out: str = field(kw_only=True)
    """A bit for each sample, in Base64. It is stored, as another scikit-learn may cut elsewhere."""

    @classmethod
    def of_data(cls, whole: RunData[S], held_out: str = "") -> "FoldData[S]":
        own = {each.name: getattr(whole, each.name) for each in fields(RunData) if each.init}
        own["val"] = None
        return cls(**own, whole=whole, held_out=held_out)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return self.whole.fingerprint

    @property
    def split_fingerprint(self) -> dict[str, Any]:
        return super().split_fingerprint | {FOLD: {"held_out": self.held_out}}

    def _cut(self, val_share: float | None) -> tuple[S, S]:
        is_val = _unpack(self.held_out, len(self.train))
        return self.train.take(np.flatnonzero(~is_val)), self.train.take(np.flatnonzero(is_val))


def in_stored_fold(found: RunData[S], stored: Mapping[str, Any]) -> RunData[S]:
    """With the fold that a run's fingerprint names, if it names one."""
    return FoldData.of_data(found, stored[FOLD].get("held_out", "")) if FOLD in stored else found


def pack(is_held_out: NDArray[np.bool_]) -> str:
    return base64.b64encode(np.packbits(is_held_out).tobytes()).decode()


def _unpack(held_out: str, count: int) -> NDArray[np.bool_]:
    try:
        bits = np.unpackbits(np.frombuffer(base64.b64decode(held_out), np.uint8))
    except (TypeError, ValueError):
        bits = np.zeros(0, np.uint8)
    if not (count <= len(bits) < count + 8 and bits.any()):
        raise InputError("The fold in the run's data.json is damaged. Restore that file.")
    return bits[:count].astype(np.bool_)


def assign_folds(samples: Samples, folds: int, copies: Sequence[Sequence[int]] = ()) -> Indices:
    """Each sample's fold, from 1, or 0 if it must always train. Groups and copies stay whole.

    The folds depend on the images' contents, and not on the seed or the order of the files.
    """
    identities = tied_identities(samples, copies)
    units = tied_units(samples.groups.ids if samples.groups else identities, identities)
    sizes = np.bincount(units)
    strata = np.unique(samples.strata, return_inverse=True)[1]
    kind = f"groups by {samples.groups.source}" if samples.groups else "different images"
    if len(sizes) < folds:
        raise InputError(
            f"The training data has only {len(sizes):,} {kind}, too few for {folds} folds."
        )
    own = _folds_of_units(units, sizes, strata, folds)
    if isinstance(samples, LabelledSamples):
        # A fold must not take a whole class with it.
        homes = np.unique(strata * (folds + 1) + own[units]) // (folds + 1)
        for stratum in np.flatnonzero(np.bincount(homes) == 1):
            members = np.unique(units[strata == stratum])
            own[members[sizes[members].argmin()]] = 0
    if np.setdiff1d(np.arange(1, folds + 1), own).size:
        raise InputError(
            f"The {len(sizes):,} {kind} cannot fill {folds} folds and leave every class something "
            "to train on. Use fewer folds."
        )
    return own[units]


def _folds_of_units(units: Indices, sizes: Indices, strata: Indices, folds: int) -> Indices:
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # Slow to import.

    if sizes.max() > 1 and len(sizes) <= _MOST_UNITS_BALANCED:
        splitter, members, labels = StratifiedGroupKFold(folds), units, strata
    else:
        splitter, members = StratifiedKFold(folds), np.arange(len(sizes))
        labels = rarest_strata(units, strata)
    if np.bincount(labels).max() < folds:  # No stratum could reach every fold.
        labels = np.zeros_like(labels)
    own = np.zeros(len(sizes), np.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # About strata that miss some folds.
        for fold, (_, held) in enumerate(splitter.split(members, labels, members), 1):
            own[members[held]] = fold
    return own
