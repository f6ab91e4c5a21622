"""Boxes as a format states them, and the checks that every format gets."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from foveal.data.images.decode import SIDEWAYS, UnreadableImage
from foveal.data.images.lazy import measure
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.samples import evenly_spaced
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.photo_finder import sidecars
from foveal.data.survey.survey import Survey
from foveal.errors import InputError
from foveal.tasks.detection.data.samples import COLUMNS, PLAIN, DetectionSamples, Objects, ragged

Corners = tuple[float, float, float, float]
Size = tuple[int, int]

_GROSS_OVERSHOOT, _FEWEST_LABELLED, _THREADS = 0.05, 0.1, 8
_FEWEST_MISFITS = 5


class Box(NamedTuple):
    name: str
    corners: Corners
    place: str
    """In its file, such as "line 3"."""
    kind: int = PLAIN
    area: float | None = None
    """Of the object, if the file knows better than its box."""


class Labels(NamedTuple):
    """One image's."""

    file: Path | None
    """None for an image without one, which is background."""
    boxes: list[Box]
    size: Size | None = None
    """The width and height that the file records."""
    is_relative: bool = False
    """Whether the corners are fractions of the image's sides."""


@dataclass
class Source:
    layout: str
    """Its name for the user."""
    images: ImageFiles
    labels: list[Labels]
    splits: list[str | None]
    """Each image's, where the layout says."""
    problems: Problems
    classes: dict[str, int] = field(default_factory=dict)
    """Those that the layout lists, with their ids. The others follow alphabetically."""
    files: dict[Path, str] = field(default_factory=dict)
    """Files that it read besides the labels, each with its split."""
    is_final: bool = False
    """Whether the splits are spelt out, so that no name of a folder changes them."""
    most_misfits: float = 0.5
    """The share of boxes that don't fit their images at which the data is refused."""
    cure: str = "Check the order and the units of their numbers."
    _misfits: Problems = field(default_factory=Problems, init=False)

    @classmethod
    def of_sidecars(
        cls, layout: str, survey: Survey, suffix: str, read: Callable[[Path, Problems], Labels]
    ) -> Self:
        """An image without a file is background, if others in its folder have one."""
        problems, tree = Problems(), survey.tree
        photos = survey.photos(tree.top).tolist()
        paths = dict(sidecars(survey, photos, suffix, problems))
        labelled = set(map(tree.folder_of, paths))
        used = {path.name for path in paths.values()}
        # An image whose file is of another format, or is shared, does show objects.
        others = {Path(n).stem for own in survey.annotations.sidecars.values() for n in own - used}
        numbers = [
            photo
            for photo in photos
            if photo in paths
            or (tree.folder_of(photo) in labelled and Path(tree.paths[photo]).stem not in others)
        ]
        labels = read_each(survey.path, [*map(paths.get, numbers)], read, problems)
        numbers = [numbers[at] for at in labels]
        images = ImageFiles(tree.root, tree.paths.take(np.array(numbers, np.int64)))
        splits = [tree.folder_of(number).within for number in numbers]
        return cls(layout, images, [*labels.values()], splits, problems)

    def by_split(self) -> dict[str, DetectionSamples]:
        names = {box.name for labels in self.labels for box in labels.boxes}
        classes: dict[str, int] = {}
        for name in (*self.classes, *sorted(names)):
            free = max(classes.values(), default=-1) + 1
            classes.setdefault(evenly_spaced(name), self.classes.get(name, free))
        places = {name: at for at, name in enumerate(classes)}
        numbers = {name: places[evenly_spaced(name)] for name in names}
        headers = self._headers()
        targets = (self._objects(self.labels[at], *headers[at], numbers) for at in headers)
        samples = DetectionSamples(
            self.images.take(np.array([*headers], np.int64)),
            ragged(targets),
            classes,
            np.array([size for size, _ in headers.values()], np.int64).reshape(-1, 2),
        )
        self._require_sense(samples)
        self._tell_of_views(headers)
        splits = np.array([self.splits[at] or "train" for at in headers])
        order = sorted({*splits.tolist()}, key=lambda s: (s != "train", s != "val", s))
        return {name: samples.take(np.flatnonzero(splits == name)) for name in order}

    def _headers(self) -> dict[int, tuple[Size, int]]:
        """The upright size and the EXIF orientation of each image that has them."""

        def header(index: int) -> tuple[Size, int] | UnreadableImage:
            try:
                return measure(self.images, index)
            except UnreadableImage as error:
                return error

        headers, count = {}, len(self.images)
        # The decoder sets warnings aside too, which among threads it could not undo.
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_THREADS) as pool:
            found = with_progress(pool.map(header, range(count)), "measuring images", count)
            for index, each in enumerate(found):
                if isinstance(each, UnreadableImage):
                    self.problems.note(self.images.name(index), each.reason)
                else:
                    headers[index] = each
        return headers

    def _objects(
        self, labels: Labels, size: Size, orientation: int, numbers: Mapping[str, int]
    ) -> Objects:
        is_stored_view = _is_on_stored_view(labels, size, orientation)
        canvas = labels.size if is_stored_view or _is_resized(labels, size) else None
        frame = (1, 1) if labels.is_relative else canvas or size
        if labels.boxes and labels.size not in (None, canvas, size):
            sizes = "{} x {}, and the image is {} x {}".format(*labels.size or (), *size)
            self.problems.note(labels.file, f"it records a size of {sizes}; the boxes are as given")
        rows, repeats = dict[object, tuple[float, ...]](), 0
        for box in labels.boxes:
            if (corners := self._inside(labels.file, box, frame)) is None:
                continue
            if frame != size or is_stored_view:
                corners = _moved(corners, frame, size, orientation if is_stored_view else 1)
            x0, y0, x1, y1 = corners
            area = (box.area or 0) * math.prod(size) / math.prod(frame) or (x1 - x0) * (y1 - y0)
            repeats += (key := (*corners, numbers[box.name], box.kind)) in rows
            rows.setdefault(key, (*key, area))
        if repeats:
            self.problems.note(labels.file, f"boxes that repeat another are left out: {repeats}")
        return np.array([*rows.values()], np.float64).reshape(-1, COLUMNS)

    def _inside(self, file: Path | None, box: Box, frame: Size) -> Corners | None:
        """The part of the box that lies in the image, if it has any."""
        (x0, y0, x1, y1), (width, height) = box.corners, frame
        inside = max(0, x0), max(0, y0), min(width, x1), min(height, y1)
        if not all(map(math.isfinite, box.corners)):
            fault = "a box that is not four finite numbers"
        elif x1 <= x0 or y1 <= y0:
            fault = "an empty box, with no width or no height"
        elif inside[2] <= inside[0] or inside[3] <= inside[1]:
            fault = "a box outside the image"
        else:
            if max(-x0 / width, -y0 / height, x1 / width - 1, y1 / height - 1) > _GROSS_OVERSHOOT:
                how = "a box that reaches far outside the image, which is clipped"
                self._misfits.note(file, f"{box.place} has {how}")
            return inside
        self._misfits.note(file, f"{box.place} has {fault}, which is left out")
        return None

    def _require_sense(self, samples: DetectionSamples) -> None:
        """Refuses numbers that mean something other than the format says."""
        sides, count = (
            samples.objects[:, 2:4] - samples.objects[:, :2],
            sum(len(e.boxes) for e in self.labels),
        )
        file = next((each.file for each in self.labels if each.boxes), None)
        if len(sides) and np.median(sides) < 1:
            raise InputError(f"Most boxes, as in {file}, are under a pixel. Give them in pixels.")
        if len(self._misfits) >= max(_FEWEST_MISFITS, self.most_misfits * count):
            lead = f"{len(self._misfits):,} of {count:,} boxes are empty or leave their images."
            raise InputError(f"{lead} {self.cure}\n{Problems(self._misfits[:3]).in_full()}")
        self.problems += self._misfits

    def _tell_of_views(self, headers: Mapping[int, tuple[Size, int]]) -> None:
        notices: dict[str, list[int]] = {}
        for index, (size, orientation) in headers.items():
            if not (labels := self.labels[index]).boxes:
                continue
            if _is_on_stored_view(labels, size, orientation):
                how = "photos whose boxes were drawn before their EXIF rotation, and are turned"
            elif _is_resized(labels, size):
                how = "images that were resized after labelling, and whose boxes are scaled"
            elif orientation != 1 and not (labels.size and _shows_turn(size, orientation)):
                how = (
                    "photos with an EXIF rotation, whose boxes are taken to be on the upright view"
                )
            else:
                continue
            notices.setdefault(how, []).append(index)
        for how, own in notices.items():
            self.problems.tell(self.images.name(own[0]), f"it is one of {len(own):,} {how}")


