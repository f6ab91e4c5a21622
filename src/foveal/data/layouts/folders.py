"""One folder per class, with or without split folders above them, on disk or in an archive."""

import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from foveal.data.layouts.folder_names import are_parts, are_serial
from foveal.data.layouts.reading import Part, Rank, Reading
from foveal.data.names import normal_name
from foveal.data.samples import LabelledSamples
from foveal.data.split_names import SPLIT_NAMES, SUBMISSION, is_generic, is_never_a_class
from foveal.data.survey.annotations import is_named_for_masks
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Folder
from foveal.errors import InputError, listing

FOLDERS, ALL_FOLDERS = "folders", "all-folders"
"""Values of --layout. The second asks no questions: each folder is a class, each image a sample."""

_INNER_FOLDERS = r"([^/]+)/[^/]+$"
_DOMINANT = 0.9
_MOST_STRAYS = 2
_MOST_MASK_CLASSES = 3  # An object, its border and the background.


def class_folders(survey: Survey) -> Iterator[Reading[LabelledSamples]]:
    """One reading, or one for each of several data sets that lie side by side."""
    if survey.is_file:
        return
    top = _unwrapped(survey, survey.tree.top)
    sets = [] if _splits_in(top) else [_unwrapped(survey, f) for f in _filled(survey, top)]
    sets = [each for each in sets if any(f.split == "train" and f.folders for f in each.folders)]
    for root in sets or [top]:
        flag = f"--data {shlex.quote(str(survey.tree.path_of(root)))}"
        source = f"the folders in {root.prefix}" if len(sets) > 1 else "the class folders"
        flag = flag if len(sets) > 1 else f"--layout {FOLDERS}"
        reading = Reading[LabelledSamples]("folders", source, flag, (Rank.FOLDERS,))
        yield from _read(survey, root, reading)


def has_class_folders(survey: Survey) -> bool:
    """Whether there are folders that look like classes, and not like batches."""
    found = (part.samples.classes for each in class_folders(survey) for part in each.parts.values())
    return any(len(names) > 1 and not are_parts(names) for names in found)


def all_folders(survey: Survey, labelled: bool) -> Reading[LabelledSamples]:
    reading = Reading[LabelledSamples](
        "folders", "the folders", f"--layout {ALL_FOLDERS}", (Rank.FOLDERS,), is_final=True
    )
    top, tree = survey.tree.top, survey.tree
    if not labelled:
        numbers = tree.below(top)
        whole = Part(LabelledSamples.unlabelled(survey.select(numbers, top)), numbers)
        reading.parts["train"] = whole
        splits = ((SPLIT_NAMES.get(f.name.lower(), "train"), tree.below(f)) for f in top.folders)
        reading.hold_out(dict(splits), "")
        return reading
    top = _only_folder_of(top)
    named = {f.split: f for f in reversed(top.folders) if f.split and f.folders}
    for split, root in (named or {"train": top}).items():
        root = _only_folder_of(root) if [f.name for f in root.folders] == [root.name] else root
        classes = {folder: tree.below(folder, root.folders) for folder in root.folders}
        if classes := {folder: numbers for folder, numbers in classes.items() if len(numbers)}:
            reading.parts[split] = _labelled(survey, root, classes)
    return reading


def unlabelled_folders(survey: Survey) -> Iterator[Reading[LabelledSamples]]:
    """Every photo, at any depth."""
    if not survey.is_file and len(numbers := survey.photos(survey.tree.top)):
        part = Part(LabelledSamples.unlabelled(survey.select(numbers, survey.tree.top)), numbers)
        flag = f"--layout {FOLDERS}"
        yield Reading("folders", "the folders", flag, (Rank.FOLDERS,), {"train": part})


def _only_folder_of(folder: Folder) -> Folder:
    """Goes down while there is one folder, which holds others and is no split of its own."""
    while len(folder.folders) == 1 and (inner := folder.folders[0]).folders:
        if inner.split not in (None, folder.split):
            break
        folder = inner
    return folder


