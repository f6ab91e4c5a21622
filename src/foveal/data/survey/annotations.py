"""Tells masks from photos, and files of boxes from tables."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.images.decode import UnreadableImage
from foveal.data.split_names import words_of
from foveal.data.stores.base import Images, Indices
from foveal.data.survey.tree import Folder, Tree
from foveal.errors import listing

T = TypeVar("T")

YOLO, VOC, LABELME = "YOLO", "Pascal VOC", "LabelMe"

_MASK_WORD = re.compile(
    r"mask|annot|label|trimap|matte|truth|^seg|^(gts?|anno?s?|targets?|manual)$"
)
# A class may be called "mask", but hardly this.
_ONLY_FOR_MASKS = re.compile(
    r"(masks|annotations?|labels|trimaps|gt|ground ?truths?|segmentations?)"
)
_MARKS = ("mask", "seg", "gt", "label", "anno", "trimap")
_MARKED = re.compile(rf"(.+?)[-_. ](?:{'|'.join(_MARKS)})|(?:{'|'.join(_MARKS)})s?[-_. ](.+)")
_YOLO_ROW = re.compile(rb"\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4,}\s*(\n|$)")
_BOX_FILES = {
    ".txt": (YOLO, _YOLO_ROW.match),
    ".xml": (VOC, re.compile(rb"<(annotation|bndbox)\b").search),
    ".json": (LABELME, re.compile(rb'"(shapes|objects|bbox)"').search),
}
_BOXY = re.compile(rb'"shape_type"\s*:\s*"(?:rectangle|circle|point|line|linestrip)"')
_COCO = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*\{')
_SAMPLED, _FILES_SAMPLED, _FOLDERS_SAMPLED, _FOLDERS_SEARCHED = 3, 30, 20, 200
# A mask is made of a few flat colours, even after JPEG has rippled their edges.
_COLOURS, _COVERED = 32, 0.85
_MOSTLY = 0.8


@dataclass
class Annotations:
    is_mask: NDArray[np.bool_]
    """For each image."""
    mask_classes: int
    """The most colours that cover a good part of one mask."""
    sidecars: dict[Folder, set[str]]
    """Text files that belong to one image each."""
    box_formats: dict[str, list[bytes]]
    """The formats of those that hold boxes or outlines, each with how some of its files begin."""
    coco_files: list[str]

    @property
    def box_format(self) -> str | None:
        return next(iter(self.box_formats), None)

    @property
    def has_polygons(self) -> bool:
        """Whether more than a few of LabelMe's shapes are ones that a box would describe poorly."""
        text = b"".join(self.box_formats.get(LABELME, ()))
        return len(_BOXY.findall(text)) < _MOSTLY * text.count(b'"points"')

    @property
    def masks(self) -> int:
        return int(np.count_nonzero(self.is_mask))

    @property
    def box_files(self) -> int:
        return sum(map(len, self.sidecars.values())) if self.box_format else 0

    def described(self) -> str:
        """What there is, in words. Empty if there is nothing."""
        found = {
            f"{self.masks:,} segmentation masks": self.masks,
            f"{self.box_files:,} {self.box_format} files of boxes or outlines": self.box_files,
            f"boxes or outlines in COCO's format ({listing(self.coco_files, 3)})": self.coco_files,
        }
        return " and ".join(what for what, is_there in found.items() if is_there)


def find_annotations(tree: Tree, images: Images) -> Annotations:
    """Names make a file a suspect, and a look into a few of its kind decides."""
    is_mask, verdicts = np.zeros(len(tree), np.bool_), dict[str, list[int]]()
    for kind, numbers in _suspects(tree, images):
        seen = verdicts.setdefault(kind, [])
        if len(seen) < _FOLDERS_SAMPLED:
            seen.append(classes := count_mask_classes(images, numbers))
        else:  # Thousands of folders may be laid out alike.
            classes = min(seen)
        is_mask[numbers] |= classes > 0
    sidecars = _sidecars(tree)
    most = max((classes for seen in verdicts.values() for classes in seen), default=0)
    return Annotations(is_mask, most, sidecars, _box_formats(tree, sidecars), _coco_files(tree))


def _suspects(tree: Tree, images: Images) -> Iterator[tuple[str, Indices]]:
    """Sets of images whose names suggest masks, each with the kind of evidence."""
    named = [
        folder
        for folder in tree.folders[1:]
        if folder.end > folder.start
        and (is_named_for_masks(folder.name) or _holds_only_marked(tree, folder))
    ]
    is_named = np.zeros(len(tree), np.bool_)
    for folder in named:
        is_named[folder.start : folder.end] = True
    if named and len(others := np.flatnonzero(~is_named)):
        text = tree.paths.take(others).joined().lower()
        # Among drawings, flat colours say nothing.
        are_photos = not count_mask_classes(images, others)
        has_photos: dict[str, bool] = {}
        for at, folder in enumerate(named):
            numbers, words = np.arange(folder.start, folder.end), " ".join(words_of(folder.name))
            if at < _FOLDERS_SEARCHED and are_photos:  # Later ones go by an earlier namesake.
                stems = (_unmarked(_stem(tree.paths[n])) for n in _some(numbers.tolist()))
                has_photos[words] = all(stem in text for stem in stems)
            if _ONLY_FOR_MASKS.fullmatch(words) or has_photos.get(words):
                yield words, numbers
    for folder in tree.folders:
        if len(numbers := tree.loose(folder)) > 1 and not is_named[numbers[0]]:
            yield from _beside_photos(tree, folder, numbers)


