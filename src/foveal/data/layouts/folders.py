"""One folder per class, with or without split folders above them, on disk or in an archive."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from foveal.data.directories import files_in, find_images, is_image_name, subfolders
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.samples import LabelledSamples
from foveal.data.split_names import SPLIT_NAMES, split_named_in
from foveal.data.stores.base import Images
from foveal.data.stores.files import ImageFiles
from foveal.errors import InputError, listing


class Folder(ABC):
    path: Path

    @abstractmethod
    def folders(self) -> Sequence["Folder"]: ...

    @abstractmethod
    def loose_images(self) -> list[str]: ...

    @abstractmethod
    def images_by_folder(self, problems: Problems) -> tuple[Images, dict[str, int]]:
        """The images below each of its folders in turn, and how many each has."""


class DiskFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.path = path

    def folders(self) -> list["DiskFolder"]:
        return [DiskFolder(self.path / name) for name in subfolders(self.path)]

    def loose_images(self) -> list[str]:
        return list(filter(is_image_name, files_in(self.path)))

    def images_by_folder(self, problems: Problems) -> tuple[Images, dict[str, int]]:
        counts = dict.fromkeys(subfolders(self.path), 0)
        # A link over to another class must not relabel its images.
        classes = {os.path.realpath(self.path / name) for name in counts}

        def paths() -> Iterator[str]:
            for name in counts:
                for path in find_images(self.path / name, problems, classes):
                    counts[name] += 1
                    yield f"{name}/{path}"

        return ImageFiles.of(self.path, paths()), counts


def read_class_folders(root: Folder, problems: Problems) -> dict[str, LabelledSamples]:
    names = _split_names(root.folders())
    if not any(names.values()):
        return {"train": _read_classes(root, problems)}
    splits = {}
    for folder, name in names.items():
        if name is None:
            problems.note(folder.path, "it lies beside the split folders, and is not used")
        elif name in splits:
            raise InputError(f"{root.path} has two {name} folders. Merge them, or rename one.")
        else:
            try:
                splits[name] = _read_classes(folder, problems)
            except InputError:
                # Competitions ship an unlabelled test folder, which is no reason not to train.
                if name != "test" or len(names) == 1:
                    raise
                problems.note(folder.path, "it has no images in class folders, so cannot be scored")
    return splits


def _split_names(folders: Sequence[Folder]) -> dict[Folder, str | None]:
    """The split that each folder is; none at all if they are classes."""
    exact = {folder: SPLIT_NAMES.get(folder.path.name.lower()) for folder in folders}
    loose = {folder: split_named_in(folder.path.name) for folder in folders}
    # training_set beside test_set are splits, but not ImageNet's bullet train and test tube.
    named = [name for name in loose.values() if name]
    if "train" in named and len(set(named)) > 1 and 2 * len(named) >= len(folders):
        taken = set(exact.values())
        return {f: exact[f] or (None if name in taken else name) for f, name in loose.items()}
    # A class may be called "training"; a split holds classes.
    are_splits = all(exact.values()) or any(f.folders() for f, name in exact.items() if name)
    return exact if are_splits else {}


def read_image_folders(root: Path, problems: Problems) -> dict[str, LabelledSamples]:
    """Every image, at any depth. Those under a val or test folder at the top stay apart."""
    images = ImageFiles.of(root, find_images(root, problems))
    if not len(images):
        raise InputError(f"{root} holds no images.")
    return unlabelled_splits(images, (path.partition("/")[0] for path in images.paths))


def unlabelled_splits(images: Images, top_folders: Iterator[str]) -> dict[str, LabelledSamples]:
    names = list(dict.fromkeys(SPLIT_NAMES.values()))
    numbers = np.array([names.index(SPLIT_NAMES.get(top.lower(), "train")) for top in top_folders])
    return {
        names[number]: LabelledSamples.unlabelled(images.take(np.flatnonzero(numbers == number)))
        for number in np.unique(numbers)
    }


def _read_classes(root: Folder, problems: Problems) -> LabelledSamples:
    inner = root.folders()
    if len(inner) == 1 and inner[0].path.name == root.path.name and inner[0].folders():
        root = inner[0]  # Unpacking an archive often doubles its folder.
    images, counts = root.images_by_folder(problems)
    loose = root.loose_images()
    if not len(images):
        holds = "images, but none in a class folder" if loose else "no images"
        raise InputError(
            f"{root.path} holds {holds}. Put the images of each class in a folder named after "
            f"it, as in {root.path / 'cat' / '1.jpg'}, or give a table of their labels."
        )
    for name in (name for name, count in counts.items() if not count):
        problems.note(root.path / name, "this class folder holds no images, and is left out")
    if loose:
        problems.note(root.path, f"images outside any class folder are left out: {listing(loose)}")
    filled = {name: count for name, count in counts.items() if count}
    each = LabelledSamples.named(images, [normal_name(name) for name in filled])
    return LabelledSamples(images, np.repeat(each.labels, list(filled.values())), each.classes)
