"""One listing of the data, with what every layout asks of it."""

import os
import re
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from foveal.data import disk_cache
from foveal.data.names import NameIndex, folded
from foveal.data.stores.base import Images, Indices
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.annotations import Annotations, find_annotations
from foveal.data.survey.tree import Folder, Tree, is_image_name

T = TypeVar("T")

_PROSE = re.compile(r"readme|licen[cs]e|copying|citation|changelog|requirements", re.IGNORECASE)
_SUSPECTS_HEADER = re.compile(rb"[^\n]*path[^\n]*finding[^\n]*duplicate_of")
_RUN_FILES = {"recipe.toml", "data.json"}


class File(NamedTuple):
    """A file that is not an image."""

    path: Path
    folder: Folder


def lists_suspects(path: Path) -> bool:
    """Whether it is a table of `check --deep`, whose columns would pass for labels and splits."""
    if path.suffix.lower() == ".csv" and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return _SUSPECTS_HEADER.match(file.read(256).replace(b"\0", b"")) is not None
    return False


class Survey:
    """Lists a folder when it is first asked about it. Of a single file, it holds only that."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_file = path, not path.is_dir()
        self.began = time.time()
        self.consulted: set[str] = set()
        """The images that were looked into, and whatever was looked for outside the listing."""
        self.others: list[Survey] = []
        """Those of the folders around it that were looked into."""
        self._outside: dict[str, int] = {}
        self._remembered: dict[tuple[Any, ...], Any] = {}

    @classmethod
    def of_tree(cls, tree: Tree, images: Images | None = None) -> Self:
        """`images` are the tree's, in its order, if they are not files on disk."""
        survey = cls(tree.root)
        survey.is_file, survey.tree = False, tree
        if images is not None:
            survey.images = images
        return survey

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes its own listing."""
        return type(self), (self.path,)

    @cached_property
    def tree(self) -> Tree:
        if self.is_file:
            return Tree.of_paths(self.path.parent, [self.path.name])
        return Tree.on_disk(self.path)

    @cached_property
    def images(self) -> Images:
        return ImageFiles(self.tree.root, self.tree.paths, self.consulted)

    @cached_property
    def annotations(self) -> Annotations:
        return find_annotations(self.tree, self.images)

    def remembered(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, made once for all the tasks that look at this data."""
        if (key := (make, *arguments)) not in self._remembered:
            self._remembered[key] = make(self, *arguments)
        return self._remembered[key]  # type: ignore[no-any-return]

    def inputs(self) -> Iterator[str]:
        """The folders and files on which anything that was asked so far may depend."""
        yield str(self.path)
        yield from self.consulted
        for folder in self._listed:
            yield (path := str(self.tree.path_of(folder)))
            yield from (f"{path}/{name}" for name in folder.files)
        for other in self.others:
            yield from other.inputs()

    def digests(self) -> Iterator[tuple[str, str]]:
        """The folders among the inputs whose changes show only in a listing's digest."""
        if self._listed:
            yield from self.tree.digests.items()
        for other in self.others:
            yield from other.digests()

    @property
    def is_large(self) -> bool:
        """Whether it has listed many images."""
        return bool(self._listed) and len(self.tree) >= disk_cache.MANY

    @property
    def _listed(self) -> list[Folder]:
        return self.tree.folders if "tree" in vars(self) and not self.is_file else []

    def files(self, suffixes: tuple[str, ...]) -> Iterator[File]:
        """The files of these kinds, other than an image's boxes, a README or foveal's own."""
        run = None
        for folder in self.tree.folders:
            if folder.parent and folder.files and _RUN_FILES.issubset(folder.files):
                run = folder
            if run and self.tree.holds(run, folder):
                continue
            boxes = self.annotations.sidecars.get(folder, ()) if folder.files else ()
            for name in folder.files:
                is_wanted = name.lower().endswith(suffixes) and name not in boxes
                if is_wanted and (self.is_file or not _PROSE.match(name)):
                    path = self.tree.path_of(folder) / name
                    if self.is_file or not lists_suspects(path):
                        yield File(path, folder)

    def photos(self, folder: Folder, avoid: Iterable[Folder] = ()) -> Indices:
        """The images below a folder, once each and without the masks."""
        numbers = self.tree.below(folder, avoid)
        return numbers[~self.annotations.is_mask[numbers]]

    def select(self, numbers: Indices, root: Folder) -> Images:
        """These images. On disk they are named from `root`, which a run's fingerprint records."""
        images = self.images.take(numbers)
        if not isinstance(images, ImageFiles):
            return images
        return ImageFiles(self.tree.path_of(root), images.paths.without_prefix(root.prefix))

    def named(self, name: str) -> list[int]:
        """The images of this name, in any letter case, and with any suffix if it has none."""
        found: list[int] = self.namesakes(name).tolist()
        if not is_image_name(name):
            return found
        return [n for n in found if folded(self.tree.paths[n]).endswith(folded(name))]

    def namesakes(self, name: str) -> Indices:
        """The images of this name, whatever their suffix."""
        return self._by_stem.find(folded(name.rpartition(".")[0] if is_image_name(name) else name))

    def numbers_of(self, images: Images) -> Indices:
        """Each image's number. Files outside the survey get later ones, and others -1."""
        if not isinstance(images, ImageFiles):
            return np.full(len(images), -1)
        return self.numbers_at(images.root, images.paths)

    def numbers_at(self, root: Path, paths: Iterable[str]) -> Indices:
        start, top = os.path.abspath(root), os.path.join(os.path.abspath(self.tree.root), "")  # noqa: PTH100, PTH118
        inner = [os.path.normpath(os.path.join(start, p)).removeprefix(top) for p in paths]  # noqa: PTH118
        numbers = self._by_path.find_each(path.replace(os.sep, "/") for path in inner)
        for at in np.flatnonzero(numbers < 0).tolist():
            numbers[at] = self._outside.setdefault(inner[at], len(self.tree) + len(self._outside))
        return numbers

    @cached_property
    def folder_names(self) -> set[str]:
        return {folded(folder.name) for folder in self.tree.folders[1:]}

    @cached_property
    def _by_stem(self) -> NameIndex:
        return NameIndex(folded(p[p.rfind("/") + 1 : p.rfind(".")]) for p in self.tree.paths)

    @cached_property
    def _by_path(self) -> NameIndex:
        return NameIndex(self.tree.paths)