def _read(
    survey: Survey, top: Folder, reading: Reading[LabelledSamples]
) -> Iterator[Reading[LabelledSamples]]:
    named = _splits_in(top)
    reading.has_splits = "train" in named
    # Without a train folder, the classes may lie beside the held-out ones.
    has_rest = not named or any(not f.split for f in _filled(survey, top))
    roots = ({"train": [top]} if has_rest else {}) | named
    known: set[str] = set()
    for split in sorted(roots.keys() - {SUBMISSION}, key=lambda split: split != "train"):
        root, *twins = sorted(roots[split], key=lambda f: f.name.lower() not in SPLIT_NAMES)
        if twins and twins[0].name.lower() in SPLIT_NAMES:
            path = survey.tree.path_of(top)
            refusal = InputError(f"{path} has two {split} folders. Merge them, or rename one.")
            reading.refusals[split] = refusal
            continue
        root = _unwrapped(survey, root, known) if root is not top else root
        classes = _classes(survey, root, reading, split)
        names = [folder.name for folder in classes]
        is_flat = len(names) == 1 and is_generic(names[0]) and names[0] not in known
        if not classes or is_flat:
            reading.refusals[split] = _no_classes(survey, root)
            continue
        reading.parts[split] = _labelled(survey, root, classes)
        if split != "train":
            continue
        if _are_places(names) or _are_annotated_parts(survey, classes, roots.get("val", ())):
            reading.is_weak = reading.is_doubtful = True
        else:
            known, reading.is_weak = set(names), are_serial(names)
            _mind_inner_folders(survey, root, [*classes], reading)
            _mind_dominant_folder(survey, classes, reading)
    yield reading


def _splits_in(folder: Folder) -> dict[str, list[Folder]]:
    named: dict[str, list[Folder]] = {}
    for inner in folder.folders:
        if inner.split and (inner.end > inner.start or inner.split == "train"):
            named.setdefault(inner.split, []).append(inner)
    return named


def _filled(survey: Survey, folder: Folder) -> dict[Folder, int]:
    """The folders in it that hold photos, and how many."""
    is_mask = survey.annotations.is_mask
    counts = {
        f: f.end - f.start - np.count_nonzero(is_mask[f.start : f.end]) for f in folder.folders
    }
    return {inner: int(count) for inner, count in counts.items() if count}


def _unwrapped(survey: Survey, folder: Folder, classes: set[str] | None = None) -> Folder:
    """Goes down through folders that only wrap the data, but not into one of these classes."""
    while (filled := _filled(survey, folder)) and (classes is not None or not _splits_in(folder)):
        inner = max(filled, key=lambda f: (bool(f.folders), filled[f]))
        below = _filled(survey, inner)
        if not below or inner.name in (classes or ()) or (inner.split and len(filled) > 1):
            break
        holds_copy = len({f.name for f in below} & {f.name for f in filled}) > 1
        # A class may have subfolders, but then it has peers.
        if len(filled) > 1 and (holds_copy or len(below) < 2 or not _is_wrapper(inner, filled)):
            break
        folder = inner
    return folder


def _is_wrapper(folder: Folder, filled: dict[Folder, int]) -> bool:
    """Whether it holds the classes, and the folders beside it only stray images."""
    inner = {f.name for f in folder.folders}
    # "original" is a class beside "fake", but not beside a folder with the same folders in it.
    has_twin = any(f.name in inner for peer in filled if peer is not folder for f in peer.folders)
    is_place = is_generic if has_twin else is_never_a_class
    peers = sum(count for f, count in filled.items() if f is not folder and not is_place(f.name))
    are_few = peers <= min(_MOST_STRAYS, (1 - _DOMINANT) * filled[folder])
    return is_place(folder.name) or not peers or (are_few and _may_be_classes([*inner]))


def _may_be_classes(names: Sequence[str]) -> bool:
    """Unlike dates and batches."""
    return not are_serial(names) or all(len(name) <= 3 for name in names)