def read_each(
    origin: object,
    paths: list[Path | None],
    read: Callable[[Path, Problems], Labels],
    problems: Problems,
) -> dict[int, Labels]:
    """By position. An image whose file cannot be read is left out, and not taken for background."""
    if (found := len(paths) - paths.count(None)) < _FEWEST_LABELLED * len(paths):
        raise InputError(
            f"Only {found:,} of the {len(paths):,} images of {origin} have a label file. Name each "
            "file like its image. If the others do show no object, give them empty files."
        )
    if found < len(paths):
        problems.tell(origin, f"images without a label file are background: {len(paths) - found:,}")
    labels = {}
    for at, path in enumerate(with_progress(paths, "reading boxes", len(paths))):
        try:
            before, own = len(problems), read(path, problems) if path else Labels(None, [])
            if len(problems) > before and not own.boxes:
                raise InputError("none of its objects can be read")
            labels[at] = own
        except InputError as error:
            cause = str(error).replace(str(path), "it").rstrip(".")
            problems.note(path, f"its image is left out: {cause}")
    return labels


def around(xs: Iterable[float], ys: Iterable[float]) -> Corners:
    """The box around points. NaN stays NaN."""
    points = np.array([[*xs], [*ys]], float)
    (x0, y0), (x1, y1) = points.min(1).tolist(), points.max(1).tolist()
    return x0, y0, x1, y1


def recorded_size(width: object, height: object) -> Size | None:
    try:
        size = int(float(str(width))), int(float(str(height)))
    except (ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def _shows_turn(size: Size, orientation: int) -> bool:
    return orientation in SIDEWAYS and size[0] != size[1]


def _is_on_stored_view(labels: Labels, size: Size, orientation: int) -> bool:
    return _shows_turn(size, orientation) and labels.size == size[::-1]


def _is_resized(labels: Labels, size: Size) -> bool:
    if labels.size is None or labels.size == size:
        return False
    return math.isclose(labels.size[0] * size[1], labels.size[1] * size[0], rel_tol=0.01)


def _moved(corners: Corners, frame: Size, size: Size, orientation: int) -> Corners:
    """From a frame to the image's size, through any EXIF orientation that swaps the sides."""
    x0, y0, x1, y1 = (value / side for value, side in zip(corners, frame * 2, strict=True))
    if orientation in SIDEWAYS:
        x0, y0, x1, y1 = y0, x0, y1, x1
    if orientation in (6, 7):
        x0, x1 = 1 - x1, 1 - x0
    if orientation in (7, 8):
        y0, y1 = 1 - y1, 1 - y0
    return x0 * size[0], y0 * size[1], x1 * size[0], y1 * size[1]
