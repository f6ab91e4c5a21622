"""Which samples train and which validate."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from foveal.data.groups import hold_out_groups
from foveal.data.samples import Samples
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.stores.base import Identities, Indices
from foveal.errors import InputError, listing, suggestion

S = TypeVar("S", bound=Samples)


def cut_validation(samples: S, share: float, copies: Sequence[Sequence[int]] = ()) -> tuple[S, S]:
    """Hold out a share of each class, by content, with copies and groups on one side.

    The seed plays no part, so runs on the same data can be compared.
    """
    identities = tied_identities(samples, copies)
    if samples.groups:
        is_val = hold_out_groups(samples, identities, share)
    else:
        is_val = _hold_out_images(identities, samples.strata, share)
    return samples.take(np.flatnonzero(~is_val)), samples.take(np.flatnonzero(is_val))


def tied_identities(samples: Samples, copies: Sequence[Sequence[int]]) -> Identities:
    """A hash of each image, the same within each set of near-duplicates."""
    identities = samples.images.identities().copy()
    for members in copies:
        own = identities[[*members]]
        identities[np.isin(identities, own)] = own.min()
    return identities


def _hold_out_images(identities: Identities, strata: Indices, share: float) -> NDArray[np.bool_]:
    order = np.argsort(strata, kind="stable")
    held_out, kept = [], []
    for members in np.split(identities[order], np.flatnonzero(np.diff(strata[order])) + 1):
        shuffled = np.unique(members)  # They are hashes, so their order is as good as random.
        held_out.append(shuffled[: min(max(1, round(share * len(shuffled))), len(shuffled) - 1)])
        kept.append(shuffled[-1])
    # An image under two labels must not take a class's last training image with it.
    is_val = np.isin(identities, np.setdiff1d(np.concatenate(held_out), kept))
    if not is_val.any():
        raise InputError(
            "No image can be held out for validation, because no class has two different ones. "
            "Add images, or give --val-data."
        )
    return is_val


def split_to_score(splits: Mapping[str, S], name: str | None = None) -> S:
    """The split asked for, else val, else test, else every sample."""
    if name is None:
        name = next(name for name in ("val", "test", "train", *splits) if name in splits)
    spellings = {known.lower(): known for known in splits}
    name = spellings.get(SPLIT_NAMES.get(name.lower(), name.lower()), name)
    if name not in splits:
        raise InputError(
            f"The data has no split '{name}', only {listing(splits)}.{suggestion(name, splits)}"
        )
    if not splits[name]:
        raise InputError(f"The {name} split has no sample left to score. Choose another --split.")
    return splits[name]
