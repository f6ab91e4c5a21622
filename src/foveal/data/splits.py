"""Which samples train and which validate."""

import hashlib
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
    identities = samples.images.identities()
    by_class: dict[int, set[bytes]] = {}
    for identity, label in zip(identities, samples.strata.tolist(), strict=True):
        by_class.setdefault(label, set()).add(identity)
    held_out: set[bytes] = set()
    kept: set[bytes] = set()
    for members in by_class.values():
        shuffled = sorted(members, key=lambda identity: hashlib.sha256(identity).digest())
        count = min(max(1, round(share * len(shuffled))), len(shuffled) - 1)
        held_out.update(shuffled[:count])
        kept.add(shuffled[-1])
    # An image under two labels must not take a class's last training image with it.
    held_out -= kept
    if not held_out:
        raise InputError(
            "No image can be held out for validation, because no class has two different ones. "
            "Add images, or give --val-data."
        )
    is_val = np.array([identity in held_out for identity in identities])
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
    return splits[name]


def match_classes(samples: Samples, classes: Sequence[str]) -> Samples:
    """Number the samples as the model does. A class that it lacks is named and left out."""
    matched = samples.matched_to(classes)
    unknown = listing(sorted(set(samples.classes) - set(classes)))
    if len(matched) == 0:
        raise InputError(
            f"None of the classes to score ({unknown}) is one of the model's "
            f"({listing(classes)}). Classes are matched by name, so rename the folders."
        )
    if len(matched) < len(samples):
        log.warning(
            f"{len(samples) - len(matched)} images are not scored, because the model was not "
            f"trained on their class: {unknown}."
        )
    return matched
