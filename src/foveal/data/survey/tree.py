"""The folders, images and other files below a path, on disk or in archives."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from foveal.data.directories import FILE, FOLDER, LINK, Listing, list_folder
from foveal.data.images.decode import SUFFIXES
from foveal.data.names import Names, is_hidden
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.split_names import splits_of_folders
from foveal.data.stores.base import Indices
from foveal.data.threads import Threads
from foveal.errors import InputError

# In an archive, whose names can be of any length, deeper folders are not told apart.
_LEVELS = 16

_Listing: TypeAlias = Listing | OSError


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@dataclass(eq=False, slots=True)
class Folder:
    """Images are numbered depth first, so those at any depth below a folder are start to end."""

    name: str
    prefix: str
    """Its path from the top, with a final slash. Empty for the top."""
    parent: "Folder | None"
    start: int
    end: int = 0
    folders: list["Folder"] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """The names of its files that are not images."""
    split: str | None = None
    """The split that it is named for."""
    within: str | None = None
    """The split that its images are in, by its own name or one above. Held-out ones prevail."""


class Link(NamedTuple):
    folder: Folder
    """Where it lies."""
    target: Path
    start: int
    end: int


class Tree:
    """Built by `on_disk` or `of_paths`."""

    def __init__(self, root: Path) -> None:
        self.root, self.top = root, Folder(root.name, "", None, 0)
        self.folders = [self.top]
        """Each before those inside it."""
        self.links: list[Link] = []
        self.digests: dict[str, str] = {}
        """Those that the folders' listings came with, by path. Empty where there was none."""
        self.problems = Problems()
        self.paths = Names.of(())
        """Of the images, from the root."""
        self._count, self._runs = 0, dict[Folder, list[range]]()

    @classmethod
    def on_disk(cls, root: Path, enters: Callable[[str], bool] | None = None) -> Self:
        """Follows links. `enters` chooses among the folders at the top, by their names."""
        tree = cls(root)
        with Threads() as threads:
            return tree._finish(tree._walk(enters, threads))

    @classmethod
    def of_paths(cls, root: Path, paths: Sequence[str]) -> Self:
        """The paths must be sorted part by part, so that each folder's lie together."""
        tree = cls(root)
        return tree._finish(tree._insert(paths))

    def __len__(self) -> int:
        return len(self.paths)

    def path_of(self, folder: Folder) -> Path:
        return self.root / folder.prefix

    def loose(self, folder: Folder) -> Indices:
        """The images that lie in the folder itself."""
        runs = self._runs.get(folder) or [range(0)]
        return np.concatenate([np.arange(run.start, run.stop) for run in runs])

    def below(self, folder: Folder, avoid: Iterable[Folder] = ()) -> Indices:
        """The images at any depth, once each, and none through a link to a folder to `avoid`."""
        is_kept = np.ones(folder.end - folder.start, np.bool_)
        first, last = np.searchsorted(self._link_starts, [folder.start, folder.end])
        links = [link for link in self.links[first:last] if self.holds(folder, link.folder)]
        if links:
            real, seen = self._real(folder), set(map(self._real, avoid))
            for link in links:
                if link.target in seen or lies_in(link.target, real):
                    is_kept[link.start - folder.start : link.end - folder.start] = False
                seen.add(link.target)
        return folder.start + np.flatnonzero(is_kept)

    @staticmethod
    def holds(folder: Folder, other: Folder) -> bool:
        return other.prefix.startswith(folder.prefix)

    @cached_property
    def splits(self) -> dict[str, Indices]:
        """The images that their folders' names put in a split."""
        runs: dict[str, list[Indices]] = {}
        for folder in self._runs:
            if folder.within:
                runs.setdefault(folder.within, []).append(self.loose(folder))
        return {split: np.sort(np.concatenate(own)) for split, own in runs.items()}

    def folder_of(self, number: int) -> Folder:
        starts, folders = self._owners
        return folders[np.searchsorted(starts, number, "right") - 1]

    @cached_property
    def _owners(self) -> tuple[Indices, list[Folder]]:
        owners = {run.start: folder for folder, runs in self._runs.items() for run in runs}
        return np.array(starts := sorted(owners), np.int64), [owners[start] for start in starts]

    @cached_property
    def _link_starts(self) -> Indices:
        return np.array([link.start for link in self.links], np.int64)

    @cached_property
    def _reals(self) -> dict[Folder, Path]:
        return {}

    def _real(self, folder: Folder) -> Path:
        if folder not in self._reals:
            self._reals[folder] = Path(os.path.realpath(self.path_of(folder)))
        return self._reals[folder]

    def _finish(self, batches: Iterator[list[str]]) -> Self:
        self.paths = Names.of_batches(with_progress(batches, "finding images", size=len))
        self.links.sort(key=lambda link: link.start)
        for folder in self.folders:
            named = splits_of_folders({f.name: bool(f.folders) for f in folder.folders})
            for inner in folder.folders:
                inner.split = named.get(inner.name)
                is_held = inner.split not in (None, "train")
                inner.within = inner.split if is_held else folder.within or inner.split
        return self

    def _add_folder(self, parent: Folder, name: str) -> Folder:
        folder = Folder(name, f"{parent.prefix}{name}/", parent, self._count, self._count)
        parent.folders.append(folder)
        self.folders.append(folder)
        return folder

    def _add_files(self, folder: Folder, names: list[str], prefix: str) -> list[str]:
        """Returns the paths of the images among them."""
        images = [prefix + name for name in names if name.lower().endswith(SUFFIXES)]
        if len(images) < len(names):
            folder.files += (name for name in names if not is_image_name(name))
        if images:
            self._runs.setdefault(folder, []).append(range(self._count, self._count + len(images)))
            self._count += len(images)
        return images

    def _walk(self, enters: Callable[[str], bool] | None, threads: Threads) -> Iterator[list[str]]:
        # A stack, because folders can be nested deeper than Python can recurse. Each has its real
        # path, and the targets already entered since the outermost link above it.
        top = self._entries(self.top, _listing(self.root), threads, enters)
        stack = [(self.top, top, self._real(self.top), set[Path]())]
        while stack:
            folder, entries, real, entered = stack[-1]
            for kind, names, listing in entries:
                target, start = real / names[0], self._count
                if kind == LINK:
                    target = Path(os.path.realpath(target))
                if listing is None and not (enters and kind != FILE and os.path.isdir(target)):  # noqa: PTH112
                    yield self._add_files(folder, names, folder.prefix)
                    if kind == LINK and self._count > start:
                        self.links.append(Link(folder, target, start, self._count))
                    continue
                is_loop = kind == LINK and (
                    target in entered or any(above[2].is_relative_to(target) for above in stack)
                )
                if listing is not None and not is_loop:
                    if kind == LINK:
                        entered = entered or set()
                        entered.add(target)
                    inner = self._add_folder(folder, names[0])
                    stack.append((inner, self._entries(inner, listing, threads), target, entered))
                    break
            else:
                folder.end = self._count
                stack.pop()
                if folder.parent and real != stack[-1][2] / folder.name:
                    self.links.append(Link(folder.parent, real, folder.start, folder.end))

    def _entries(
        self,
        folder: Folder,
        listing: _Listing,
        threads: Threads,
        enters: Callable[[str], bool] | None = None,
    ) -> Iterator[tuple[str, list[str], _Listing | None]]:
        """Runs of files, and folders and links one at a time, each to enter with its listing."""
        path = self.path_of(folder)
        if isinstance(listing, OSError):
            if folder.parent is None:
                raise InputError(f"{self.root} cannot be listed: {listing.strerror}.") from listing
            self.problems.note(path, f"it cannot be listed: {listing.strerror}")
            self.digests[str(path)] = ""  # It may be listed later, with no change to its times.
            return
        if listing.digest:
            self.digests[str(path)] = listing.digest

        def look(kind: str, name: str) -> _Listing | None:
            is_folder = kind == FOLDER or os.path.isdir(path / name)  # noqa: PTH112
            return _listing(path / name) if is_folder and (not enters or enters(name)) else None

        for kind, names in listing.runs:
            if kind == FILE:
                yield kind, names, None
            else:
                found = threads.map(partial(look, kind), names)
                yield from ((kind, [name], own) for name, own in zip(names, found, strict=True))

    def _insert(self, paths: Sequence[str]) -> Iterator[list[str]]:
        shared = os.path.commonprefix(paths).split("/")[:-1]  # noqa: RUF071
        skipped, stack = max(0, len(shared) - _LEVELS // 2), [self.top]
        self.root = self.root.joinpath(*shared[:skipped])
        for above, run in groupby(paths, lambda path: path.rpartition("/")[0]):
            parts = above.split("/")[skipped : skipped + _LEVELS] if above else []
            while [folder.name for folder in stack[1:]] != parts[: len(stack) - 1]:
                stack.pop()
            for name in parts[len(stack) - 1 :]:
                stack.append(self._add_folder(stack[-1], name))
            names = [path.rpartition("/")[2] for path in run]
            yield self._add_files(stack[-1], names, above and f"{above}/")
            for folder in stack:
                folder.end = self._count


def _listing(folder: Path) -> _Listing:
    try:
        return list_folder(folder)
    except OSError as error:
        return error


def lies_in(path: Path, folder: Path) -> bool:
    """Whether a walk of the folder finds the path under its own name."""
    return path.is_relative_to(folder) and not any(map(is_hidden, path.relative_to(folder).parts))
