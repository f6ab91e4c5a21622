"""Recognises data with boxes, and reads it."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from foveal.data.coco import holds_only_boxes
from foveal.data.layouts.image_labels import (
    asks_for_image_labels,
    has_class_folders,
    has_label_table,
)
from foveal.data.layouts.reader import LayoutReader
from foveal.data.layouts.reading import Part, Rank, Reading
from foveal.data.layouts.shards import ARCHIVES
from foveal.data.layouts.tables import ReadRows, table_readings
from foveal.data.problems import Problems
from foveal.data.reader import Evidence, Match
from foveal.data.survey.annotations import LABELME, VOC, YOLO
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import OBJECT_CLASS, Columns
from foveal.errors import InputError, listing
from foveal.tasks.detection.data.coco import coco_source, find_coco_files
from foveal.tasks.detection.data.labelme import labelme_source
from foveal.tasks.detection.data.samples import (
    CLASS,
    KIND,
    PLAIN,
    SIZES,
    DetectionSamples,
    places_of,
)
from foveal.tasks.detection.data.source import Source
from foveal.tasks.detection.data.table import BoxColumns, table_source
from foveal.tasks.detection.data.voc import for_boxes, voc_source
from foveal.tasks.detection.data.yolo import yolo_source
from foveal.tasks.detection.data.yolo_config import SUFFIXES, find_config

log = logging.getLogger(__name__)

_Reading = Reading[DetectionSamples]
_YOLO_BOX = re.compile(rb"(?m)^\s*(\S+[ \t]+){4,5}\S+\s*$")


class DetectionReader(LayoutReader[DetectionSamples]):
    _given_config: Path | None = None

    def survey(self, path: Path) -> Survey:
        """A data.yaml stands for the folder that holds it."""
        is_config = path.suffix.lower() in SUFFIXES and path.is_file()
        self._given_config = path if is_config else None
        return super().survey(path.parent if is_config else path)

    def detect(self, path: Path) -> Evidence:
        if any(name.startswith(f"{self.spec.name}.") for name in self._fields):
            return Evidence(Match.CERTAIN, "settings of this task are given")
        survey, reason = self.survey(path), "the images have boxes"
        try:
            layouts = self._layouts(survey)
        except InputError:  # A broken data.yaml beside class folders is no reason not to train.
            return Evidence(
                Match.ON_REQUEST if _has_class_folders(survey) else Match.LIKELY, reason
            )
        catalog = self.catalog(survey)
        tables = self._box_tables(catalog)
        if not (layouts or tables):
            return Evidence()
        if self._given_config or (self.config.layout in layouts and _has_boxes(survey)):
            return Evidence(Match.CERTAIN, reason)
        per_box = [table for table in tables if _is_per_box(catalog, table)]
        per_image = [table for table in self.label_tables(catalog) if table not in tables]
        has_labels = (
            _has_class_folders(survey)
            or has_label_table(catalog, per_image)
            or (bool(tables) and not per_box)
            or (not per_box and asks_for_image_labels(self.config))
        )
        if has_labels or not (per_box or _has_boxes(survey)):
            return Evidence(Match.ON_REQUEST, reason)
        # A table's coordinates look like numbers to predict. Masks would suit as well as boxes.
        return Evidence(
            Match.CERTAIN if per_box and not survey.annotations.masks else Match.LIKELY, reason
        )

    def catalog(self, survey: Survey) -> Catalog:
        catalog = super().catalog(survey)
        return catalog if self.config.layout else for_boxes(catalog)

    def readings(self, survey: Survey, catalog: Catalog, tables: list[Table]) -> Iterator[_Reading]:
        """Only the likeliest layout is read, since each would take a pass over all its files."""
        asked, layouts, own = self.config.layout, self._layouts(survey), self._box_tables(catalog)
        if own and (not layouts or self.config.columns or (asked and catalog.find(asked) in own)):
            yield from table_readings(catalog, own, self._from_tables, "a table of boxes", False)
        elif layouts:
            if self.options.box_format:
                raise InputError(
                    "detection.box_format has no effect unless the boxes are in a table."
                )
            if asked and asked not in layouts and not catalog.find(asked):
                raise InputError(f"The data has no layout '{asked}'. It has {listing(layouts)}.")
            name = asked if asked and asked in layouts else next(iter(layouts))
            yield _reading(survey, layouts[name](), f"--layout {name}")

    def no_labels(self, survey: Survey, readings: Sequence[_Reading]) -> InputError:
        if refusal := next((e for each in readings for e in each.refusals.values()), None):
            return refusal
        if archive := next(survey.files(ARCHIVES), None):
            return InputError(f"Boxes are not read from inside {archive.path}. Unpack it.")
        causes = [str(problem) for each in readings for problem in each.problems[:3]]
        lead = (
            f"{survey.path} holds no boxes that could be read. They may be in the format of YOLO, "
            "Pascal VOC, COCO or LabelMe, or in a table with the columns image, xmin, ymin, xmax, "
            "ymax and label."
        )
        return InputError("\n".join([lead, *causes]))

    def prepare(
        self, layout: str, splits: Mapping[str, DetectionSamples]
    ) -> Mapping[str, DetectionSamples]:
        """Gives all splits the same classes, and keeps the chosen ones."""
        classes: dict[str, int] = {}
        for split in splits.values():
            for name, own in split.classes.items():
                is_taken = own in classes.values()
                classes.setdefault(name, max(classes.values()) + 1 if is_taken else own)
        kept = self.config.kept_categories(classes)
        classes = {name: own for name, own in classes.items() if name in kept}
        return {name: _only(split, classes) for name, split in splits.items()}

    def align(self, val: DetectionSamples, train: DetectionSamples) -> DetectionSamples:
        return in_classes(val, train.classes, "The training data")

    def require_trainable(self, data: str, train: DetectionSamples) -> None:
        if not len(train.objects):
            raise InputError(f"The training images of {data} have no usable box.")

    def check(self, usable: Mapping[str, DetectionSamples], problems: Problems) -> None:
        spellings: dict[str, str] = {}
        for name in next(iter(usable.values())).classes:
            if (other := spellings.setdefault(name.casefold(), name)) != name:
                problems.note(name, f"this class differs from '{other}' only in letter case")
        known = usable["train"].counts() if "train" in usable else None
        for name, split in usable.items() if known else ():
            for number, (label, count) in enumerate(split.counts().items()):
                if count and known and not known[label]:
                    first = split.owners[(split.objects[:, CLASS] == number).argmax()]
                    how = f"its class '{label}' is in {name}, but not in train"
                    problems.note(split.images.name(int(first)), how)

    def describe(self, samples: DetectionSamples) -> list[str]:
        counts, width = samples.counts_by_size(), max(map(len, samples.classes), default=0)
        lines = [
            f"{name:<{width}}" + "".join(f"{counts[size][name]:>9,} {size}" for size in SIZES)
            for name, count in samples.counts().items()
            if count
        ]
        empty = sum(not len(objects) for objects in samples.targets)
        return [*lines, f"images without objects: {empty:,}"]

    def _layouts(self, survey: Survey) -> dict[str, Callable[[], Source]]:
        """A function that reads each, by its value of --layout. The likeliest comes first."""
        formats, found = survey.annotations.box_formats, dict[str, Callable[[], Source]]()
        if config := survey.remembered(find_config, self._given_config):
            found["yolo"] = partial(yolo_source, survey, config)
        if files := find_coco_files(survey):
            found["coco"] = partial(coco_source, survey, files)
        if VOC in formats:
            found["voc"] = partial(voc_source, survey)
        if LABELME in formats:
            found["labelme"] = partial(labelme_source, survey)
        if YOLO in formats:
            found["yolo"] = partial(yolo_source, survey, config)
        return found

    def _box_tables(self, catalog: Catalog) -> list[Table]:
        return [table for table in catalog.tables if BoxColumns.find(catalog.header(table))]

    def _from_tables(self, read: ReadRows, problems: Problems) -> dict[str, DetectionSamples]:
        named = {role: name for role, name in self.config.columns.items() if role != "label"}
        entries = read(Columns(("image",), ("split",), named, with_others=True))
        label = self.config.columns.get("label")
        return (
            table_source(entries, label, self.options.box_format, problems).by_split()
            if entries
            else {}
        )


def in_classes(
    samples: DetectionSamples, classes: Mapping[str, int], whose: str
) -> DetectionSamples:
    """The samples that are to be scored, in these classes."""
    pairs = zip(samples.counts().items(), places_of(samples.classes, classes), strict=True)
    unknown = [name for (name, count), place in pairs if count and place < 0]
    matched = samples.matched_to(classes)
    lack = f"{whose} has no class for {listing(unknown)}"
    if not (matched.objects[:, KIND] == PLAIN).any():
        cause = f"{lack}, only {listing(classes)}" if unknown else "They show no object"
        raise InputError(f"The images cannot be scored. {cause}.")
    if unknown:
        log.warning(f"{lack}, so those objects are not scored.")
    return matched


def _only(samples: DetectionSamples, classes: Mapping[str, int]) -> DetectionSamples:
    """`matched_to`, without taking an unwanted Cat for the wanted cat."""
    names = {name if name in classes else f"\0{name}": n for name, n in samples.classes.items()}
    return replace(samples, classes=names).matched_to(classes)


def _reading(survey: Survey, source: Source, flag: str) -> _Reading:
    parts = {n: Part(own, survey.numbers_of(own.images)) for n, own in source.by_split().items()}
    files = {labels.file: "train" for labels in source.labels if labels.file} | source.files
    return Reading(
        source.layout,
        "the annotations",
        flag,
        (Rank.FORMAT,),
        parts,
        source.problems,
        files=files,
        is_final=source.is_final,
        has_splits="train" in source.splits,
    )


def _has_boxes(survey: Survey) -> bool:
    """Whether the shapes are boxes. Outlines would suit segmentation as well."""
    found = survey.annotations
    if files := find_coco_files(survey):
        return holds_only_boxes(files[0])
    if LABELME in found.box_formats:
        return not found.has_polygons
    return VOC in found.box_formats or any(map(_YOLO_BOX.search, found.box_formats.get(YOLO, ())))


def _has_class_folders(survey: Survey) -> bool:
    return has_class_folders(survey, survey.photos(survey.tree.top).tolist())


def _is_per_box(catalog: Catalog, table: Table) -> bool:
    """With one labelled box to an image, it is as likely a classifier's table."""
    columns = BoxColumns.find(catalog.header(table))
    if columns and columns.label in (None, OBJECT_CLASS):
        return True
    rows = Counter[str]()
    with suppress(InputError):
        rows.update(row.text("image") for row in catalog.rows(table))
    return 10 * sum(count > 1 for count in rows.values()) > len(rows)
