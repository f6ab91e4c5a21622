"""Pairs images with their mask files by name, and never by order."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.data.names import folded
from foveal.data.problems import Problems
from foveal.data.survey import mask_names as names
from foveal.data.survey.photo_finder import PhotoFinder
from foveal.data.survey.survey import Survey
from foveal.errors import InputError, listing
from foveal.tasks.segmentation.data.layouts.source import Source
from foveal.tasks.segmentation.data.masks import MaskFiles


class Kind(NamedTuple):
    """What tells apart the masks of one image."""

    folder: str
    suffix: str


class Pairs(NamedTuple):
    """Files go by their numbers in the survey."""

    masks: dict[int, dict[Kind, list[int]]]
    """Of each image that has any."""
    photos: list[int]
    orphans: dict[int, list[int]]
    """The masks without one image, each with those that it could belong to."""


def find_pairs(survey: Survey, suffix: str | None, folder: str | None) -> Pairs:
    """Names may mislead, as labelled_images does. Then the survey's look at the pixels decides."""
    paths = [names.split_path(path) for path in survey.tree.paths]
    folders = {own for own, _ in paths}
    for_masks = set(filter(names.is_mask_folder, folders))
    for_previews = set(filter(names.is_preview, folders))
    is_named = np.array([f in for_masks or names.is_mask_stem(s) for f, s in paths], np.bool_)
    is_preview = np.array([f in for_previews or names.is_preview(s) for f, s in paths], np.bool_)
    is_chosen = np.array([_is_chosen(*path, suffix, folder) for path in paths], np.bool_)
    attempts = []
    for is_mask in (survey.annotations.is_mask | is_named, survey.annotations.is_mask):
        masks = is_chosen if suffix or folder else is_mask & ~is_preview
        attempts.append(_pair(survey, ~(is_mask | masks | is_preview), masks, suffix))
        if 2 * len(attempts[-1].masks) > len(attempts[-1].photos):
            break
    return max(attempts, key=lambda pairs: len(pairs.masks))


def paired_source(survey: Survey, pairs: Pairs) -> Source:
    tree, problems = survey.tree, Problems()
    chosen = _one_kind_each(survey, pairs)
    _note_unpaired(survey, pairs, problems)
    masks = {photo: MaskFiles((*map(survey.images.name, own),)) for photo, own in chosen.items()}
    source = Source.of_survey("images and masks", survey, masks, problems)
    source.splits = [
        split or tree.folder_of(own[0]).within
        for split, own in zip(source.splits, chosen.values(), strict=True)
    ]
    source.mask_numbers = np.concatenate([*chosen.values()])
    return source


def _is_chosen(folder: str, stem: str, suffix: str | None, wanted: str | None) -> bool:
    is_inside = not wanted or f"/{folded(wanted).strip('/')}/" in f"/{folded(folder)}/"
    return is_inside and (not suffix or bool(names.ending_in(stem, suffix)))


def _pair(
    survey: Survey, is_photo: NDArray[np.bool_], is_mask: NDArray[np.bool_], suffix: str | None
) -> Pairs:
    tree = survey.tree
    pairs = Pairs({}, [n for n in tree.below(tree.top).tolist() if is_photo[n]], {})
    photos = PhotoFinder(survey, pairs.photos)
    for mask in np.flatnonzero(is_mask).tolist():
        folder, stem = names.split_path(tree.paths[mask])
        tries = (
            (photos.find(key, tree.folder_of(mask)), end)
            for key, end in names.mask_keys(stem, suffix)
        )
        found, ending = next((each for each in tries if each[0]), ([], ""))
        if len(found) == 1:
            shared = tree.paths[found[0]].split("/")[:-1]
            kind = Kind("/".join(part for part in folder.split("/") if part not in shared), ending)
            pairs.masks.setdefault(found[0], {}).setdefault(kind, []).append(mask)
        else:
            pairs.orphans[mask] = found
    return pairs


def _one_kind_each(survey: Survey, pairs: Pairs) -> dict[int, list[int]]:
    """Masks of single objects yield to masks of classes. Any other choice is the user's."""
    counts = Counter(kind for kinds in pairs.masks.values() for kind in kinds)
    secondary = {kind for kind in counts if names.is_of_instances(" ".join(kind))}
    chosen, contested = {}, []
    for photo, kinds in sorted(pairs.masks.items()):
        if rivals := [kind for kind in kinds if kind not in secondary or secondary == {*counts}]:
            chosen[photo] = kinds[max(rivals, key=counts.__getitem__)]
            contested += [(photo, rivals)] * (len(rivals) > 1)
    if 10 * len(contested) > len(chosen):
        raise _several_kinds(survey.images.name(contested[0][0]), contested[0][1])
    return chosen


def _several_kinds(image: str, kinds: Sequence[Kind]) -> InputError:
    lines = [f"{image} has {len(kinds)} kinds of mask. Choose one:"]
    for kind in kinds:
        flags = [
            f"--segmentation.mask-{field}={shlex.quote(text)}"
            for at, (field, text) in enumerate(zip(Kind._fields, kind, strict=True))
            if text and len({other[at] for other in kinds}) > 1
        ]
        if kind.suffix.endswith("_labelIds"):
            flags.append("--segmentation.classes cityscapes")
        lines += [f"  {' '.join(flags)}"] * bool(flags)
    return InputError("\n".join(lines))


def _note_unpaired(survey: Survey, pairs: Pairs, problems: Problems) -> None:
    """Folders that mostly lack masks, such as a test set's, are left to a summary."""
    tree, name = survey.tree, survey.images.name
    everywhere = Counter(map(tree.folder_of, pairs.photos))
    paired = Counter(map(tree.folder_of, pairs.masks))
    for photo in pairs.photos:
        folder = tree.folder_of(photo)
        if photo not in pairs.masks and 2 * paired[folder] >= everywhere[folder]:
            problems.note(name(photo), "its mask is missing, so it is left out")
    for mask, found in pairs.orphans.items():
        rivals = listing(tree.paths[number] for number in found)
        why = f"it could be the mask of {rivals}" if found else "no image has this mask's name"
        problems.note(name(mask), f"{why}, so it is left out")
