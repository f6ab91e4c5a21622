"""Which samples train and which validate."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from foveal.data.samples import Samples
from foveal.data.split_names import SPLIT_NAMES
from foveal.errors import InputError, listing, suggestion

log = logging.getLogger(__name__)


def cut_validation(samples: Samples, share: float) -> tuple[Samples, Samples]:
    """Hold out a share of each class, by content, with identical images on one side.

    The seed plays no part, so runs on the same data can be compared.
    """
    identities, strata = samples.images.identities(), samples.strata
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
    return samples.take(np.flatnonzero(~is_val)), samples.take(np.flatnonzero(is_val))


def split_to_score(splits: Mapping[str, Samples], name: str | None = None) -> Samples:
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


def match_classes(samples: Samples, classes: Sequence[str]) -> Samples:
    """Number the samples as the model does. A class that it lacks is named and left out."""
    matched = samples.matched_to(classes)
    unknown = listing(sorted(set(samples.classes) - set(classes)))
    if len(matched) == 0 or not set(samples.classes) & set(classes):
        raise InputError(
            f"None of the classes to score ({unknown}) is one of the model's "
            f"({listing(classes)}). Classes are matched by name, so rename the folders."
        )
    if len(matched) < len(samples):
        log.warning(
            f"{len(samples) - len(matched)} images are not scored, because the model was not "
            f"trained on their class: {unknown}."
        )
    elif unknown and samples.is_multi_label:
        log.warning(f"Labels that the model was not trained on are not scored: {unknown}.")
    return matched


def like_model(samples: Samples, is_multi_label: bool) -> Samples:
    if samples.is_multi_label and not is_multi_label:
        raise InputError("The data has several labels to an image, but the model gives one.")
    return samples.as_multi_label() if is_multi_label else samples
