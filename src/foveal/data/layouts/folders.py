"""One folder per class, with or without split folders above them."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from foveal.data.images import SUFFIXES
from foveal.data.samples import ImageFiles, Samples, normal_name
from foveal.data.split_names import SPLIT_NAMES
from foveal.errors import InputError, listing

log = logging.getLogger(__name__)


def read_class_folders(root: Path) -> dict[str, Samples]:
    folders = _subfolders(root)
    split_folders = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    # A class may be called "training"; a split holds classes.
    are_classes = split_folders != folders and not any(map(_subfolders, split_folders))
    if are_classes or not split_folders:
        return {"train": _read_classes(root)}
    if others := [folder.name for folder in folders if folder not in split_folders]:
        log.warning(f"Folders beside the splits of {root} are not used: {listing(others)}.")
    splits = {}
    for folder in split_folders:
        name = SPLIT_NAMES[folder.name.lower()]
        if name in splits:
            raise InputError(f"{root} has two {name} folders. Merge them, or rename one.")
        try:
            splits[name] = _read_classes(folder)
        except InputError:
            # Competitions ship an unlabelled test folder, which is no reason not to train.
            if name != "test" or len(split_folders) == 1:
                raise
            log.warning(f"{folder} has no images in class folders, so it cannot be scored.")
    return splits


def read_image_folders(root: Path) -> dict[str, Samples]:
    """Every image, at any depth. Those under a val or test folder at the top stay apart."""
    paths: dict[str, list[str]] = {}
    for path in find_images(root):
        relative = path.relative_to(root)
        paths.setdefault(SPLIT_NAMES.get(relative.parts[0].lower(), "train"), []).append(
            relative.as_posix()
        )
    if not paths:
        raise InputError(f"{root} holds no images.")
    return {name: Samples.unlabelled(ImageFiles.of(root, found)) for name, found in paths.items()}


def find_images(folder: Path, avoid: Iterable[str] = ()) -> Iterator[Path]:
    """The images below a folder, once each and in a fixed order, following links.

    `avoid` holds the real paths of folders not to enter.
    """
    top = os.path.realpath(folder)
    seen = {top, *avoid}

    def walk(folder: Path) -> Iterator[Path]:
        for entry in _entries(folder):
            if entry.is_symlink():
                target = os.path.realpath(entry.path)
                # What lies below the top is found under its own name; what lies above is a loop.
                within, above = Path(target).is_relative_to(top), Path(top).is_relative_to(target)
                if target in seen or within or above:
                    continue
                seen.add(target)
            if _is_folder(entry):
                yield from walk(Path(entry.path))
            elif _is_image(entry):
                yield Path(entry.path)

    return walk(folder)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _read_classes(root: Path) -> Samples:
    folders = _subfolders(root)
    # A link over to another class must not relabel its images.
    classes = [os.path.realpath(folder) for folder in folders]
    paths, names = [], []
    for folder in folders:
        found = [path.relative_to(root).as_posix() for path in find_images(folder, classes)]
        if not found:
            log.warning(f"The class folder {folder} holds no images and is left out.")
        paths += found
        names += [normal_name(folder.name)] * len(found)
    loose = [entry.name for entry in _entries(root) if _is_image(entry)]
    if not paths:
        holds = "images, but none in a class folder" if loose else "no images"
        raise InputError(
            f"{root} holds {holds}. Put the images of each class in a folder named after it, "
            f"as in {root / 'cat' / '1.jpg'}."
        )
    if loose:
        log.warning(f"Images in {root} outside any class folder are left out: {listing(loose)}.")
    return Samples.named(ImageFiles.of(root, paths), names)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not is_hidden(entry.name)]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: normal_name(entry.name))


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if _is_folder(entry)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(SUFFIXES) and not _is_folder(entry)
