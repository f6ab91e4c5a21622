"""Zip and tar files that hold class folders, and WebDataset's shards."""

import json
from collections.abc import Sequence
from pathlib import Path

from foveal.data.directories import is_image_name
from foveal.data.images.decode import UNSUPPORTED
from foveal.data.layouts.folders import Folder, read_class_folders, unlabelled_splits
from foveal.data.layouts.shards import find_shards
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.samples import LabelledSamples
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.stores.archives import ArchivedImages, Member, list_members, read_member
from foveal.data.stores.base import Images
from foveal.data.tables.entries import is_named_for_labels
from foveal.errors import InputError

_LABEL_FILES = ("cls", "label", "class", "json")
_LARGEST_LABEL = 2**20


def read_archives(path: Path, labelled: bool, problems: Problems) -> dict[str, LabelledSamples]:
    shards, splits = find_shards(path, (".zip", ".tar")), dict[str, LabelledSamples]()
    for name, archives in shards.items():
        own = _read(archives, labelled, problems)
        if len(shards) > 1 and len(own) > 1:
            raise InputError(f"{archives[0]} has splits of its own. Give it alone to --data.")
        splits |= own if len(shards) == 1 else {name: next(iter(own.values()))}
    return splits


def _read(
    archives: Sequence[Path], labelled: bool, problems: Problems
) -> dict[str, LabelledSamples]:
    members = list(with_progress(list_members(archives, problems), "listing archived files"))
    pictures = [member for member in members if is_image_name(member.name)]
    if not pictures:
        raise InputError(f"{archives[0]} holds no images. If it holds other data, unpack it.")
    for member in members:
        path = archives[member.archive] / member.name
        if member.name.lower().endswith(UNSUPPORTED):
            problems.note(path, "this format is not read; save it as JPEG or PNG")
        elif labelled and path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
            if is_named_for_labels(path) and path.stem.lower() != "metadata":
                raise InputError(f"{path} is a table, which is not read in an archive. Unpack it.")
            problems.note(path, "a table is not read in an archive; to use it, unpack that")
    root = _ArchiveFolder(archives[0], archives, pictures, 0)
    # People zip the folder that holds the data.
    while len(inner := root.folders()) == 1 and not root.loose_images() and inner[0].folders():
        if inner[0].path.name.lower() in SPLIT_NAMES:
            break
        root = inner[0]
    if not labelled:
        tops = (member.name.split("/")[root.depth] for member in pictures)
        return unlabelled_splits(ArchivedImages.of(archives, pictures), tops)
    label_files = {_key(m): m for m in members if m.name.rpartition(".")[2] == "json"}
    label_files |= {_key(m): m for m in members if m.name.rpartition(".")[2] in _LABEL_FILES[:-1]}
    names = [
        _label(archives, label_files.get(_key(member)))
        for member in with_progress(pictures, "reading labels", len(pictures))
    ]
    if not any(names):
        return read_class_folders(root, problems)
    for member in (member for member, name in zip(pictures, names, strict=True) if not name):
        problems.note(f"{archives[member.archive]}/{member.name}", "it has no .cls file beside it")
    splits: dict[str, dict[Member, str]] = {}
    for member, name in zip(pictures, names, strict=True):
        if name:
            top = member.name.split("/")[root.depth].lower()
            splits.setdefault(SPLIT_NAMES.get(top, "train"), {})[member] = name
    return {
        split: LabelledSamples.named(ArchivedImages.of(archives, list(own)), list(own.values()))
        for split, own in splits.items()
    }


def _key(member: Member) -> tuple[int, str, str]:
    """In WebDataset, a sample's files differ only in their extension."""
    folder, _, name = member.name.rpartition("/")
    return member.archive, folder, name.rpartition(".")[0]


def _label(archives: Sequence[Path], file: Member | None) -> str:
    if file is None or file.place.size > _LARGEST_LABEL:
        return ""
    try:
        text = read_member(archives[file.archive], file.place).decode("utf-8-sig")
        if file.name.endswith(".json"):
            record = json.loads(text)
            text = next(str(record[key]) for key in _LABEL_FILES if record.get(key) is not None)
    except (ValueError, AttributeError, StopIteration, RecursionError):
        return ""
    return normal_name(text.strip())


class _ArchiveFolder(Folder):
    def __init__(
        self, path: Path, archives: Sequence[Path], members: Sequence[Member], depth: int
    ) -> None:
        self.path, self.depth, self._archives = path, depth, archives
        self._loose, self._below = list[str](), dict[str, list[Member]]()
        for member in sorted(members, key=lambda member: normal_name(member.name).split("/")):
            name, *deeper = member.name.split("/")[depth:]
            if deeper:
                self._below.setdefault(name, []).append(member)
            else:
                self._loose.append(name)

    def folders(self) -> list["_ArchiveFolder"]:
        return [
            _ArchiveFolder(self.path / name, self._archives, members, self.depth + 1)
            for name, members in self._below.items()
        ]

    def loose_images(self) -> list[str]:
        return self._loose

    def images_by_folder(self, problems: Problems) -> tuple[Images, dict[str, int]]:
        members = [member for members in self._below.values() for member in members]
        counts = {name: len(members) for name, members in self._below.items()}
        return ArchivedImages.of(self._archives, members), counts
