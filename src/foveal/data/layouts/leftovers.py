"""Counts every image and label file that the chosen reading does not use, and says why."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.data.images.decode import UNSUPPORTED
from foveal.data.layouts.reading import Reading
from foveal.data.problems import Problem, Problems
from foveal.data.split_names import SUBMISSION, split_named_in
from foveal.data.stores.base import Indices
from foveal.data.survey.survey import File, Survey
from foveal.data.survey.tree import Folder, lies_in
from foveal.data.tables.read import TABLE_SUFFIXES
from foveal.errors import counted, first_line, listing

PACKED = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")
_CONTAINERS = (".zip", ".tar", ".parquet", ".npz", ".npy", ".h5", ".hdf5", ".tfrecord", ".tfrec")
_LABEL_FILES = (*TABLE_SUFFIXES, ".json", ".xml", ".mat", ".numbers")
_NAMED_ONE_BY_ONE = 3


def leftovers(survey: Survey, best: Reading[Any], readings: Sequence[Reading[Any]]) -> Problems:
    if survey.is_file:
        return Problems()
    is_left = _unexplained(survey, best)
    masks = is_left & survey.annotations.is_mask
    return Problems(
        [
            *survey.tree.problems,
            *_images(survey, is_left & ~masks, best),
            *_masks(survey, np.flatnonzero(masks)),
            *_sidecars(survey, best),
            *_files(survey, best, readings),
        ]
    )


def _unexplained(survey: Survey, best: Reading[Any]) -> NDArray[np.bool_]:
    """The images that are neither samples, nor links to others, nor named in a problem."""
    tree, is_left = survey.tree, np.ones(len(survey.tree), np.bool_)
    for numbers in (best.masks, *(part.numbers for part in best.parts.values())):
        is_left[numbers[(numbers >= 0) & (numbers < len(tree))]] = False
    if is_left.any() and tree.links:
        real = tree.root.resolve()
        for link in tree.links:
            if is_left[link.start : link.end].any() and lies_in(link.target, real):
                is_left[link.start : link.end] = False
    if is_left.any() and best.problems:
        named = survey.numbers_at(Path(), (problem.path for problem in best.problems))
        is_left[named[named < len(tree)]] = False
    return is_left


def _images(survey: Survey, is_left: NDArray[np.bool_], best: Reading[Any]) -> Iterator[Problem]:
    """One line for each folder at the top or split folder, or for the one below that holds all."""
    groups: dict[Folder, list[Indices]] = {}
    for folder in survey.tree.folders if is_left.any() else ():
        numbers = survey.tree.loose(folder)
        if len(numbers := numbers[is_left[numbers]]):
            # The many folders of a split share a line.
            while folder.parent and folder.parent.parent and not folder.split:
                folder = folder.parent
            groups.setdefault(folder, []).append(numbers)
    if len(groups) > 20:
        groups = {survey.tree.top: [numbers for own in groups.values() for numbers in own]}
    for folder, own in groups.items():
        numbers = np.sort(np.concatenate(own))
        if folder.within == SUBMISSION:
            why = "being there to be predicted"
        elif folder.within in ("val", "test") and folder.within not in best.parts:
            why = f"being {folder.within} images without labels of the training classes"
            if _may_be_class(folder):
                why += " (if it is a class, give --layout all-folders)"
        else:
            why = f"having no place in {best.source}"
        names = ", ".join(survey.tree.paths[n].removeprefix(folder.prefix) for n in numbers[:3])
        more = f" and {len(numbers) - 3:,} more" * (len(numbers) > 3)
        what = f"{_counted(len(numbers), 'image')} left out for {why}: {names}{more}"
        yield Problem(str(survey.tree.path_of(folder)), what)


def _may_be_class(folder: Folder) -> bool:
    """Whether it is flat, like two or more folders beside it that are no splits."""
    peers = folder.parent.folders if folder.parent else []
    flat = [f for f in peers if not f.split and not f.folders and f.end > f.start]
    return not folder.folders and len(flat) > 1


def _masks(survey: Survey, numbers: Indices) -> Iterator[Problem]:
    if len(numbers):
        first = survey.tree.paths[numbers[0]]
        yield Problem(
            str(survey.path), f"{_counted(len(numbers), 'mask')} left out, such as {first}"
        )


def _sidecars(survey: Survey, best: Reading[Any]) -> Iterator[Problem]:
    found = survey.annotations
    unused = {
        folder: [name for name in names if survey.tree.path_of(folder) / name not in best.files]
        for folder, names in found.sidecars.items()
    }
    if count := sum(map(len, unused.values())):
        folder, names = next(pair for pair in unused.items() if pair[1])
        what = f"{found.box_format} file" if found.box_format else "file"
        why = f"not used, one to an image, such as {folder.prefix}{min(names)}"
        yield Problem(str(survey.path), f"{_counted(count, what)} {why}")


def _files(
    survey: Survey, best: Reading[Any], readings: Sequence[Reading[Any]]
) -> Iterator[Problem]:
    named, groups = {problem.path for problem in best.problems}, dict[str, list[File]]()
    for file in survey.files((*_LABEL_FILES, *_CONTAINERS, *PACKED, *UNSUPPORTED)):
        if file.path not in best.files and str(file.path) not in named:
            groups.setdefault(_why_unused(file.path, best, readings), []).append(file)
    for why, files in groups.items():
        if len(files) <= _NAMED_ONE_BY_ONE:
            yield from (Problem(str(file.path), f"it is not used: {why}") for file in files)
        else:
            names = listing((file.folder.prefix + file.path.name for file in files), 3)
            yield Problem(str(survey.path), f"{len(files):,} files are not used ({names}): {why}")


def _why_unused(path: Path, best: Reading[Any], readings: Sequence[Reading[Any]]) -> str:
    name = path.name.lower()
    if name.endswith(UNSUPPORTED):
        return "this format is not read; save it as JPEG or PNG"
    if name.endswith(PACKED):
        return "a compressed archive is read only once it is unpacked"
    if split_named_in(path.stem) == SUBMISSION:
        return "it looks like a sample submission, whose labels are placeholders"
    for reading in (reading for reading in readings if path in reading.files):
        if refusal := reading.refusals.get(reading.files[path]):
            cause = first_line(refusal).rstrip(".").replace(str(path), "it")
            return cause[0].lower() + cause[1:]
        if reading.train and reading.files[path] == "train":
            return (
                f"the labels are those of {best.source}; to use this instead, give {reading.flag}"
            )
    if name.endswith(_CONTAINERS):
        return f"the images are those of {best.source}"
    return f"the labels are those of {best.source}"


def _counted(count: int, noun: str) -> str:
    return counted(count, f"{noun} is", f"{noun}s are")