def _classes(
    survey: Survey, root: Folder, reading: Reading[LabelledSamples], split: str
) -> dict[Folder, np.ndarray]:
    names, classes = {folder.name for folder in root.folders}, {}
    for folder in root.folders:
        # Unpacking may leave a second copy of the classes beside them.
        is_copy = len(names & {inner.name for inner in folder.folders} - {folder.name}) > 1
        if is_copy or (folder.split not in (None, "train") and split == "train"):
            continue
        if len(numbers := survey.photos(folder, root.folders)):
            classes[folder] = numbers
    for folder in root.folders if len(classes) > 1 else ():
        if folder.end == folder.start and not folder.folders and not folder.files:
            reason = "this class folder holds no images, and is left out"
            reading.problems.note(survey.tree.path_of(folder), reason)
    return classes


def _labelled(
    survey: Survey, root: Folder, classes: dict[Folder, np.ndarray]
) -> Part[LabelledSamples]:
    numbers = np.concatenate([*classes.values()])
    images = survey.select(numbers, root)
    each = LabelledSamples.named(images, [normal_name(folder.name) for folder in classes])
    labels = np.repeat(each.labels, [len(own) for own in classes.values()])
    return Part(LabelledSamples(images, labels, each.classes), numbers)


def _are_places(names: Sequence[str]) -> bool:
    """Whether they are only such names as images_01 and images_02, or jpg and segmentations."""
    others = [name for name in names if not is_never_a_class(name)]
    return len(names) > max(1, len(others)) and all(map(is_named_for_masks, others))


def _are_annotated_parts(
    survey: Survey, classes: dict[Folder, np.ndarray], val: Sequence[Folder]
) -> bool:
    """Whether the labels are masks or boxes, and the folders only cities, tiles or patients."""
    found, names = survey.annotations, [folder.name for folder in classes]
    photos = len(survey.tree) - found.masks
    if 2 * max(found.masks, found.box_files) < photos:
        return False
    others = {inner.name for folder in val for inner in folder.folders}
    return (
        are_parts(names)
        or found.mask_classes > _MOST_MASK_CLASSES
        or all(len(numbers) == 1 for numbers in classes.values())
        or (len(others) > 0 and not others & {*names})
    )


def _mind_inner_folders(
    survey: Survey, root: Folder, classes: Sequence[Folder], reading: Reading[LabelledSamples]
) -> None:
    """Where every class has the same subfolders, those may be the classes."""
    inner = [{f.name for f in _filled(survey, folder) if not f.split} for folder in classes]
    shared, flag = (
        sorted(set.intersection(*inner)),
        f"--label-pattern {shlex.quote(_INNER_FOLDERS)}",
    )
    is_index = (  # As in a/abbey and b/bar.
        len(f.name) == 1 and own and all(n[0] == f.name and n[1:2].isalpha() for n in own)
        for f, own in zip(classes, inner, strict=True)
    )
    if len(classes) > 1 and all(is_index):
        reading.alternatives[f"the folders inside those, {listing(sorted(inner[0]))}"] = flag
    elif len(classes) > 1 and len(shared) > 1 and not are_parts(shared):
        if are_parts([folder.name for folder in classes]):
            reading.alternatives[f"the folders inside those, {listing(shared)}"] = flag
        else:
            how = f"each class has the folders {listing(shared)}. If those are the classes: {flag}"
            reading.problems.tell(survey.tree.path_of(root), how)


def _mind_dominant_folder(
    survey: Survey, classes: dict[Folder, np.ndarray], reading: Reading[LabelledSamples]
) -> None:
    """A folder with nearly all the images, in named subfolders, is a class or holds the classes."""
    largest = max(classes, key=lambda folder: len(classes[folder]))
    names = [folder.name for folder in _filled(survey, largest)]
    is_dominant = len(classes[largest]) >= _DOMINANT * sum(map(len, classes.values()))
    if len(classes) > 1 and is_dominant and len(names) > 2 and _may_be_classes(names):
        flag = f"--data {shlex.quote(str(survey.tree.path_of(largest)))}"
        reading.alternatives[f"the folders in {largest.prefix}"] = flag


def _no_classes(survey: Survey, root: Folder) -> InputError:
    path = survey.tree.path_of(root)
    holds = "images, but none in a class folder" if root.end > root.start else "no images"
    return InputError(
        f"{path} holds {holds}. Put the images of each class in a folder named after it, as in "
        f"{path / 'cat' / '1.jpg'}, or give a table of their labels."
    )
