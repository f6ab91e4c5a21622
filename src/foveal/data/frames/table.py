"""Makes the table, and the files beside it, that hold the same data as some frames."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import Path
from typing import Any
from uuid import UUID

from foveal.data.frames.frame import Cells, ClassName, Frame
from foveal.data.frames.images import PathFinder, find_image_columns, image_in
from foveal.data.frames.objects import box_rows, lists_objects
from foveal.data.images.decode import SUFFIXES, UnreadableImage, opening
from foveal.data.images.dicom import is_dicom
from foveal.data.images.in_memory import Held, content_of
from foveal.data.layouts.tables import shape_columns
from foveal.data.progress import with_progress
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.tables.columns import column_for, column_key
from foveal.errors import InputError

_SEPARATED = re.compile(r"[;|\[]")


class FrameTable:
    """Reading the frames once gives `text` and `digest`. Images are encoded only for `contents`.

    Args:
        named: The user's names for columns, by role.
        shares_images: Whether rows with the same image are about one sample.
        is_one_split: Whether rows without a split stay together, in whatever folders they lie.
    """

    def __init__(
        self,
        frames: Mapping[str, Frame],
        named: Mapping[str, str],
        shares_images: bool,
        is_one_split: bool,
    ) -> None:
        self._frames = {split: frame for split, frame in frames.items() if frame.size}
        self.kind = next(iter(frames.values())).kind
        if not self._frames:
            raise InputError(f"The {self.kind} has no rows.")
        self._named, self._shares_images, self._is_one_split = named, shares_images, is_one_split
        self._finder, self._hash = PathFinder(self.kind), hashlib.sha256()
        self.files: dict[str, tuple[str, int, str, bool]] = {}
        """For each file, its cell's split, row and column, and whether it is a mask."""
        rows = [row for split, frame in self._frames.items() for row in self._rows(split, frame)]
        self.text = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        self._hash.update(self.text)
        self.digest = self._hash.hexdigest()[:16]

    def contents(self, wanted: list[str]) -> Iterator[tuple[str, bytes]]:
        """These of `files`. An image that cannot be read is an empty file, and reported as that."""
        by_row: dict[tuple[str, int], list[str]] = {}
        for file in wanted:
            by_row.setdefault(self.files[file][:2], []).append(file)
        for split in dict.fromkeys(split for split, _ in by_row):
            for number, row in enumerate(self._frames[split].rows()):
                for file in by_row.get((split, number), ()):
                    *_, column, is_mask = self.files[file]
                    held, content = image_in(row[column], file, is_mask), b""
                    assert not isinstance(held, str)
                    with suppress(UnreadableImage):
                        content = content_of(held, file, compress=True)
                    yield file, content

    def _rows(self, split: str, frame: Frame) -> list[Cells]:
        if _is_unlabelled_test(split, frame) and len(self._frames) > 1:
            return []
        image, mask, unread = find_image_columns(frame, self._named)
        rows = self._with_files(split, frame, {image: "image", mask: "mask"}, unread)
        if any(map(lists_objects, rows)):
            rows = self._with_boxes(rows, [image, *filter(None, [mask])])
        names = self._names(frame, [*rows[0]], image, mask)
        added = split or ("train" if self._is_one_split and not self._split_column(frame) else "")
        return [
            {names[name]: _text(name, cell) for name, cell in row.items() if name in names}
            | ({self._named.get("split", "split"): added} if added else {})
            for row in rows
        ]

    def _with_files(
        self, split: str, frame: Frame, roles: Mapping[str | None, str], unread: list[str]
    ) -> list[Cells]:
        """With a path for each image: the whole of it for a file, and else one among `files`."""
        shares = self._shares_images or None not in roles or bool(shape_columns(frame.columns))
        rows, known = list[Cells](), dict[tuple[str, bytes], str]()
        paths: dict[tuple[str, str], list[Cells]] = {}
        split_column, prefix = self._split_column(frame), self._prefix(split)
        for number, row in enumerate(with_progress(frame.rows(), "reading rows", frame.size)):
            rows.append(row := {name: cell for name, cell in row.items() if name not in unread})
            for column in filter(None, roles):
                role, place = roles[column], f"Row {number} of the column '{column}'"
                if isinstance(found := image_in(row[column], place, role == "mask"), str):
                    row[column], own = found, str(split or row.get(split_column or "")).lower()
                    paths.setdefault((column, SPLIT_NAMES.get(own, "")), []).append(row)
                    continue
                self._hash.update(mark := _mark(found))
                if not shares or (role, mark) not in known:
                    file = known[role, mark] = f"{role}s/{prefix}{number}{_suffix(found)}"
                    self.files[file] = split, number, column, role == "mask"
                row[column] = known[role, mark]
        for (column, own), members in paths.items():
            files = self._finder.find([row[column] for row in members], roles[column], own)
            for row, file in zip(members, files, strict=True):
                row[column] = file and str(Path(file).absolute())
        return rows

    def _with_boxes(self, rows: list[Cells], files: list[str]) -> list[Cells]:
        """Of an image's own cells, only those stay that could not be taken for a box's."""
        names = [*rows[0]]
        roles = (self._named.get(role) or column_for(role, names) for role in ("split", "group"))
        keys = {*map(column_key, (*files, *filter(None, roles), "width", "height"))}
        label = self._named.get("label")
        boxes = [box_rows(row, label, f"Row {number}") for number, row in enumerate(rows)]
        blank = dict.fromkeys(name for own in boxes for box in own for name in box)
        return [
            {name: row[name] for name in names if column_key(name) in keys} | blank | box
            for row, own in zip(rows, boxes, strict=True)
            for box in own or [{}]
        ]

    def _names(
        self, frame: Frame, columns: list[str], image: str, mask: str | None
    ) -> dict[str, str]:
        """Each column's name in the table: its own, unless readers would then miss its role."""
        classes = [name for name in frame.classes if name in columns and not mask]
        classes = [name for name in classes if not column_for("split", [name])]
        classes = ["fine_label"] if "fine_label" in classes else classes  # As in CIFAR-100.
        others = [name for name in columns if name not in (image, mask)]
        is_open = not ({"label", "target"} & self._named.keys() or column_for("label", others))
        label = classes[0] if is_open and len(classes) == 1 else None
        names = {name: name for name in columns}
        for role, column in {"image": image, "mask": mask, "label": label}.items():
            if column and role not in self._named and column_for(role, names.values()) != column:
                best = "image_path" if role == "image" else role
                names = {k: v for k, v in names.items() if column_key(v) != column_key(best)}
                names[column] = best
        return names

    def _split_column(self, frame: Frame) -> str | None:
        given = column_key(self._named.get("split", ""))
        own = (name for name in frame.columns if column_key(name) == given)
        return next(own, None) if given else column_for("split", frame.columns)

    def _prefix(self, split: str) -> str:
        """A split's name may be any text, and so no part of a file's."""
        is_plain = re.fullmatch(r"[a-z0-9_]{1,40}", split)
        return split and f"{split if is_plain else f'Split{[*self._frames].index(split)}'}-"


