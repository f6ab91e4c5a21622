"""Judges whether masks are what a data set is meant to teach."""

from collections.abc import Callable

import numpy as np

from foveal.data.survey.annotations import count_mask_classes
from foveal.data.survey.survey import Survey
from foveal.tasks.segmentation.data.layouts.pairs import Pairs

_MASK_WORDS = ("mask", "label", "annot", "seg")


def has_paired_masks(survey: Survey, find_pairs: Callable[[], Pairs]) -> bool:
    """Pairing takes a pass over all names, which most data without masks is spared."""
    if survey.annotations.masks:
        return bool(find_pairs().masks)
    text = survey.tree.paths.joined().lower()
    if (
        4 * sum(map(text.count, _MASK_WORDS)) < len(survey.tree)
        or not (pairs := find_pairs()).masks
    ):
        return False
    masks = [own[0] for kinds in pairs.masks.values() for own in kinds.values()]
    # A class may be called "mask", and among drawings flat colours say nothing.
    are_flat = (
        count_mask_classes(survey.images, np.array(each)) for each in (masks, [*pairs.masks])
    )
    return [*map(bool, are_flat)] == [True, False]
