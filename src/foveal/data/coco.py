"""One COCO file of instances, as annotation tools write it, and the shapes that it holds."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import ExifTags

from foveal.data.images.decode import SIDEWAYS, UnreadableImage, opening
from foveal.data.images.masks import CocoMask, coco_fault
from foveal.data.limits import TABLE_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.split_names import split_named_in
from foveal.errors import InputError, listing
from foveal.files import read_json

_INSTANCES = ("annotations/instances*.json", "instances*.json", "*/_annotations.coco.json")
_OUTLINE = re.compile(rb'"segmentation"\s*:[\s\[]*[-\d{"]')


class CocoImage(NamedTuple):
    id: str
    file: str
    size: tuple[int, int] | None
    """Height and width, where the file records them."""


class Instance(NamedTuple):
    """An annotation, with the image and the category that it names."""

    title: str
    image: CocoImage
    category: str
    record: dict[str, Any]

    @property
    def outline(self) -> Any:
        return self.record.get("segmentation")


class _ById:
    """Looks up by id, whether that is written 7, 7.0 or "7". A record that repeats counts once."""

    def __init__(self, path: Path, kind: str, pairs: Iterable[tuple[Any, Any]]) -> None:
        self._path, self._kind = path, kind
        self._records: dict[str, Any] = {}
        self._ambiguous: set[str] = set()
        for name, record in pairs:
            key = _text(name)
            if key and self._records.setdefault(key, record) != record:
                self._ambiguous.add(key)

    def get(self, name: Any) -> Any:
        key = _text(name)
        if key in self._ambiguous:
            raise InputError(
                f"{self._path} has different {self._kind} with the id {key}, so it is unclear "
                "which one is meant. Give each an id of its own."
            )
        return self._records.get(key)

    def is_repeat(self, name: Any, record: Any) -> bool:
        first = self._records.get(_text(name))
        return first is not record and first == record


class CocoFile:
    def __init__(self, path: Path, folders: Sequence[Path], problems: Problems) -> None:
        self._path, self._problems = path, problems
        if path.exists():
            require_size(path, TABLE_BYTES)
        content = read_json(path)
        images = list(map(_image, self._section(content, "images")))
        if not _folder_of(images, folders):  # The paths may be another machine's.
            bare = [image._replace(file=image.file.rpartition("/")[2]) for image in images]
            images = (
                bare if len({e.file for e in bare}) == len({e.file for e in images}) else images
            )
        self._annotations = self._section(content, "annotations")
        categories = self._section(content, "categories")
        names = [(each.get("id"), normal_name(_text(each.get("name")))) for each in categories]
        self.images, self.categories = images, [name for _, name in names]
        self._categories = _ById(path, "categories", names)
        self._images = _ById(path, "images", ((each.id, each) for each in images))
        self._by_id = _ById(path, "annotations", ((a.get("id"), a) for a in self._annotations))
        if (folder := _folder_of(images, folders)) is None:
            raise InputError(f"The images of {path} are in none of: {listing(folders, 8)}.")
        self.folder = folder

    def instances(self) -> Iterator[Instance]:
        """Yield every object in the file's order, also those that share an id."""
        for number, annotation in enumerate(self._annotations, 1):
            is_repeat = self._by_id.is_repeat(annotation.get("id"), annotation)
            if not is_repeat and (instance := self._instance(annotation, f"number {number}")):
                yield instance

    def instance(self, annotation_id: Any) -> Instance | None:
        annotation = self._by_id.get(annotation_id)
        return None if annotation is None else self._instance(annotation, annotation_id)

    def mask(self, members: Sequence[Instance]) -> CocoMask | None:
        """Unite the outlines of objects in one image."""
        image, parts = members[0].image, []
        size = image.size or self._measure(image)
        if size is None:
            return None
        for member in members:
            for written in _parts(member.outline):
                try:
                    part = _with_numbers(written)
                    fault = coco_fault(part, *size)
                except (TypeError, ValueError, OverflowError):
                    fault = "an outline that is neither a polygon nor run lengths"
                if fault:
                    fault = fault if member.outline else "no outline"
                    self._problems.note(self._path, f"{member.title} has {fault}, which is dropped")
                else:
                    parts.append(part)
        return CocoMask.of(*size, parts) if parts else None

    def _section(self, content: dict[str, Any], name: str) -> list[dict[str, Any]]:
        records = content.get(name)
        if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
            fault = "is missing" if records is None else "is not a list of objects"
            raise InputError(f"{self._path} does not hold COCO's instances: '{name}' {fault}.")
        return records

    def require_outlines(self) -> Self:
        has_outlines = any(any(_parts(each.get("segmentation"))) for each in self._annotations)
        if not has_outlines and any(each.get("bbox") for each in self._annotations):
            raise InputError(
                f"{self._path} holds boxes and no outlines, and segmentation cannot "
                "train on boxes. Export the annotations with their polygons or masks, or give "
                "--task detection."
            )
        return self

    def _instance(self, annotation: dict[str, Any], untitled: object) -> Instance | None:
        title = f"annotation {_text(annotation.get('id')) or untitled}"
        image = self._images.get(annotation.get("image_id"))
        category = self._categories.get(annotation.get("category_id"))
        if image and image.file and category:
            return Instance(title, image, category, annotation)
        field, section = ("image_id", "images") if category else ("category_id", "categories")
        if value := _text(annotation.get(field)):
            fault = f"the {field} {value}, for which '{section}' gives no name"
        else:
            fault = f"no {field}"
        self._problems.note(self._path, f"{title} has {fault}, and is left out")
        return None

    def _measure(self, image: CocoImage) -> tuple[int, int] | None:
        """Read the upright height and width from the image's header."""
        try:
            with opening(self.folder / image.file) as opened:
                is_sideways = opened.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
                return opened.size if is_sideways else (opened.height, opened.width)
        except UnreadableImage:
            reason = f"it cannot be read and {self._path.name} gives no size, so is left out"
            self._problems.note(self.folder / image.file, reason)
            return None