def _is_unlabelled_test(split: str, frame: Frame) -> bool:
    """Benchmarks keep their test labels to themselves, and give -1 for each."""
    is_test = SPLIT_NAMES.get(split.lower()) == "test" and bool(frame.classes)
    return is_test and all(row[name] is None for row in frame.rows() for name in frame.classes)


def _mark(held: Held) -> bytes:
    if isinstance(held, UnreadableImage):
        return b""
    if isinstance(held, bytes):
        return hashlib.sha256(held).digest()
    return hashlib.sha256(f"{held.shape} {held.dtype}".encode() + held.tobytes()).digest()


def _suffix(held: Held) -> str:
    """For people and their tools. The decoder goes by the content."""
    if not isinstance(held, bytes):
        return ".png" if isinstance(held, UnreadableImage) or held.itemsize == 1 else ".tif"
    with suppress(UnreadableImage), opening("", held) as image:
        if (suffix := f".{image.format}".lower()) in SUFFIXES:
            return suffix
    return ".dcm" if is_dicom(held) else ".tif" if held[:2] in (b"II", b"MM") else ".png"


def _text(name: str, cell: Any) -> str | list[str]:
    if isinstance(cell, list):
        items = [_word(item) for item in cell if item is not None]
        return " ".join(items) if column_key(name) in ("bbox", "bounds") else items
    # In a list, a name is never split into several labels.
    return [cell] if isinstance(cell, ClassName) and _SEPARATED.search(cell) else _word(cell)


def _word(cell: Any) -> str:
    """Empty for what has no text of its own, and might be printed with its address in memory."""
    if isinstance(cell, os.PathLike):
        return os.fsdecode(cell)
    if hasattr(cell, "item") and getattr(cell, "shape", None) == ():
        return _word(cell.item())
    is_word = isinstance(cell, str | Number | date | time | timedelta | UUID | Enum)
    return str(cell) if is_word else ""
