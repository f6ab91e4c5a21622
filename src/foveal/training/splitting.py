"""Decides which samples a run trains and validates on."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.config.fields import fill
from foveal.config.recipe import Recipe
from foveal.data import disk_cache
from foveal.data.config import Decoding
from foveal.data.exclusions import find_excluded
from foveal.data.folds import FoldData, assign_folds, pack
from foveal.data.reader import S
from foveal.data.run_data import RunData, typical_side
from foveal.distributed import DistContext
from foveal.errors import InputError, counted, listing
from foveal.settings import resolved
from foveal.version import __version__

log = logging.getLogger(__name__)

MOST_IMAGES_COMPARED = 20_000
_SMALLEST_SIDE = 32
"""Smaller images, such as digits, look alike without being copies."""


def choose_split(
    found: RunData[S], recipe: Recipe, stored: Mapping[str, Any] | None, dist: DistContext
) -> tuple[RunData[S], Recipe]:
    """The data, ready to be split, and the recipe with the split's fields set.

    Args:
        stored: The fingerprint of a run that has begun, which goes on as it did.
    """
    digest = found.fingerprint["train"]["digest"]
    if recipe.folds is None:
        recipe = fill(recipe, {"val_share": found.choose_val_share(recipe.val_share)})
    elif stored is None:
        if found.val is not None:
            log.warning("The folds divide the training split. The validation split is not used.")
        found = FoldData.of_data(found)
    share = 1 / recipe.folds if recipe.folds else recipe.val_share
    if stored is None:
        by_group = found.choose_val_by_group(recipe.val_by_group, share)
        recipe = fill(recipe, {"val_by_group": by_group})
    found = found.by_group(recipe.val_by_group)
    if stored is not None:
        found = found.as_stored(stored)
    elif share is not None:
        copies = dist.on_main(
            lambda: _near_duplicates(found, recipe.decoding, digest), is_slow=True
        )
        if copies and replace(found, copies=copies).has_fair_cut(share):
            found = replace(found, copies=copies)
        elif copies:
            log.warning(
                "Near-duplicates may lie in both training and validation, as too many images are "
                "alike to keep them apart. Add other images, or give --val-data."
            )
    if stored is None and isinstance(found, FoldData):
        folds = assign_folds(found.train, resolved(recipe.folds), found.copies)
        found = replace(found, held_out=pack(folds == recipe.fold))
    # A run that has begun needs the file no more, but must notice if it names other images now.
    if recipe.exclude is not None and (stored is None or Path(recipe.exclude).exists()):
        found = _with_exclusions(replace(found, excluded={}), recipe)
    return found, recipe


def describe_counts(train: int, val: int, noun: str = "image") -> str:
    return f"{counted(train, noun)} for training, {val:,} for validation"


def describe_split(found: RunData[S]) -> str:
    """What the plan adds to the numbers of samples."""
    words = ""
    if found.val is None:
        groups = found.train.groups
        words += ", held out" + " as a fold" * isinstance(found, FoldData)
        words += f" in groups by {groups.source}" if groups else ""
        words += ", with near-duplicates kept together" * bool(found.copies)
    excluded = sum(map(len, found.excluded.values()))
    return words + f"; {excluded:,} more excluded" * bool(excluded)


def _near_duplicates(found: RunData[S], decoding: Decoding, digest: str) -> list[list[int]]:
    """By pixels alone, so that every run on this data gets the same split, whatever its model."""
    images = found.train.images.with_decoding(decoding)
    if len(images) > MOST_IMAGES_COMPARED or typical_side(images) < _SMALLEST_SIDE:
        return []
    subject, stamp = f"near-duplicates {digest}", f"{__version__} {decoding}"
    if (known := disk_cache.recall(subject, stamp)) is None:
        from foveal.audit.duplicates import find_copies, read_thumbnails  # Slow to import.

        sets = [each.indices for each in find_copies(read_thumbnails(images))]
        identities = images.identities()  # Identical files stay together anyway.
        differing = [own.tolist() for own in sets if len({*identities[own]}) > 1]
        disk_cache.remember(subject, stamp, known := json.dumps(sorted(differing)).encode())
    return json.loads(known)  # type: ignore[no-any-return]


def _with_exclusions(found: RunData[S], recipe: Recipe) -> RunData[S]:
    splits = dict(zip(("train", "val"), found.split(recipe.val_share), strict=True))
    known = splits | ({"test": found.test} if found.test else {})
    excluded = find_excluded(resolved(recipe.exclude), resolved(recipe.data), known)
    if excluded.pop("test", None):
        log.warning(f"{recipe.exclude} names test images too, but the test split is left whole.")
    if excluded["val"]:
        images = counted(len(excluded["val"]), "validation image is", "validation images are")
        log.warning(
            f"{images} excluded too. If hard ones are left out, the scores are higher than those "
            "of a run that keeps them."
        )
    found = replace(found, excluded=excluded)
    before, after = splits["train"].counts(), found.split(recipe.val_share)[0].counts()
    if emptied := [name for name, count in before.items() if count and not after.get(name)]:
        raise InputError(
            f"{recipe.exclude} leaves no training image of {listing(emptied)}. Keep some, or take "
            "the class out of the data."
        )
    return found