def find_instances(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".json" else []
    return next((found for pattern in _INSTANCES if (found := sorted(path.glob(pattern)))), [])


def holds_only_boxes(file: Path) -> bool:
    """Whether it has boxes and no outlines, by a search that is far quicker than parsing."""
    with suppress(InputError, OSError):
        require_size(file, TABLE_BYTES)
        content = file.read_bytes().replace(b"\0", b"")
        return b'"bbox"' in content and not _OUTLINE.search(content)
    return False


def image_folders(file: Path) -> list[Path]:
    """Where the images of a file of instances may lie, likeliest first."""
    own = file.stem.removeprefix("instances_")
    names = (own, f"images/{own}", "images", ".", "data", f"{own}2017")
    return [top / name for top in file.parents[:2] for name in names]


def split_of(file: Path) -> str:
    return split_named_in(file.stem) or split_named_in(file.parent.name) or "train"


def _folder_of(images: Sequence[CocoImage], folders: Sequence[Path]) -> Path | None:
    return next((f for f in folders if any((f / e.file).is_file() for e in images[:50])), None)


def _text(value: Any) -> str:
    """Spell an id or a name in one way. Null is the empty text."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)


def _image(record: dict[str, Any]) -> CocoImage:
    size = None
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        height, width = (int(float(record[side])) for side in ("height", "width"))
        size = (height, width) if min(height, width) > 0 else None
    file = _text(record.get("file_name")).replace("\\", "/")
    return CocoImage(_text(record.get("id")), file, size)


def _parts(outline: Any) -> list[Any]:
    """List an outline's parts. Some tools write a single polygon without the list around it."""
    if isinstance(outline, list) and any(isinstance(part, list | dict) for part in outline):
        return outline
    return [outline or []]


def _with_numbers(part: Any) -> Any:
    """Give a part the types that pycocotools needs. One that has them stays as it is written."""
    if isinstance(part, list):
        return [float(value) if isinstance(value, str) else value for value in part]
    if not isinstance(part, dict):
        raise TypeError(part)
    lists = {key: part[key] for key in ("size", "counts") if isinstance(part.get(key), list)}
    return part | {key: [int(float(value)) for value in values] for key, values in lists.items()}