def _holds_only_marked(tree: Tree, folder: Folder) -> bool:
    """Whether all its images have names such as NAME_mask.png."""
    stems = (_stem(tree.paths[number]) for number in range(folder.start, folder.end))
    return not folder.folders and all(map(_MARKED.match, stems))


def _beside_photos(tree: Tree, folder: Folder, numbers: Indices) -> Iterator[tuple[str, Indices]]:
    """NAME_mask.png beside NAME.png, and NAME.png beside NAME.jpg."""
    paths = tree.paths.take(numbers)
    text = paths.joined().replace(folder.prefix, "").lower()
    if not any(mark in text for mark in _MARKS) and text.count(".png") in (0, len(numbers)):
        return
    names = [path.rpartition("/")[2].lower() for path in paths]
    marked = {at: m[1] or m[2] for at, n in enumerate(names) if (m := _MARKED.match(_stem(n)))}
    photos = {_stem(name) for at, name in enumerate(names) if at not in marked}
    photos |= {re.sub(r"[-_. ][a-z]+$|^[a-z]+[-_. ]", "", stem) for stem in photos if marked}
    if paired := [at for at, stem in marked.items() if stem in photos]:
        yield "marked", numbers[paired]
    photos = {_stem(name) for name in names if not name.endswith(".png")}
    if paired := [at for at, n in enumerate(names) if n.endswith(".png") and _stem(n) in photos]:
        yield "png", numbers[paired]


def count_mask_classes(images: Images, numbers: Indices) -> int:
    """The most colours in one of a few of these images, or 0 if they are not masks."""
    most = 0
    for number in _some(numbers.tolist()):
        with suppress(UnreadableImage):
            image = images.open(number).resize((64, 64), Image.Resampling.NEAREST)
            colours = sorted(image.getcolors(64 * 64) or (), reverse=True)
            shares = np.array([count for count, _ in colours]) / 64**2
            is_tinted = np.ptp(np.array(colours[0][1])) > 0
            if shares[:_COLOURS].sum() < _COVERED or (len(colours) == 1 and is_tinted):
                return 0
            most = max(most, int((shares > 0.03).sum()), 1)
    return most


def _sidecars(tree: Tree) -> dict[Folder, set[str]]:
    texts = {
        folder: names
        for folder in tree.folders
        if (names := [name for name in folder.files if name.lower().endswith((*_BOX_FILES,))])
    }
    # A few names are searched for first, which spares most data a pass over all its images.
    tried = [_stem(_stem(n)) for f in _some([*texts], _FOLDERS_SAMPLED) for n in _some(texts[f])]
    text = tree.paths.joined().lower() if tried else ""
    if not any(f"{stem}." in text for stem in tried):
        return {}
    stems = set(map(_stem, tree.paths))
    paired = {
        folder: {name for name in names if _stem(name) in stems or _stem(_stem(name)) in stems}
        for folder, names in texts.items()
    }
    paired = {f: names for f, names in paired.items() if 2 * len(names) >= len(texts[f])}
    # One alone may be a table that happens to share an image's name.
    return paired if sum(map(len, paired.values())) > 1 else {}


def _box_formats(tree: Tree, sidecars: dict[Folder, set[str]]) -> dict[str, list[bytes]]:
    found: dict[str, list[bytes]] = {}
    for suffix, (title, matches) in _BOX_FILES.items():
        files = {f: [n for n in own if n.lower().endswith(suffix)] for f, own in sidecars.items()}
        for folder in _some([folder for folder, own in files.items() if own]):
            for name in _some(sorted(files[folder]), _FILES_SAMPLED):
                opening = opening_of(tree.path_of(folder) / name)
                if matches(opening) or (not opening and title == VOC):  # As in an archive.
                    found.setdefault(title, []).append(opening)
    return found


def _coco_files(tree: Tree) -> list[str]:
    names = (f.prefix + n for f in tree.folders for n in f.files if n.lower().endswith(".json"))
    return [n for n in islice(names, _FOLDERS_SAMPLED) if _COCO.search(opening_of(tree.root / n))]


def opening_of(path: Path) -> bytes:
    """The first bytes of a text file, whether in UTF-8 or UTF-16. Empty if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(2**16).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    return b""


def is_named_for_masks(name: str) -> bool:
    return any(map(_MASK_WORD.search, words_of(name)))


def _stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return (name.rpartition(".")[0] or name).lower()


def _unmarked(stem: str) -> str:
    match = _MARKED.match(stem)
    return match[1] or match[2] if match else re.sub(r"[-_.][a-z]+\d?$", "", stem)


def _some(items: Sequence[T], count: int = _SAMPLED) -> Sequence[T]:
    return items[:: max(1, len(items) // count)][:count]
